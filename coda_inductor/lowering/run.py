"""Runs epilogue expressions. This is Python that tracing goes through; only ``coda::launch`` stays in the graph."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.language import Result, column, column_sum, gemm, row, store
from coda_inductor.epilogue.program import BLOCK, Program
from coda_inductor.lowering import plain_ops, search  # noqa: F401 (registers the ops)
from coda_inductor.lowering.choice import Target, choose
from coda_inductor.lowering.op import finish
from coda_inductor.lowering.plan import SHARED_ROWS, Plan, Side, Stretch, in_rows

_TILE, _PROCESSORS, _USUAL_DEPTH, _MOST_SHARES = (128, 256), 132, 8192, 16
_SHARE_STEPS, _FINISH_STEPS = 900, 300


class Launch(NamedTuple):
    program: Program
    plan: Plan | None
    rows: int | None
    """None under dynamic shapes."""

    @property
    def family(self) -> str:
        return self.plan.family if self.plan else "reference"

    @property
    def has_a_choice(self) -> bool:
        """Of family. Passes and narrow GEMMs are always Triton's, so the report goes by the others."""
        return bool(self.program.a) and not self.program.is_narrow


def kernel_of(launches: Iterable[Launch]) -> str | None:
    """As the report names them: by CuTe only if none is Triton's, as the pass behind cuBLAS is. None for no launch."""
    families = {launch.family.replace("cublas", "triton") for launch in launches}
    return next((family for family in ("triton", "cute", "reference") if family in families), None)


_recorded: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collects the launches that this thread makes."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


def run(
    target: Target, *parts: Sequence[Result], blocks: Tensor | None = None, segments: Tensor | None = None
) -> list[list[Tensor]]:
    """The results of each of `parts`, from one launch. Call it with autograd and autocast off.

    It skips the rows that a list of `blocks` has as dead, and the live ones may lie in `segments`. Raises a `Refusal`
    if no kernel of `target` should run it.
    """
    program, operands = build(*parts, blocks=blocks, segments=segments)
    samples = [result.samples for part in parts for result in part]
    rows, counts = operands[program.row_operand].shape[0], [count for count in samples if count is not None]
    # No tile of a launch that skips spans two blocks, so a sample of whole blocks has partial sums of its own.
    whole = all(statically_known_true(rows // count % BLOCK == 0) for count in counts)
    if counts and whole and blocks is not None and target.has_kernels:
        banded = ([x if x.samples is None else column_sum(x.value) for x in part] for part in parts)
        program, operands = build(*banded, blocks=blocks, segments=segments)
    flat = iter(_results(program, operands, _planned(program, operands, target), samples))
    return [[next(flat) for _ in part] for part in parts]


def live_blocks(target: Target, tensors: Sequence[Tensor]) -> Tensor:
    """The list of the blocks of rows in which any of `tensors` holds anything but zero."""
    return torch.ops.coda.nonzero_blocks(list(map(in_rows, tensors)), target.has_kernels, None)


def _product(a: Side, b: Side, dtype: torch.dtype) -> list[Result]:
    product = gemm((a.matrix.t(), b.matrix.t()), keep=None if a.keep is None else a.keep.t())
    return [store(product if a.scale is None or b.scale is None else product * row(a.scale) * column(b.scale), dtype)]


def sum_over_blocks(target: Target, a: Side, b: Side, blocks: Tensor, into: tuple[Tensor, int] | None) -> Any:
    """``a.T @ b`` over the live `blocks` of their rows. It may be written `into` a tensor, from the given row on."""
    height, width = int(a.matrix.shape[1]), int(b.matrix.shape[1])
    is_narrow = into is None and height < min(width, BLOCK)  # A tile is filled more easily along N.
    if a.keep is None and (is_narrow or b.keep is not None):
        return sum_over_blocks(target, b, a, blocks, None).t().contiguous()
    shares = _shares(height, width, a.matrix.shape[0], a.scale is not None) if target.has_kernels else 1
    program, operands = build(_product(a, b, a.dtype if shares == 1 else torch.float32), blocks=blocks, along="depth")
    program = program._replace(shares=shares)
    plan = _planned(program, operands, target)
    if into is None:
        return _results(program, operands, plan)[0].to(a.dtype)
    return _write(into[0], -2, into[1], program, operands, plan)


def sum_over_segments(target: Target, a: Side, b: Side, blocks: Tensor, edges: Tensor, into: Stretch | None) -> Any:
    """The stack of ``a.T @ b`` over each segment of the live `blocks`, of which there are at least two."""
    program, operands = build(_product(a, b, a.dtype), blocks=blocks, along="depth", segments=edges)
    plan = _planned(program, operands, target)
    return _results(program, operands, plan)[0] if into is None else _write(*into, program, operands, plan)


def _write(out: Tensor, axis: int, start: int, program: Program, operands: Sequence[Tensor], plan: Plan | None) -> None:
    torch.ops.coda.launch_at(out, axis, start, operands, program.dumps(), plan.dumps() if plan else "")


def _shares(height: int, width: int, depth: int, fp8: bool) -> int:
    """As many as fill the GPU's waves best. Each costs a round trip of the result in fp32."""
    tiles = -(-height // _TILE[0]) * -(-width // _TILE[1])
    depth = (depth if isinstance(depth, int) else _USUAL_DEPTH) // (1 + fp8)

    def time(shares: int) -> float:
        """In steps along K. A round trip through memory takes about as long as `_SHARE_STEPS` on every processor."""
        trips = (shares > 1) * (
            _FINISH_STEPS + _SHARE_STEPS * shares * height * width / (_PROCESSORS * math.prod(_TILE))
        )
        return -(-tiles * shares // _PROCESSORS) * -(-depth // (shares * BLOCK)) * BLOCK + trips

    return 1 if height % SHARED_ROWS else min(range(1, _MOST_SHARES + 1), key=time)


def _planned(program: Program, operands: Sequence[Tensor], target: Target) -> Plan | None:
    size = operands[program.row_operand].shape[0]
    rows = size if isinstance(size, int) else None
    plan = choose(program, target.rows if rows is None else rows, target)
    plan = plan and search.best(program, plan, rows, target)
    if (launches := _recorded.get()) is not None:
        launches.append(Launch(program, plan, rows))
    return plan


def _results(
    program: Program, operands: Sequence[Tensor], plan: Plan | None, samples: Sequence[Any] = ()
) -> list[Tensor]:
    """`samples` has, for each output, into how many runs its rows are summed, or None."""
    summed = {i: count for i, count in enumerate(samples) if count is not None}
    if plan is not None:
        if any(program.outputs[i].by_columns for i in summed):  # Another family's partial sums would lie elsewhere.
            plan = plan._replace(replaceable=False)
        buffers = torch.ops.coda.launch(operands, program.dumps(), plan.dumps())
        results = finish(program, buffers)
    elif program.skips:
        results = buffers = torch.ops.coda.evaluate(operands, program.dumps())
    else:
        results = buffers = reference.evaluate(program, operands)
    for i, count in summed.items():
        addends = buffers[i].view(count, buffers[i].shape[0] // count, buffers[i].shape[1])
        results[i] = addends.sum(1, dtype=getattr(torch, program.precision))
    return results

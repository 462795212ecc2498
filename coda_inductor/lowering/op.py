"""``coda::launch``, the custom op through which every generated kernel runs.

The program and its plan travel as text, so a graph from a warm cache needs nothing that tracing registered.
``coda::launch_into`` is the same, but fills outputs that it is given, and ``coda::launch_one`` returns no list.
``coda::launch_at`` writes into a stretch of a larger tensor.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.epilogue import blocks, reference
from coda_inductor.epilogue.program import BLOCK, Output, Program
from coda_inductor.lowering import choice
from coda_inductor.lowering.choice import family
from coda_inductor.lowering.plan import ALIGNED_BYTES, Again, Launcher, Plan
from coda_inductor.operators import define

_MOST_LAYOUTS = 16


class Kernel:
    """All that the launches of one program have in common, worked out once."""

    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self.plan = program, plan
        self.launches = 0
        self._row_operand = program.row_operand
        self._outputs = [(part, out, getattr(torch, out.dtype)) for part in program.parts for out in part.outputs]
        self._launchers: dict[int, Launcher] = {}
        self._seen: dict[Hashable, tuple[list[tuple[Any, ...]], Again | None]] = {}
        """For some layouts of the operands, the outputs'. Weights of several heights share their gradient's kernel."""

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """`allocate` and `fill`. A step of few tokens waits for the host, so the usual case takes a short way."""
        like, addresses = operands[self._row_operand], list(map(Tensor.data_ptr, operands))
        device, aligned = like.get_device(), not functools.reduce(operator.or_, addresses) % ALIGNED_BYTES
        key = (device, like.shape, *map(Tensor.stride, operands))
        if aligned and (seen := self._seen.get(key)) and private.is_current(device):
            layouts, again = seen
            outputs = list(itertools.starmap(private.allocator(device), layouts))
            self.launches += 1
            if again is None:
                self._launchers[device](operands, outputs)
            else:
                again([*addresses, *map(Tensor.data_ptr, outputs)])
            return outputs
        outputs = self.allocate(operands)
        again = self.fill(operands, outputs)
        if aligned and like.numel():
            kept = self._seen if len(self._seen) < _MOST_LAYOUTS else {}
            self._seen = kept | {key: ([(tuple(x.shape), x.stride(), x.dtype) for x in outputs], again)}
        return outputs

    def allocate(self, operands: Sequence[Tensor]) -> list[Tensor]:
        like = operands[self._row_operand]
        sizes, shape = (like.shape[0], self.program.shares), self.plan.shape
        return [like.new_empty(shape(part, output, *sizes), dtype=dtype) for part, output, dtype in self._outputs]

    def fill(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Again | None:
        like = operands[self._row_operand]
        if not like.shape[0]:
            return None
        if self.program.skips == "depth" and not like.shape[1]:
            outputs[0].zero_()
            return None
        device = like.get_device()
        if not private.is_current(device):
            with torch.cuda.device(device):
                return self.fill(operands, outputs)
        self.launches += 1
        if device in self._launchers:
            return self._launchers[device](operands, outputs)
        self._launchers[device], again = self._first_launch(operands, outputs)
        return again

    def _first_launch(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Launcher, Again | None]:
        """A library can import and still not run here. The graph is compiled by then, so the change is made inside."""
        try:
            launcher = family(self.plan.family).launcher(self.program, self.plan)
            return launcher, launcher(operands, outputs)
        except Exception as error:
            if not self.plan.replaceable or isinstance(error, torch.OutOfMemoryError):
                raise
            choice.give_up_cute(f"a launch failed ({type(error).__name__}: {error})")
            launcher = self._in_triton(operands[self._row_operand])
            return launcher, launcher(operands, outputs)

    def _in_triton(self, like: Tensor) -> Launcher:
        """Fills this plan's buffers: each reduction goes whole into the first partial result."""
        plan = choice.choose(self.program, None, choice.Target.on(like.device, "triton"))
        assert plan is not None
        kernel = _kernel(self.program.dumps(), plan.dumps())

        def launch(operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
            sinks = [output.sink for _, output, _ in self._outputs]
            buffers = zip(sinks, outputs, kernel.allocate(operands), strict=True)
            own = [given if sink == "store" else partials for sink, given, partials in buffers]
            kernel.fill(operands, own)
            for sink, given, result in zip(sinks, outputs, finish(self.program, own), strict=True):
                if sink != "store":
                    given.fill_(-torch.inf if sink == "row_logsumexp" else 0.0)[0] = result

        return launch


def finish(program: Program, buffers: Sequence[Tensor]) -> list[Tensor]:
    """Combines the tiles' partial results. Inductor fuses this with whatever reads them."""
    whole = "store" if program.shares == 1 or program.segmented else None
    pairs = zip(program.outputs, buffers, strict=True)
    return [buffer if output.sink == whole else reference.combined(output, buffer) for output, buffer in pairs]


kernels: dict[tuple[str, str], Kernel] = {}
"""Every kernel that this process has traced or run."""


_program = functools.cache(Program.loads)


def _kernel(program: str, plan: str) -> Kernel:
    key = (program, plan)
    return kernels.get(key) or kernels.setdefault(key, Kernel(Program.loads(program), Plan.loads(plan)))


def _flops(operands: Sequence[Tensor], text: str) -> int:
    """Skipped blocks are left out, unless the tensors are fake."""
    program = _program(text)
    shapes = [list(operands[a].shape) for a in program.a]
    for shape in shapes if program.skips and private.has_data(operands[-1]) else ():
        axis = int(program.skips == "depth")
        shape[axis] = len(blocks.positions(operands[-1], shape[axis]))
    return 2 * program.columns * sum(rows * depth for rows, depth in shapes)


@define(
    "(Tensor[] operands, str program, str plan) -> Tensor[]",
    lambda operands, program, plan: _kernel(program, plan).allocate(operands),
    flops=lambda operands, program, plan: _flops(operands, program),
    checked=False,
)
def launch(operands: Sequence[Tensor], program: str, plan: str) -> list[Tensor]:
    return _kernel(program, plan)(operands)


@define(
    "(Tensor[] operands, str program, str plan) -> Tensor",
    lambda operands, program, plan: _kernel(program, plan).allocate(operands)[0],
    flops=lambda operands, program, plan: _flops(operands, program),
)
def launch_one(operands: Sequence[Tensor], program: str, plan: str) -> Tensor:
    return _kernel(program, plan)(operands)[0]


@define(
    "(Tensor[] operands, Tensor(a!)[] outputs, str program, str plan) -> ()",
    lambda operands, outputs, program, plan: None,
    flops=lambda operands, outputs, program, plan: _flops(operands, program),
)
def launch_into(operands: Sequence[Tensor], outputs: Sequence[Tensor], program: str, plan: str) -> None:
    _kernel(program, plan).fill(operands, outputs)


@define(
    "(Tensor(a!) out, int axis, int start, Tensor[] operands, str program, str plan) -> ()",
    lambda out, axis, start, operands, program, plan: None,
    flops=lambda out, axis, start, operands, program, plan: _flops(operands, program),
    strides=torch.Tag.flexible_layout,  # or Inductor computes an operand that the calls share once for each of them
)
def launch_at(out: Tensor, axis: int, start: int, operands: Sequence[Tensor], program: str, plan: str) -> None:
    """Writes a lone product into `out` from `start` on, which costs no copy. With no plan, the reference's.

    `axis` is -2 for rows and -1 for columns.
    """
    own = _program(program)
    stretch = out.narrow(axis, start, operands[0].shape[0] if axis == -2 else own.parts[0].width)
    if not plan:
        stretch.copy_(evaluate(operands, program)[0])
        return
    pairs = zip(own.operands, operands, strict=True)
    operands = [x.t().contiguous().t() if operand.transposed else x.contiguous() for operand, x in pairs]
    if out.is_contiguous() if own.stacks_output else own.shares == 1 and stretch.is_contiguous():
        _kernel(program, plan).fill(operands, [stretch])
    else:
        stretch.copy_(finish(own, _kernel(program, plan)(operands))[0])


def _evaluated(operands: Sequence[Tensor], text: str) -> list[Tensor]:
    program = _program(text)
    like, outputs = operands[program.row_operand], ((part, out) for part in program.parts for out in part.outputs)
    rows, stack = like.shape[0], (program.shares,) * program.stacks_output

    def shape(width: int, output: Output) -> tuple[int, ...]:
        if output.sink != "store":
            return (width if output.by_columns else rows,)
        return (width, blocks.count(rows) * BLOCK) if output.transposed else (*stack, rows, width)

    return [like.new_empty(shape(part.width, out), dtype=getattr(torch, out.dtype)) for part, out in outputs]


@define("(Tensor[] operands, str program) -> Tensor[]", _evaluated, flops=_flops)
def evaluate(operands: Sequence[Tensor], program: str) -> list[Tensor]:
    """The reference of a program that skips. Its sizes depend on values, so Inductor cannot compile it."""
    with private.without_autocast():
        return reference.evaluate(_program(program), operands)

"""The PyTorch reading of a program. It defines what the kernels compute, and Inductor compiles it on other devices."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_inductor.epilogue import blocks
from coda_inductor.epilogue.program import BLOCK, FP8, Formula, Op, Output, Pairing, Part, Program


def evaluate(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of every part, in order. A program that skips reads its list on the host, and cannot be traced."""
    results = (_skipping if program.skips else _whole)(program, operands)
    return [_finished(output, result) for output, result in zip(program.outputs, results, strict=True)]


def _finished(output: Output, result: Tensor) -> Tensor:
    """PyTorch can do little with FP8, so that cast comes last."""
    if output.transposed:
        result = F.pad(result.t(), (0, blocks.count(result.shape[0]) * BLOCK - result.shape[0])).contiguous()
    return result.to(torch.float8_e4m3fn) if output.dtype == FP8 else result


def _skipping(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    size = operands[program.row_operand].shape[program.skips == "depth"]
    live = blocks.positions(operands[-1], size)
    axes = (
        dict.fromkeys(("a", "mask", "b"), 1)
        if program.skips == "depth"
        else dict.fromkeys(("a", "mask", "tile", "row"), 0)
    )

    def at(positions: Tensor, segment: int = 0) -> list[Tensor]:
        pairs = ((o, x[segment] if o.stacked else x) for o, x in zip(program.operands, operands, strict=True))
        return _whole(program, [x.index_select(axes[o.role], positions) if o.role in axes else x for o, x in pairs])

    if program.stacks_output:
        edges = itertools.pairwise(operands[-2].tolist())
        return [torch.stack([at(live[start * BLOCK : stop * BLOCK])[0] for start, stop in edges])]
    if program.segmented:
        results = _by_segments(program, live, operands[-2], at)
    elif program.skips == "rows" and all(output.by_rows for output in program.outputs):
        # As in a kernel, a matrix that is not stored never exists whole.
        results = [torch.cat(pieces) for pieces in zip(*map(at, live.split(BLOCK)), strict=True)]
    elif len(live) == size:
        return _whole(program, operands)
    else:
        results = at(live)
    for i, (width, output) in enumerate((part.width, output) for part in program.parts for output in part.outputs):
        if program.skips == "rows" and not output.by_columns:
            dead = math.nan if output.scratch else math.log(width) if output.sink == "row_logsumexp" else 0.0
            results[i] = results[i].new_full((size, *results[i].shape[1:]), dead).index_copy_(0, live, results[i])
    return results


def _by_segments(program: Program, live: Tensor, segments: Tensor, at: Callable[..., list[Tensor]]) -> list[Tensor]:
    runs = [
        (segment, len(list(run))) for segment, run in itertools.groupby(segments[: blocks.count(len(live))].tolist())
    ]
    stops = itertools.accumulate(count * BLOCK for _, count in runs)
    pieces = [at(live[stop - n * BLOCK : stop], segment) for (segment, n), stop in zip(runs, stops, strict=True)]
    joined = zip(program.outputs, zip(*pieces or [at(live)], strict=True), strict=True)
    return [combined(output, torch.stack(own)) if output.by_columns else torch.cat(own) for output, own in joined]


def combined(output: Output, partials: Tensor) -> Tensor:
    """A reduction, from its partial results along the first axis."""
    if output.sink == "row_logsumexp":
        return logsumexp(partials, 0)
    return partials.amax(0) if output.is_peak and not statically_known_true(partials.shape[0] == 0) else partials.sum(0)


def _whole(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    results = []
    for part in program.parts:
        reader = _Reader(program, part, operands)
        values: list[Tensor] = []
        for op in part.ops:
            values.append(reader.value(op, [values[i] for i in op.args]))
        for output in part.outputs:
            value = values[output.value].expand(reader.shape)
            match output.sink:
                case "store":
                    dtype = value.dtype if output.dtype == FP8 else getattr(torch, output.dtype)
                    results.append(value.to(dtype, copy=True).contiguous())
                case "row_peak":
                    results.append(value.abs().amax(1))
                case "column_peak":
                    results.append(combined(output, value.abs()))
                case "row_sum":
                    results.append(value.sum(1))
                case "column_sum":
                    results.append(value.sum(0))
                case "row_logsumexp":
                    results.append(logsumexp(value, 1))
    return results


def logsumexp(x: Tensor, axis: int) -> Tensor:
    """PyTorch's own asks whether `x` is empty, which it cannot tell where the number of rows depends on data."""
    top = x.amax(axis, keepdim=True)
    top = top.masked_fill(top.abs() == math.inf, 0.0)
    return (x - top).exp().sum(axis).log() + top.squeeze(axis)


def value_of(formula: Formula | None, x: Tensor, *others: Tensor) -> Tensor:
    """`formula` at `x` and any `others`, in the dtype of `x`. None is the identity."""
    values: list[Tensor] = []
    for name, args, attrs in formula or ():
        if name == "argument":
            values.append((x, *others)[attrs[0]])
        elif name == "constant":
            values.append(x.new_full((), attrs[0], dtype=torch.promote_types(x.dtype, torch.float32)))
        else:
            values.append(_map(name, *(values[i] for i in args)))
    return values[-1] if values else x


def _map(name: str, *args: Tensor) -> Tensor:
    return torch.special.ndtr(*args) if name == "ndtr" else getattr(torch, name)(*args)


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` after a round trip through `dtype`. Inductor drops a bare pair of casts, but not one through the bits."""
    if dtype.itemsize >= value.dtype.itemsize:
        return value
    bits = value.to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.int32)
    return (bits | 0).view(dtype).to(value.dtype)


class _Reader:
    def __init__(self, program: Program, part: Part, operands: Sequence[Tensor]) -> None:
        self.program, self.part, self.operands = program, part, operands
        self.dtype: torch.dtype = getattr(torch, program.precision)
        self.device = operands[0].device
        self.shape = (operands[program.row_operand].shape[0], part.width)

    def value(self, op: Op, args: list[Tensor]) -> Tensor:
        match op.name:
            case "constant":
                return torch.full((), op.attrs[0], dtype=self.dtype, device=self.device)
            case "accumulator":
                terms = zip(self.program.a, self.part.b[op.attrs[0]], strict=True)
                first, *rest = (self._kept(self._load(a)) @ self._load(b).t() for a, b in terms)
                return sum(rest, first)
            case "tile":
                matrix = self._load(op.attrs[0])
                repeats = self.part.width // self.program.operands[op.attrs[0]].width
                return matrix if repeats == 1 else matrix.repeat(1, repeats)
            case "row":
                vector = self._load(op.attrs[0])
                return (vector.sum(0) if self.program.operands[op.attrs[0]].role == "partials" else vector)[:, None]
            case "column":
                return self._load(op.attrs[0])[None, :]
            case "lookup":
                return self._load(op.attrs[0])[args[0][:, 0].long()]
            case "index":
                return torch.arange(self.part.width, device=self.device).to(self.dtype)[None, :]
            case "round":
                return rounded(args[0], getattr(torch, op.attrs[0]))
            case "pack":
                halves = [x.expand(self.shape).to(getattr(torch, op.attrs[0])) for x in args]
                return torch.stack(halves, -1).flatten(1).view(torch.float32)
            case "unpack":
                return args[0].contiguous().view(getattr(torch, op.attrs[0]))[:, op.attrs[1] :: 2].float()
            case "partner":
                distance, span, period = Pairing(*op.attrs)
                groups = self._groups(args[0], period)
                swapped = groups[..., :span].unflatten(-1, (span // distance // 2, 2, distance)).flip(-2).flatten(2)
                return (swapped if span == period else torch.cat((swapped, groups[..., span:]), -1)).flatten(1)
            case "group_sum":
                groups = self._groups(args[0], op.attrs[0])
                return groups.sum(-1, keepdim=True).expand_as(groups).flatten(1)
        return _map(op.name, *args)

    def _load(self, operand: int) -> Tensor:
        return self.operands[operand].to(self.dtype)

    def _kept(self, a: Tensor) -> Tensor:
        return a if self.program.mask is None else a.where(self.operands[self.program.mask], 0)

    def _groups(self, value: Tensor, period: int) -> Tensor:
        return value.expand(self.shape).unflatten(1, (self.part.width // period, period))

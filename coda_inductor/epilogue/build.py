"""Turns expressions into a `Program` and its operands, and checks that the shapes fit the declared roles."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_inductor.epilogue.language import Expr, Result, dtype_name, ordered
from coda_inductor.epilogue.program import FP8, ITEMSIZE, Axis, Op, Operand, Output, Part, Program, Role


def build(
    *parts: Sequence[Result], blocks: Tensor | None = None, along: Axis = "rows", segments: Tensor | None = None
) -> tuple[Program, list[Tensor]]:
    """One launch that computes each of `parts`. Only what their results depend on is kept, and only once.

    With a list of live `blocks`, it skips the others. Those may lie in `segments`.
    """
    builder = _Builder(None if blocks is None else along, segments is not None)
    built = [builder.part(results) for results in parts]
    if len({len(part.b) for part in built}) != 1:
        raise ValueError("a launch needs at least one part, and the same number of accumulators in each")
    program = Program(tuple(builder.operands), builder.a, tuple(built))
    rows = builder.tensors[program.row_operand].shape[0]
    for operand, tensor in zip(builder.operands, builder.tensors, strict=True):
        if operand.role in ("a", "mask", "tile", "row") and tensor.shape[0] != rows:
            raise ValueError(f"a {operand.role} operand has {tensor.shape[0]} rows, where the launch has {rows}")
    reduced = program.precision
    typed = (p._replace(outputs=tuple(o._replace(dtype=o.dtype or reduced) for o in p.outputs)) for p in built)
    program = program._replace(parts=tuple(typed))
    if program.a and any(output.transposed for output in program.outputs):
        raise ValueError("only a pass stores a transposed matrix")
    if blocks is None:
        return program, builder.tensors
    if along == "depth" and not _is_scaled_product(program):
        raise ValueError("a launch that skips along the depth stores one plain product, which only vectors scale")
    lists: dict[Role, Tensor] = {"blocks": blocks} if segments is None else {"segments": segments, "blocks": blocks}
    shares = int(segments.shape[0]) - 1 if segments is not None and along == "depth" else 1
    operands = (*program.operands, *(Operand(role, "int32", 0) for role in lists))
    return program._replace(operands=operands, skips=along, shares=shares), [*builder.tensors, *lists.values()]


def _is_scaled_product(program: Program) -> bool:
    names = [op.name for part in program.parts for op in part.ops]
    plain = len(program.a) == names.count("accumulator") == 1 and set(names) <= {"accumulator", "row", "column", "mul"}
    return plain and [output.sink for output in program.outputs] == ["store"]


class _Builder:
    def __init__(self, skips: Axis | None, segmented: bool) -> None:
        self._skips, self._any_depth = skips == "rows", skips == "depth"
        self._stacks = segmented and self._skips
        self.operands: list[Operand] = []
        self.tensors: list[Tensor] = []
        self.a: tuple[int, ...] = ()
        self._mask: int | None = None
        self._known: dict[tuple[Role, int], int] = {}
        self._runs: dict[str, Tensor] = {}

    def part(self, results: Sequence[Result]) -> Part:
        exprs = ordered(result.value for result in results)
        accumulators: dict[tuple[int, ...], int] = {}
        ops: dict[str, tuple[int, Op]] = {}  # keyed by spelling, which tells 0.0 from -0.0 and equates NaNs
        position: dict[Expr, int] = {}

        def place(op: Op) -> int:
            return ops.setdefault(repr(op), (len(ops), op))[0]

        for expr in exprs:
            name, args, attrs = expr.name, tuple(position[arg] for arg in expr.args), expr.attrs
            if name == "lookup" and not args:
                args = (place(Op("row", (), (self._operand("row", self._samples(expr.tensors[0], exprs)),))),)
            if name == "accumulator":
                attrs = (accumulators.setdefault(self._terms(expr.tensors, expr.keep), len(accumulators)),)
            elif name in _ROLES:
                name, attrs = _ROLES[name], (self._operand(_ROLES[name], expr.tensors[0]),)
            elif name == "argument":
                raise ValueError("apply a formula to its inputs before it enters a program")
            position[expr] = place(Op(name, args, attrs))
        outputs = (
            Output(sink, position[value], dtype_name(dtype) if dtype else "", scratch and self._skips, transposed)
            for sink, value, dtype, scratch, transposed, _ in results
        )
        return Part(_width(exprs), tuple(accumulators), tuple(op for _, op in ops.values()), tuple(outputs))

    def _samples(self, matrix: Tensor, exprs: Sequence[Expr]) -> Tensor:
        """Which of the matrix's rows each of the launch's reads."""
        rows = next(expr.tensors[0].shape[0] for expr in exprs if expr.name in ("accumulator", "tile", "row"))
        samples = matrix.shape[0]
        if str(samples) not in self._runs:
            self._runs[str(samples)] = (torch.arange(rows, device=matrix.device) * samples // rows).float()
        return self._runs[str(samples)]

    def _terms(self, tensors: tuple[Tensor, ...], keep: Tensor | None) -> tuple[int, ...]:
        a = tuple(self._operand("a", tensor) for tensor in tensors[0::2])
        b = tuple(self._operand("b", tensor) for tensor in tensors[1::2])
        mask = None if keep is None else self._operand("mask", keep)
        if not self.a:
            self.a, self._mask = a, mask
        if (a, mask) != (self.a, self._mask):
            raise ValueError("all accumulators of a launch read the same A operands, in the same order")
        if mask is not None and (len(a) > 1 or self.operands[a[0]].width != self.operands[mask].width):
            raise ValueError("a mask has the shape of a lone A operand")
        for left, right in zip(a, b, strict=True):
            x, w = self.operands[left], self.operands[right]
            if x.width != w.width or x.dtype != w.dtype or self.operands[a[0]].dtype not in (x.dtype, FP8):
                raise ValueError(f"cannot multiply {x} by {w}")
        return b

    def _operand(self, role: Role, tensor: Tensor) -> int:
        key = (role, id(tensor))
        if key not in self._known:
            stacked = self._stacks and (role == "b" or (role == "column" and tensor.dim() == 2))
            rank = stacked + (1 if role in ("row", "column") else 2)
            fits = role == "tile" or (tensor.dtype == torch.bool) == (role == "mask")
            if tensor.dim() != rank or dtype_name(tensor.dtype) not in ITEMSIZE or not fits:
                kind = "bool" if role == "mask" else "float"
                raise ValueError(
                    f"a {role} operand is a {kind} tensor of rank {rank}, not {tensor.dtype}{tensor.shape}"
                )
            transposed = role in ("a", "b", "mask") and not _unit(tensor, -1) and _unit(tensor, -2)
            if not transposed and not _unit(tensor, -1):
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            self._known[key] = len(self.operands)
            width = 1 if role == "row" else 0 if self._any_depth and role != "column" else int(tensor.shape[-1])
            self.operands.append(Operand(role, dtype_name(tensor.dtype), width, transposed, stacked))
            self.tensors.append(tensor)
        return self._known[key]


_ROLES: dict[str, Role] = {"tile": "tile", "table": "tile", "row": "row", "column": "column", "lookup": "lookup"}


def _unit(tensor: Tensor, axis: int) -> bool:
    return statically_known_true(tensor.stride(axis) == 1)


def _width(exprs: Sequence[Expr]) -> int:
    widths = {int(b.shape[-2]) for expr in exprs if expr.name == "accumulator" for b in expr.tensors[1::2]}
    widths |= {int(expr.tensors[0].shape[-1]) for expr in exprs if expr.name in ("tile", "column", "lookup")}
    if len(widths) != 1:
        raise ValueError(f"the operands of a part must agree on its width, and give {sorted(widths)}")
    (width,) = widths
    periods = [int(expr.tensors[0].shape[-1]) for expr in exprs if expr.name == "table"]
    periods += [expr.attrs[-1] for expr in exprs if expr.name in ("partner", "group_sum")]
    if any(width % period for period in periods):
        raise ValueError(f"a part of width {width} is no whole number of groups of {periods} columns")
    return width

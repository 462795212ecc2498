"""How an epilogue is written: expressions over an accumulator, with each operand's role declared.

>>> h = (gemm((x, weight)) + tile(residual)).round(x.dtype)                      # doctest: +SKIP
>>> program, operands = build([store(h, x.dtype), store(h * column(gain), x.dtype), row_sum(h * h)])  # doctest: +SKIP

CODA's five primitives are: maps (operators, `call`, `partner`), vectors (`row`, `column`, `per_sample`), tiles
(`tile`, `table`, `gathered`, `alternate_tiles`, `store`, `store_alternately`), reductions (`row_sum`, `column_sum`,
`sample_sum`, `group_sum`, `row_peak`, `column_peak`) and online state (`row_logsumexp`).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.program import ARITY, Formula, Op, Pairing, Sink


@dataclass(frozen=True, eq=False)
class Expr:
    """One value for each element of the output tile."""

    name: str
    args: tuple[Expr, ...] = ()
    attrs: tuple[Any, ...] = ()
    tensors: tuple[Tensor, ...] = ()
    keep: Tensor | None = None

    def __add__(self, other: Value) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: Value) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Value) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Value) -> Expr:
        return self if other == 1 else call("mul", self, other)

    def __rmul__(self, other: Value) -> Expr:
        return self * other

    def __truediv__(self, other: Value) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def round(self, dtype: torch.dtype) -> Expr:
        """The value that a store in `dtype` would leave in memory."""
        return Expr("round", (self,), (dtype_name(dtype),))


Value = Expr | float


class Result(NamedTuple):
    """Something that a launch hands back."""

    sink: Sink
    value: Expr
    dtype: torch.dtype | None = None
    scratch: bool = False
    transposed: bool = False
    samples: Any = None
    """How many runs of its rows `run` sums apart."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def lift(value: Value) -> Expr:
    return value if isinstance(value, Expr) else Expr("constant", attrs=(float(value),))


def call(name: str, *args: Value) -> Expr:
    """An elementwise map, by its name in PyTorch."""
    if ARITY.get(name) != len(args):
        raise ValueError(f"no elementwise map {name!r} of {len(args)} arguments; there are {ARITY}")
    return Expr(name, tuple(map(lift, args)))


def gemm(*terms: tuple[Tensor, Tensor], keep: Tensor | None = None) -> Expr:
    """The accumulator ``sum(a @ b.T for a, b in terms)``. Pass ``weight.t()`` as `b` for ``a @ weight``.

    In a segmented launch, `b` is a stack of matrices. A lone `a` counts as zero where `keep` is false.
    """
    return Expr("accumulator", tensors=tuple(tensor for term in terms for tensor in term), keep=keep)


def tile(matrix: Tensor) -> Expr:
    """A matrix of the output's shape. One of truth values reads as zeros and ones."""
    return Expr("tile", tensors=(matrix,))


def alternate_tiles(matrix: Tensor) -> tuple[Expr, Expr]:
    """The even and the odd columns of a contiguous 16-bit matrix that is twice as wide as the output."""
    pairs = tile(matrix.view(torch.float32))
    even, odd = (Expr("unpack", (pairs,), (dtype_name(matrix.dtype), i)) for i in range(2))
    return even, odd


def table(matrix: Tensor) -> Expr:
    """A matrix with the output's rows, whose columns repeat along the output's."""
    return Expr("table", tensors=(matrix,))


def row(vector: Tensor) -> Expr:
    """One value for each row."""
    return Expr("row", tensors=(vector,))


def column(vector: Tensor) -> Expr:
    """One value for each column. In a segmented launch it may be a stack of such vectors."""
    return Expr("column", tensors=(vector,))


def per_sample(matrix: Tensor) -> Expr:
    """A column vector for each sample. The output's rows fall into as many equal runs as `matrix` has rows."""
    return Expr("lookup", tensors=(matrix,))


def gathered(matrix: Tensor, rows: Tensor) -> Expr:
    """``matrix[rows]``, for fewer than 2^24 rows."""
    return Expr("lookup", (row(rows.float()),), tensors=(matrix,))


def column_index() -> Expr:
    """Each element's column, exact up to 2^24."""
    return Expr("index")


def partner(value: Expr, pairing: Pairing) -> Expr:
    """`value` at the column that each column is paired with."""
    if pairing.span % (2 * pairing.distance) or pairing.span > pairing.period:
        raise ValueError(f"{pairing} leaves a column without its partner")
    return Expr("partner", (value,), tuple(pairing))


def group_sum(value: Expr, period: int) -> Expr:
    """The sum over each group of `period` columns, at every column of the group."""
    return Expr("group_sum", (value,), (period,))


def store(value: Expr, dtype: torch.dtype, *, scratch: bool = False, transposed: bool = False) -> Result:
    """Only launches that skip the same rows may read `scratch`, so its dead rows are not written.

    A `transposed` matrix has a column for each row, and then zeros to the end of a block.
    """
    return Result("store", value, dtype, scratch, transposed)


def store_alternately(even: Expr, odd: Expr, dtype: torch.dtype, *, scratch: bool = False) -> Result:
    """The inverse of `alternate_tiles`. The result is to be viewed as `dtype`."""
    return store(Expr("pack", (even, odd), (dtype_name(dtype),)), torch.float32, scratch=scratch)


def row_sum(value: Expr) -> Result:
    """The sum of each row: ``[M]``."""
    return Result("row_sum", value)


def column_sum(value: Expr) -> Result:
    """The sum of each column: ``[N]``."""
    return Result("column_sum", value)


def sample_sum(value: Expr, samples: int, dtype: torch.dtype) -> Result:
    """The sum of each column in each sample: ``[samples, N]``. The addends may be rounded to `dtype`."""
    return Result("store", value, dtype, samples=samples)


def row_peak(value: Expr) -> Result:
    """The largest magnitude in each row, or NaN if it holds one: ``[M]``."""
    return Result("row_peak", value)


def column_peak(value: Expr) -> Result:
    """The same for each column: ``[N]``."""
    return Result("column_peak", value)


def row_logsumexp(value: Expr) -> Result:
    """The log-sum-exp of each row, kept as a running maximum and sum: ``[M]``."""
    return Result("row_logsumexp", value)


def argument(position: int) -> Expr:
    """An input of a formula."""
    return Expr("argument", attrs=(position,))


def ordered(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression that `roots` depend on, each after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for arg in expr.args:
                visit(arg)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def formula(result: Expr) -> Formula:
    """An expression of `argument`s as plain data."""
    position = {expr: i for i, expr in enumerate(ordered([result]))}
    if any(expr.tensors for expr in position):
        raise ValueError("a formula reads its arguments only, and no tensor")
    return tuple(Op(expr.name, tuple(position[arg] for arg in expr.args), expr.attrs) for expr in position)


def apply(function: Formula, inputs: Sequence[Expr]) -> Expr:
    values: list[Expr] = []
    for name, args, attrs in function:
        values.append(inputs[attrs[0]] if name == "argument" else Expr(name, tuple(values[i] for i in args), attrs))
    return values[-1]

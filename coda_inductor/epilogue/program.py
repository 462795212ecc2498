"""An epilogue program as plain data: no tensors, and no row count.

A launch computes one or more *parts*, side by side along N. Each part has the same A operands, which lie side by side
along K, and its own B operands and epilogue. A program with no A operand is a plain pass over its tiles.

Every value is fp32 (fp64 if an operand is), or a truth value that only ``where`` reads. The operations are:

=============  ==========================  =======================================================================
name           attributes                  value at row ``m`` and column ``n``
=============  ==========================  =======================================================================
constant       number                      the number
accumulator    j                           ``sum(a[i] @ b[j][i].T for i in ...)[m, n]``
tile           operand                     ``operand[m, n % operand.width]``
row            operand                     ``operand[m]``, or ``operand[:, m].sum()`` if its role is ``partials``
column         operand                     ``operand[n]``
lookup         operand                     ``operand[i, n]``, for its argument ``i``, a row vector
index                                      ``n``
round          dtype                       its argument, rounded to nearest even in that dtype
pack           dtype                       the bits of its two arguments in that 16-bit dtype, the first one lower
unpack         dtype, i                    the i-th of the two numbers whose bits its argument holds
partner        distance, span, period      its argument at the column that `Pairing` pairs with ``n``
group_sum      period                      the sum of its argument over the group of columns that holds ``n``
argument       i                           only in a `Formula`: the formula's i-th input
=============  ==========================  =======================================================================

and the elementwise maps of `ARITY`, which mean what PyTorch's functions of those names mean, NaN included.

A lone A operand may have a *mask* of its shape, and counts as zero where that is false, whatever it holds there.

Terms in FP8 may be followed by terms in a wider dtype. What is stored in FP8 must lie within its range, or be NaN.

A program may *skip*. Its last operand then lists which blocks of `BLOCK` positions are live (see `blocks`), along:

- ``rows``: in a dead block of M no operand is read, and every output is zero, but for *scratch*, which is not written;
- ``depth``: a dead block of K is left out of the one product that it stores, which vectors may scale. K is then known
  only at run time.

Such a program may be *segmented*: its live blocks fall into runs, which the int32 vector before the list tells. Along:

- ``rows``, it holds the segment of each live block, in the list's order. An operand that is *stacked* has a leading
  axis, from which a block reads its segment's matrix or vector;
- ``depth``, it holds where in the list each segment starts, and where the last one ends. The segments are the
  program's `shares`, and their products are stacked and not summed.
"""

from __future__ import annotations

import json
import math
from typing import Any, Literal, NamedTuple

from coda_inductor.tree import record

Role = Literal["a", "b", "mask", "tile", "row", "column", "lookup", "partials", "segments", "blocks"]
Axis = Literal["rows", "depth"]
Sink = Literal["store", "row_sum", "column_sum", "row_logsumexp", "row_peak", "column_peak"]

UNARY = ("neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sigmoid", "tanh", "erf", "sin", "cos")
ARITY: dict[str, int] = {
    **dict.fromkeys((*UNARY, "ndtr"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum", "lt", "le", "eq"), 2),
    "where": 3,
}
LOADS = ("tile", "row", "column")
FP8 = "float8_e4m3fn"
ITEMSIZE = {"bool": 1, FP8: 1, "bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
BLOCK = 128
_NARROW = 32
_SHAPES = {"b": "N, {}", "row": "M", "column": "{}", "lookup": "S, {}", "partials": "{}, M"}
_SHAPES |= dict.fromkeys(("segments", "blocks"), "...")


@record
class Pairing(NamedTuple):
    """In each group of `period` columns the first `span` pair up, `distance` apart. The others pair with themselves."""

    distance: int
    span: int
    period: int

    def partner(self, column: int) -> int:
        offset = column % self.period
        if offset >= self.span:
            return column
        return column - self.distance if offset // self.distance % 2 else column + self.distance


@record
class Op(NamedTuple):
    name: str
    args: tuple[int, ...] = ()
    """Positions of earlier operations in the same list."""
    attrs: tuple[Any, ...] = ()

    def among(self, kept: list[int]) -> Op:
        """For a program whose operands start with only the `kept` ones."""
        return self._replace(attrs=(kept.index(self.attrs[0]),)) if self.name in (*LOADS, "lookup") else self


Formula = tuple[Op, ...]
"""An elementwise function of ``argument`` operations. Its last operation is the result."""


class Operand(NamedTuple):
    """An input. A, tiles: ``[M, width]``. B: ``[N, width]``. A row vector: ``[M]``. A column vector: ``[width]``.

    The last axis has stride 1, unless the operand is `transposed` (A, B or a mask), when the first one has. The other
    stride is free. Partials are a row vector that is yet to be summed: ``[width, M]``, contiguous. A lookup is a
    matrix with any number of rows. A width of zero is known only at run time.
    """

    role: Role
    dtype: str
    width: int
    transposed: bool = False
    stacked: bool = False


class Output(NamedTuple):
    sink: Sink
    value: int
    dtype: str
    scratch: bool = False
    transposed: bool = False
    """A pass may store ``[N, M]``. M is then rounded up to whole blocks, with zeros."""

    @property
    def by_rows(self) -> bool:
        """Whether it is one number for each row."""
        return self.sink.startswith("row")

    @property
    def by_columns(self) -> bool:
        return self.sink.startswith("column")

    @property
    def is_peak(self) -> bool:
        return self.sink.endswith("peak")


class Part(NamedTuple):
    width: int
    b: tuple[tuple[int, ...], ...]
    """For each accumulator, the B operand that meets each A operand."""
    ops: tuple[Op, ...]
    outputs: tuple[Output, ...]

    @property
    def period(self) -> int:
        """A tile must start at a multiple of this many columns, so that it splits no pair and no group."""
        return math.lcm(*(op.attrs[-1] for op in self.ops if op.name in ("partner", "group_sum")))


class Program(NamedTuple):
    operands: tuple[Operand, ...]
    a: tuple[int, ...]
    parts: tuple[Part, ...]
    skips: Axis | None = None
    shares: int = 1
    """Along the depth: how many stretches of the live blocks a kernel sums apart, so that there are enough tiles."""

    @property
    def precision(self) -> str:
        """The dtype of the values and of the reductions."""
        return "float64" if any(operand.dtype == "float64" for operand in self.operands) else "float32"

    @property
    def segmented(self) -> bool:
        return any(operand.role == "segments" for operand in self.operands)

    @property
    def mask(self) -> int | None:
        return next((i for i, operand in enumerate(self.operands) if operand.role == "mask"), None)

    @property
    def stacks_output(self) -> bool:
        return self.segmented and self.skips == "depth"

    @property
    def is_fp8(self) -> bool:
        """Whether it multiplies in FP8."""
        return bool(self.a) and self.operands[self.a[0]].dtype == FP8

    @property
    def outputs(self) -> list[Output]:
        return [output for part in self.parts for output in part.outputs]

    @property
    def buffers(self) -> int:
        """How many operands and outputs there are. Those are numbered in this order."""
        return len(self.operands) + len(self.outputs)

    @property
    def stacked(self) -> list[int]:
        """The buffers that have an axis of segments."""
        return [self.buffers - 1] if self.stacks_output else [i for i, x in enumerate(self.operands) if x.stacked]

    @property
    def has_epilogue(self) -> bool:
        """Whether it does more than store one product."""
        return [len(part.ops + part.outputs) for part in self.parts] != [2] or len(self.a) != 1

    @property
    def is_narrow(self) -> bool:
        """Whether it is an adapter's kind of product, whose time is that of reading A: masked, or of few columns."""
        plain = self.skips and not (self.has_epilogue or self.segmented or self.is_fp8)
        return self.mask is not None or bool(plain and self.parts[0].width <= _NARROW)

    @property
    def row_operand(self) -> int:
        """An operand whose first axis is M."""
        return next(i for i, operand in enumerate(self.operands) if operand.role in ("a", "tile", "row"))

    @property
    def columns(self) -> int:
        """N, over all parts and accumulators."""
        return sum(part.width * len(part.b) for part in self.parts)

    @property
    def heights(self) -> dict[int, int]:
        """N, for each B operand."""
        return {b: part.width for part in self.parts for terms in part.b for b in terms}

    def whole_tiles(self, part: Part) -> list[int]:
        """The tile operands of `part` that are no tables, which repeat along N."""
        loaded = (op.attrs[0] for op in part.ops if op.name == "tile")
        return [i for i in loaded if self.operands[i].width == part.width]

    def dumps(self) -> str:
        return as_text(self)

    @staticmethod
    def loads(text: str) -> Program:
        operands, a, parts, skips, shares = from_text(text)
        return Program(
            tuple(Operand(*operand) for operand in operands),
            a,
            tuple(
                Part(width, b, tuple(Op(*op) for op in ops), tuple(Output(*output) for output in outputs))
                for width, b, ops, outputs in parts
            ),
            skips,
            shares,
        )

    def __str__(self) -> str:
        lines = []
        for i, operand in enumerate(self.operands):
            shape = "S, " * operand.stacked + _SHAPES.get(operand.role, "M, {}").format(operand.width or "K")
            lines.append(f"{self._name(i)}: {operand.dtype}[{shape}]" + "  # transposed" * operand.transposed)
        lines += [f"skip({self.skips})"] if self.skips else []
        for part in self.parts:
            lines.append(f"with part(N={part.width}):")
            lines += [f"    v{i} = {self._spell(part, op)}" for i, op in enumerate(part.ops)]
            for x in part.outputs:
                lines.append(f"    {x.sink}(v{x.value}, {x.dtype}{', scratch' * x.scratch}{', T' * x.transposed})")
        return "\n".join(lines)

    def _name(self, operand: int) -> str:
        return f"{self.operands[operand].role}{operand}"

    def _spell(self, part: Part, op: Op) -> str:
        if op.name == "accumulator":
            terms = zip(self.a, part.b[op.attrs[0]], strict=True)
            masked = "" if self.mask is None else f".where({self._name(self.mask)}, 0)"
            return " + ".join(f"{self._name(a)}{masked} @ {self._name(b)}.T" for a, b in terms)
        if op.name in LOADS:
            return f"load({self._name(op.attrs[0])})"
        if op.name == "constant":
            return repr(op.attrs[0])
        return f"{op.name}({', '.join([*(f'v{arg}' for arg in op.args), *map(str, op.attrs)])})"


def as_text(value: tuple[Any, ...]) -> str:
    """JSON with single quotes: Inductor's C++ wrapper pastes an op's string between double ones as it is."""
    return json.dumps(value, separators=(",", ":")).replace('"', "'")


def from_text(text: str) -> Any:
    return _tuples(json.loads(text.replace("'", '"')))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value

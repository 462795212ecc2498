"""Runs a graph symbolically on one attention head, so that a rotation is known by its result and not by its spelling.

The value of a tensor is, for each of its places in a head, a sum of terms: a column of the head, times a sign, times at
most one entry of a table. A complex tensor is held as its real view.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch.fx import Node

from coda_inductor.graph.spelling import Call, indices
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import Size, dtype, equal, is_tensor, same_shape, shape
from coda_inductor.patterns.matches import NormLayer
from coda_inductor.patterns.rope.grid import Grid, concatenate
from coda_inductor.patterns.rope.tables import Table, Tables


class Term(NamedTuple):
    column: int
    sign: int = 1
    table: Table | None = None
    entry: int = 0


Sum = tuple[Term, ...]


class Part(NamedTuple):
    """The places before `edge` along a row axis, or the `rest`."""

    axis: int
    edge: int
    rest: bool


@dataclass(frozen=True)
class Heads:
    outer: tuple[int, ...]
    """What each leading axis runs along: a row axis by its number, or the heads as the highest number."""
    grid: Grid[Sum]
    """The other axes."""
    norm: NormLayer | None = None
    """The terms' columns are those after this norm."""
    part: Part | None = None
    """Given if it has only some of the rows."""
    unrotated: tuple[int, int] | None = None
    """A row axis, and how many first places along it hold their columns as they were, such as a class token."""

    @cached_property
    def rotates(self) -> bool:
        return any(map(is_rotated, self.grid.items))


def is_rotated(terms: Sum) -> bool:
    return len(terms) == 2 and all(term.table for term in terms) and terms[0].column != terms[1].column


def rotated(values: Mapping[Node, Heads]) -> list[Node]:
    return [node for node, heads in values.items() if heads.rotates]


def split_into_heads(survey: Survey, node: Node) -> Heads | None:
    """The value of `node`, if it is a view of ``[*rows, features]`` as ``[*rows, heads, ...]``."""
    if survey[node].name != "reshape":
        return None
    rows, sizes = shape(survey[node].input)[:-1], shape(node)
    if len(sizes) < len(rows) + 2:
        return None
    for axis in range(len(rows), -1, -1):  # A lone head's axis may lie anywhere.
        if same_shape(sizes[:axis] + sizes[axis + 1 : len(rows) + 1], rows) and (
            axis == len(rows) or equal(sizes[axis], 1)
        ):
            break
    else:
        return None
    inner = tuple(int(size) for size in sizes[len(rows) + 1 :])
    return Heads(
        (*range(axis), len(rows), *range(axis, len(rows))),
        Grid(inner, tuple((Term(j),) for j in range(math.prod(inner)))),
    )


class Interpreter:
    def __init__(self, survey: Survey, values: Mapping[Node, Heads]) -> None:
        self._survey, self._values, self._tables = survey, values, Tables(survey)

    def run(self, node: Node) -> Heads | None:
        """The value of `node` from those of its operands, or None if it is no such sum."""
        call = self._survey[node]
        known = [self._values[operand] for operand in self._survey.operands(node) if operand in self._values]
        if call.name == "opaque" or not known or not is_tensor(node):
            return None
        first = known[0]
        if any(value.outer != first.outer or value.norm is not first.norm for value in known):
            return None
        if call.name == "cat" and first.part and call["dim"] % len(shape(node)) < len(first.outer):
            return self._rejoined(call["tensors"], first.outer[call["dim"] % len(shape(node))])
        if any((value.part, value.unrotated) != (first.part, first.unrotated) for value in known):
            return None
        if call.name == "permute":
            return _permuted(first, call["dims"])
        if first.unrotated and not self._survey.is_identity(node):
            return None
        if call.name == "slice" and first.part is None and (part := _part(node, call, first.outer)):
            return replace(first, part=part)
        for operand in self._survey.operands(node):
            count = len(first.outer)
            if operand in self._values and not same_shape(shape(operand)[:count], shape(node)[:count]):
                return None
        grid = self._grid(node, call, first) if len(shape(node)) > len(first.outer) else None
        return None if grid is None else replace(first, grid=grid)

    def _rejoined(self, pieces: Sequence[Node], axis: int) -> Heads | None:
        """Rows that are left as they were, and then the rest."""
        if len(pieces) != 2 or not all(piece in self._values for piece in pieces):
            return None
        first, rest = (self._values[piece] for piece in pieces)
        edge, columns = first.part.edge if first.part else 0, sorted({x.column for own in rest.grid.items for x in own})
        if (first.part, rest.part) != (Part(axis, edge, False), Part(axis, edge, True)):
            return None
        is_plain = first.grid == Grid(rest.grid.shape, tuple((Term(j),) for j in columns))
        return replace(rest, part=None, unrotated=(axis, edge)) if is_plain and rest.rotates else None

    def _grid(self, node: Node, call: Call, first: Heads) -> Grid[Sum] | None:
        count, grid = len(first.outer), first.grid
        operands = self._survey.operands(node)
        if call.name == "mul" and len(operands) == 2:
            return self._product(node, first)
        if not all(operand in self._values and len(shape(operand)) > count for operand in operands):
            return None
        inner = _inner(shape(node)[count:], dtype(node).is_complex)
        if call.name in ("reshape", "cast", "detach", "view_as_real", "view_as_complex"):
            return grid.reshape(inner)
        if dtype(node).is_complex:
            return None
        match call.name:
            case "neg" | "mul" if self._survey.is_scaling(node) and self._survey.factor(node) in (1, -1):
                return _signed(grid, int(self._survey.factor(node)))
            case "add" | "sub" if len(operands) == 2 and call["alpha"] == 1:
                a, b = self._values[call.input].grid, self._values[call["other"]].grid
                b = _signed(b, -1) if call.name == "sub" else b
                if a.shape == b.shape == inner:
                    sums = tuple(x + y for x, y in zip(a.items, b.items, strict=True))
                    return Grid(inner, sums) if all(len(terms) <= 2 for terms in sums) else None
            case "slice" if all(cut.axis >= count for cut in call["cuts"]):
                for cut in call["cuts"]:
                    grid = grid.take(cut.axis - count, indices(cut, grid.shape[cut.axis - count]))
                return grid.reshape(inner)
            case "cat" | "stack" if (axis := call["dim"] % len(shape(node)) - count) >= 0:
                grids = [self._values[part].grid for part in call["tensors"]]
                if call.name == "stack":
                    grids = [part.reshape((*inner[:axis], 1, *inner[axis + 1 :])) for part in grids]
                return concatenate(grids, axis)
            case "flip" | "roll" if (axis := _sole(call["dims"], len(shape(node))) - count) >= 0:
                size = grid.shape[axis]
                if call.name == "flip":
                    return grid.take(axis, range(size)[::-1])
                if (shift := _sole(call["shifts"], size)) >= 0:
                    return grid.take(axis, [(i - shift) % size for i in range(size)])
        return None

    def _product(self, node: Node, heads: Heads) -> Grid[Sum] | None:
        x, operand = sorted(self._survey.operands(node), key=lambda operand: operand not in self._values)
        if operand in self._values or not same_shape(shape(x), shape(node)):
            return None
        if dtype(x).is_complex != dtype(operand).is_complex:
            return None
        if any(term.table for terms in heads.grid.items for term in terms):
            return None
        inner = _inner(shape(node)[len(heads.outer) :], is_complex=False)
        operand, negations = self._survey.origin(operand, node, lambda table: self._survey[table].name == "neg")
        table, columns = self._tables.read(operand, node, heads.outer, inner)

        def times(terms: Sum, entry: int, sign: int = 1) -> Sum:
            return tuple(Term(term.column, term.sign * sign * (-1) ** len(negations), table, entry) for term in terms)

        items = heads.grid.items
        if not dtype(x).is_complex:
            return Grid(inner, tuple(map(times, items, columns.items)))
        products = []
        for real, imaginary, column in zip(items[0::2], items[1::2], columns.items, strict=True):
            products.append(times(real, 2 * column) + times(imaginary, 2 * column + 1, sign=-1))
            products.append(times(real, 2 * column + 1) + times(imaginary, 2 * column))
        return Grid(heads.grid.shape, tuple(products))


def _part(node: Node, call: Call, outer: tuple[int, ...]) -> Part | None:
    if len(call["cuts"]) != 1 or len(shape(node)) != len(shape(call.input)):
        return None
    ((axis, start, _, step),) = call["cuts"]
    if axis >= len(outer) or outer[axis] == len(outer) - 1 or step != 1 or not call["keeps_axes"]:
        return None
    start, size, whole = start or 0, shape(node)[axis], shape(call.input)[axis]
    if not isinstance(start, int) or start < 0:
        return None
    if start == 0:
        return Part(outer[axis], size, False) if isinstance(size, int) and not equal(size, whole) else None
    return Part(outer[axis], start, True) if equal(start + size, whole) else None


def _permuted(heads: Heads, dims: tuple[int, ...]) -> Heads | None:
    count = len(heads.outer)
    if dims[count:] != tuple(range(count, len(dims))):
        return None
    return replace(heads, outer=tuple(heads.outer[dim] for dim in dims[:count]))


def _inner(sizes: tuple[Size, ...], is_complex: bool) -> tuple[int, ...]:
    return tuple(map(int, sizes)) + (2,) * is_complex


def _signed(grid: Grid[Sum], sign: int) -> Grid[Sum]:
    items = (tuple(term._replace(sign=term.sign * sign) for term in terms) for terms in grid.items)
    return Grid(grid.shape, tuple(items))


def _sole(value: object, modulus: int) -> int:
    """An int, or a sequence of one, made non-negative. Anything else gives -1."""
    value = value[0] if isinstance(value, tuple | list) and len(value) == 1 else value
    return value % modulus if isinstance(value, int) and modulus else -1

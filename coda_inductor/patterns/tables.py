"""The tables that a rotation multiplies by: which stored tensor, and how its axes lie against the heads'."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from coda_inductor.findings import Code
from coda_inductor.graphs import example
from coda_inductor.patterns import codes
from coda_inductor.patterns.grid import Grid
from coda_inductor.patterns.spelling import indices
from coda_inductor.patterns.survey import Survey
from coda_inductor.patterns.values import Size, dtype, equal, same_shape, shape


class Table(NamedTuple):
    node: Node
    row_axes: tuple[int | None, ...]
    flaw: tuple[Code, str] | None = None
    """Counts only if the product turns out to be part of a rotation."""


class Tables:
    """Gives one `Table` for all the spellings of it that one rotation uses."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._slices: dict[Any, Node] = {}

    def read(self, operand: Node, product: Node, outer: Sequence[int], inner: Sequence[int]) -> tuple[Table, Grid[int]]:
        """The table behind `operand`, and its column at each place of the head.

        The product's leading axes are `outer`: row axes by number, and the heads as the highest. `inner` is the shape
        of the others.
        """
        sizes = (1,) * (len(shape(product)) - len(shape(operand))) + shape(operand)
        varying = [axis for axis, size in enumerate(sizes) if not equal(size, 1)]
        rows = [axis for axis in varying if axis < len(outer)]
        within = [int(size) for size in sizes[len(outer) :]]

        node = self._stored(operand, product)
        stored = [axis for axis, size in enumerate(shape(node)) if not equal(size, 1)]
        along = {outer[axis]: own for axis, own in zip(rows, stored, strict=False)}
        table = Table(node, tuple(along.get(row) for row in range(len(outer) - 1)))
        if example(operand).requires_grad:
            table = table._replace(flaw=(codes.ROPE_TABLE_GRADIENT, "a table requires grad"))
        elif (
            len(outer) - 1 in along
            or not shape(node)
            or stored[len(rows) :] not in ([], [len(shape(node)) - 1])
            or len(shape(node)) - 1 in along.values()
            or not all(equal(sizes[axis], shape(product)[axis]) for axis in rows)
            or not (dtype(node).is_floating_point or dtype(node).is_complex)
            or example(node).is_conj()
        ):
            reason = f"a {dtype(operand)} table of shape {shape(operand)} multiplies heads of shape {shape(product)}"
            table = table._replace(flaw=(codes.ROPE_TABLE, reason))

        columns: Sequence[int] = range(math.prod(within))
        if table.flaw is None:
            table, columns = self._unsliced(table, columns)
        return table, Grid(tuple(within), tuple(columns)).broadcast(inner)

    def _stored(self, operand: Node, product: Node) -> Node:
        """The tensor before unit axes were added to it, which exists earlier."""
        survey = self._survey

        def only_adds_unit_axes(node: Node) -> bool:
            if survey[node].name != "reshape":
                return False
            before, after = shape(survey[node].input), shape(node)
            keeps_columns_last = bool(before and after) and (equal(before[-1], after[-1]) or equal(after[-1], 1))
            return keeps_columns_last and same_shape(_varying(before), _varying(after))

        node = survey.origin(operand, product, only_adds_unit_axes)[0]
        call = survey[node]
        if call.name == "slice" and not survey.memory.writers(node):
            return self._slices.setdefault((call.input, repr(call["cuts"]), repr(shape(node))), node)
        return node

    def _unsliced(self, table: Table, columns: Sequence[int]) -> tuple[Table, Sequence[int]]:
        """The table that this one is some columns of."""
        call = self._survey[table.node]
        if call.name != "slice" or self._survey.memory.writers(table.node):
            return table, columns
        whole, (cut, *others) = shape(call.input), call["cuts"]
        if others or cut.axis != len(whole) - 1 or not same_shape(whole[:-1], shape(table.node)[:-1]):
            return table, columns
        if example(call.input).requires_grad:
            return table, columns
        return table._replace(node=call.input), indices(cut, int(whole[-1]))


def _varying(sizes: Sequence[Size]) -> list[Size]:
    return [size for size in sizes if not equal(size, 1)]

"""The tables that a rotation multiplies by: which stored tensor, and how its axes lie against the heads'."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from coda_inductor.findings import Code
from coda_inductor.graph.nodes import example
from coda_inductor.graph.spelling import indices
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import Size, dtype, equal, same_shape, shape
from coda_inductor.patterns import codes
from coda_inductor.patterns.rope.grid import Grid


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

        node, columns = self._stored(operand, product, math.prod(within))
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

        return table, Grid(tuple(within), tuple(columns)).broadcast(inner)

    def _stored(self, operand: Node, product: Node, width: int) -> tuple[Node, list[int]]:
        """The tensor before unit axes were added and columns chosen, and which of its columns the operand's are.

        That one exists before the linear layers run, and is the same for all layers.
        """
        survey = self._survey

        def rearranges(node: Node) -> bool:
            return _adds_unit_axes(survey, node) or (width > 1 and _chosen_columns(survey, node) is not None)

        node, passed = survey.origin(operand, product, rearranges)
        columns = list(range(width))
        for step in passed:
            # A table with columns along several axes has a flaw, whatever they map to.
            if (chosen := _chosen_columns(survey, step)) is not None and max(columns) < len(chosen):
                columns = [chosen[column] for column in columns]
        call = survey[node]
        if call.name == "slice" and not survey.memory.writers(node):
            node = self._slices.setdefault((call.input, repr(call["cuts"]), repr(shape(node))), node)
        return node, columns


def _adds_unit_axes(survey: Survey, node: Node) -> bool:
    if survey[node].name != "reshape":
        return False
    before, after = shape(survey[node].input), shape(node)
    keeps_columns_last = bool(before and after) and (equal(before[-1], after[-1]) or equal(after[-1], 1))
    return keeps_columns_last and same_shape(_varying(before), _varying(after))


def _chosen_columns(survey: Survey, node: Node) -> Sequence[int] | None:
    """For each column of `node`, the column of its input that it is, if it only slices or repeats the last axis."""
    call = survey[node]
    if call.name not in ("slice", "repeat_interleave") or not shape(node) or equal(shape(node)[-1], 1):
        return None
    before = shape(call.input)
    if not before or equal(before[-1], 1) or not same_shape(_varying(before[:-1]), _varying(shape(node)[:-1])):
        return None
    if call.name == "slice":
        cut, *others = call["cuts"]
        return None if others or cut.axis != len(before) - 1 else indices(cut, int(before[-1]))
    if isinstance(call["repeats"], int) and call["dim"] in (-1, len(before) - 1):
        return [column for column in range(int(before[-1])) for _ in range(call["repeats"])]
    return None


def _varying(sizes: Sequence[Size]) -> list[Size]:
    return [size for size in sizes if not equal(size, 1)]

"""Reads the interpreter's values: which of a layer's columns each holds, and how it has rotated them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from coda_inductor.epilogue.program import Pairing
from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import at
from coda_inductor.graph.values import shape
from coda_inductor.operands import Factor
from coda_inductor.patterns import codes
from coda_inductor.patterns.rope.heads import Heads, Term, is_rotated, rotated


class Rotation(NamedTuple):
    start: int
    """The first column of its period, among those of all the heads that take turns."""
    pairing: Pairing
    own: Factor
    cross: Factor
    order: tuple[int, ...] | None
    """Where each column of the period comes from, if they have moved."""


def columns_of(heads: Heads) -> range | None:
    """The columns that `heads` is made of, if it has all rows, and one axis with a place for each of those."""
    used = sorted({term.column for terms in heads.grid.items for term in terms})
    whole = used and heads.part is None and heads.grid.shape == (len(used),) and used[-1] - used[0] < len(used)
    return range(used[0], used[-1] + 1) if whole else None


def is_untouched(heads: Heads) -> bool:
    columns = columns_of(heads)
    return columns is not None and heads.grid.items == tuple((Term(j),) for j in columns)


def shared_out(features: Node, values: Mapping[Node, Heads]) -> dict[Node, range] | None:
    """The fewest nodes whose heads, taken in turns, are all of `features`: each rotated, or else as it was."""

    def cycle(node: Node) -> float:
        outer = values[node].outer
        return int(shape(features)[-1]) / int(shape(node)[outer.index(len(outer) - 1)])

    plain = [node for node, heads in values.items() if is_untouched(heads)]
    turns: dict[Node, range] = {}
    taken, whole = set[int](), cycle(rotated(values)[0])
    for group in (rotated(values), plain):
        for node in sorted(group, key=lambda node: -len(values[node].grid.items)):
            if (columns := columns_of(values[node])) and cycle(node) == whole and taken.isdisjoint(columns):
                turns[node] = columns
                taken.update(columns)
        if not turns:
            return None
    return dict(sorted(turns.items(), key=lambda turn: turn[1].start)) if len(taken) == whole else None


def rotation_of(heads: Heads, columns: range, output: Node) -> Rotation:
    """A head's rotated columns come first, or else are a period of their own."""
    places = [j for j, terms in enumerate(heads.grid.items) if is_rotated(terms)]
    first, span = places[0], len(places)
    period = span if first else len(columns)
    others = ((j, terms) for j, terms in enumerate(heads.grid.items) if not first <= j < first + span)
    if first % period or any(terms != (Term(columns[j]),) for j, terms in others):
        raise Refusal(codes.ROPE_LAYOUT, f"the {span} columns that {at(output)} rotates lie unevenly in a head")
    start = columns[first]
    sums = [[term._replace(column=term.column - start) for term in heads.grid.items[j]] for j in places]
    order: list[int] = []
    for terms in sums:
        order.append(min((term.column for term in terms if term.column not in order), default=-1))
    if sorted(order) != list(range(span)):
        raise Refusal(codes.ROPE_LAYOUT, f"{at(output)} mixes columns that are no pairs")
    own, cross = zip(*((a, b) if a.column == j else (b, a) for j, (a, b) in zip(order, sums, strict=True)), strict=True)
    pairing = Pairing(max(order.index(cross[0].column), 1), span, period)
    for j in range(span):
        if span % (2 * pairing.distance) or cross[j].column != order[pairing.partner(j)]:
            mixed = f"columns {own[j].column} and {cross[j].column}"
            raise Refusal(codes.ROPE_LAYOUT, f"column {j} of the result of {at(output)} mixes {mixed}")
    moved = None if order == sorted(order) else (*order, *range(span, period))
    if moved and heads.unrotated:
        raise Refusal(codes.ROPE_LAYOUT, f"{at(output)} reorders the columns of only some rows")
    return Rotation(start, pairing, _factor(own, heads), _factor(cross, heads), moved)


def _factor(terms: Sequence[Term], heads: Heads) -> Factor:
    tables = list(dict.fromkeys(term.table for term in terms if term.table))
    for table in tables:
        if table.flaw:
            raise Refusal(*table.flaw)
    if len(tables) != 1:
        raise Refusal(codes.ROPE_TABLE, f"the factors of one side come from {len(tables)} tables")
    columns, signs = tuple(term.entry for term in terms), tuple(term.sign for term in terms)
    return Factor(tables[0].node, columns, signs, tables[0].row_axes, heads.unrotated)

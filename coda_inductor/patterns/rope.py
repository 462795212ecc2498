"""Rotary position embeddings: in each head, every leading column is mixed with one partner by two tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from coda_inductor.epilogue.program import Pairing
from coda_inductor.findings import Refusal
from coda_inductor.graphs import source
from coda_inductor.patterns import codes
from coda_inductor.patterns.barriers import Found, Region, at, region
from coda_inductor.patterns.heads import Heads, Interpreter, Sum, Term, split_into_heads
from coda_inductor.patterns.matches import Factor, Linear, Norm, Rope
from coda_inductor.patterns.survey import Survey
from coda_inductor.patterns.values import dtype, shape

Norms = Mapping[Node, Found[Norm]]
"""By the node that each reads."""


def find_rope(survey: Survey, layer: Found[Linear], norms: Norms) -> Found[Rope] | None:
    """The rotation of this layer's heads. Raises a `Refusal` for one that a `Rope` cannot describe."""
    linear = layer.match
    values, reached = _follow(survey, linear.output, norms)
    rotated = _rotated(values)
    if not rotated:
        wide = norms.get(linear.output)
        if wide and _rotated(_follow(survey, wide.match.output, norms)[0]):
            raise Refusal(codes.ROPE_NORM, f"the norm at {wide.match.source} spans {shape(linear.output)[-1]} columns")
        return None
    output = next((node for node in rotated if _spans_a_head(linear.output, node, values[node])), None)
    if output is None:
        raise Refusal(codes.ROPE_LAYOUT, f"{at(rotated[-1])} rotates columns that never form a whole head again")
    heads, site = values[output], source(output)
    pairing, own, cross = _rotation(heads.grid.items, output)

    output = _finished(survey, output, values, linear)
    area = layer.region | region(survey.cone(output, reached), (own.table, cross.table))
    if heads.norm:
        area |= Region(heads.norm.region.nodes, heads.norm.region.inputs)
    axes = (*heads.outer, len(heads.outer))
    return Found(Rope(linear, pairing, own, cross, output, axes, site, heads.norm.match if heads.norm else None), area)


def _follow(survey: Survey, start: Node, norms: Norms) -> tuple[dict[Node, Heads], set[Node]]:
    """The value of what is computed from the heads of `start`, as far as it has one, and every node on the way."""
    values: dict[Node, Heads] = {}
    unsplit = {start}
    in_norms: set[Node] = set()
    interpreter = Interpreter(survey, values)

    def accept(node: Node) -> bool:
        call = survey[node]
        if node in in_norms:
            return True
        if survey.is_identity(node) and call.input in unsplit:
            unsplit.add(node)
            return True
        is_view = call.name == "reshape" and call.input in unsplit
        heads = split_into_heads(survey, node) if is_view else interpreter.run(node)
        if heads is None:
            return False
        values[node] = heads
        if (norm := norms.get(node)) and heads.norm is None and _is_whole_and_untouched(start, node, heads):
            in_norms.update(norm.region.nodes)
            values[norm.match.output] = replace(heads, norm=norm)
        return True

    reached = set(survey.spread([start], accept))
    return values, reached


def _finished(survey: Survey, output: Node, values: Mapping[Node, Heads], linear: Linear) -> Node:
    """Takes in the cast back to the GEMM's dtype, and the concatenation with an unrotated rest that is empty."""
    node = output
    while (reader := survey.sole_reader(node)) and values.get(reader) == values[output]:
        if survey[reader].name == "cat" or dtype(reader) == linear.dtype != dtype(node):
            output = reader
        node = reader
    return output


def _is_rotated(terms: Sum) -> bool:
    return len(terms) == 2 and all(term.table for term in terms) and terms[0].column != terms[1].column


def _rotated(values: Mapping[Node, Heads]) -> list[Node]:
    return [node for node, heads in values.items() if any(map(_is_rotated, heads.grid.items))]


def _spans_a_head(features: Node, node: Node, heads: Heads) -> bool:
    """Whether `node` has as many elements as `features`, with one real axis for a head's."""
    count = shape(node)[heads.outer.index(len(heads.outer) - 1)]
    return len(heads.grid.shape) == 1 and int(count) * heads.grid.shape[0] == int(shape(features)[-1])


def _is_whole_and_untouched(features: Node, node: Node, heads: Heads) -> bool:
    in_order = all(terms == (Term(j),) for j, terms in enumerate(heads.grid.items))
    return in_order and _spans_a_head(features, node, heads)


def _rotation(columns: Sequence[Sum], output: Node) -> tuple[Pairing, Factor, Factor]:
    span = sum(map(_is_rotated, columns))
    if any(terms != (Term(j),) for j, terms in enumerate(columns) if j >= span):
        raise Refusal(codes.ROPE_LAYOUT, f"the {span} columns that {at(output)} rotates are not a head's first")
    own = [next((term for term in terms if term.column == j), terms[0]) for j, terms in enumerate(columns[:span])]
    cross = [next(term for term in terms if term is not mine) for terms, mine in zip(columns, own, strict=False)]
    pairing = Pairing(max(cross[0].column, 1), span, len(columns))
    for j in range(span):
        if own[j].column != j or cross[j].column != pairing.partner(j) or span % (2 * pairing.distance):
            mixed = f"columns {own[j].column} and {cross[j].column}"
            raise Refusal(codes.ROPE_LAYOUT, f"column {j} of the result of {at(output)} mixes {mixed}")
    return pairing, _factor(own), _factor(cross)


def _factor(terms: Sequence[Term]) -> Factor:
    tables = list(dict.fromkeys(term.table for term in terms if term.table))
    for table in tables:
        if table.flaw:
            raise Refusal(*table.flaw)
    if len(tables) != 1:
        raise Refusal(codes.ROPE_TABLE, f"the factors of one side come from {len(tables)} tables")
    columns, signs = tuple(term.entry for term in terms), tuple(term.sign for term in terms)
    return Factor(tables[0].node, columns, signs, tables[0].row_axes)

"""Rotary position embeddings: in each head, every leading column is mixed with one partner by two tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from coda_inductor.epilogue.program import Pairing
from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import Cover, at
from coda_inductor.graph.nodes import describe, source
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, shape
from coda_inductor.operands import Factor
from coda_inductor.patterns import codes
from coda_inductor.patterns.matches import HeadsResult, Layer, NormLayer, Rope
from coda_inductor.patterns.rope.heads import Heads, Interpreter, Sum, Term, is_rotated, rotated, split_into_heads

Norms = Mapping[Node, NormLayer]
"""By the node that each reads."""


def find_rope(survey: Survey, layer: Layer, norms: Norms) -> Rope | None:
    """The rotation of this layer's heads. Raises a `Refusal` for one that a `Rope` cannot describe."""
    wide = None
    values, reached = _follow(survey, layer.output, norms)
    if not rotated(values) and (wide := norms.get(layer.output)):
        values, reached = _follow(survey, wide.output, {})
    if not rotated(values):
        return None
    turns = _turns(layer.output, values, several=wide is None)
    if turns is None:
        raise Refusal(
            codes.ROPE_LAYOUT, f"{at(rotated(values)[-1])} rotates columns that never form a whole head again"
        )
    if len(turns) > 1 and (norm := next(filter(None, (values[node].norm for node in turns)), None)):
        raise Refusal(codes.ROPE_PATH, f"the norm at {norm.source} spans several of the heads that are rotated")
    rotations = {
        node: _rotation(_columns(values[node], i), node) for i, node in enumerate(turns) if node in rotated(values)
    }
    first, (pairing, own, cross) = next(iter(rotations.items()))
    for node, rotation in rotations.items():
        if rotation != rotations[first]:
            raise Refusal(codes.ROPE_TABLE, f"{at(first)} and {at(node)} rotate heads of one weight differently")

    results = tuple(_result(survey, node, values, layer, node in rotations) for node in turns)
    nodes = [node for result in results for node in survey.cone(result.node, reached)]
    cover = layer.cover | Cover.of(nodes, (own.table, cross.table))
    head_norm = values[first].norm
    if norm := head_norm or wide:
        cover |= norm.cover.unshared()
    return Rope(layer, pairing, own, cross, results, source(first), cover, head_norm, wide)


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
            in_norms.update(norm.cover.nodes)
            values[norm.output] = replace(heads, norm=norm)
        return True

    reached = set(survey.spread([start], accept))
    return values, reached


def _turns(features: Node, values: Mapping[Node, Heads], several: bool) -> list[Node] | None:
    """The fewest nodes whose heads, taken in turns, are all of `features`: each rotated, or else as it was."""
    for size in sorted({len(values[node].grid.items) for node in rotated(values)}, reverse=True):
        turns: dict[int, Node] = {}
        count = 0
        for node in (*rotated(values), *values):
            heads = values[node]
            whole, rest = divmod(int(shape(features)[-1]), _count(node, heads) * size)
            if heads.grid.shape != (size,) or rest or whole != (count or whole):
                continue
            turn, *others = {term.column // size for terms in heads.grid.items for term in terms}
            if not others and (heads.rotates or (count and _in_order(_columns(heads, turn)))):
                count = whole
                turns.setdefault(turn, node)
        if len(turns) == count and (count == 1 or (count and several)):
            return [turns[turn] for turn in range(count)]
    return None


def _columns(heads: Heads, turn: int) -> list[Sum]:
    """The head's columns, counted from the start of its turn."""
    if not turn:
        return list(heads.grid.items)
    start = turn * len(heads.grid.items)
    return [tuple(term._replace(column=term.column - start) for term in terms) for terms in heads.grid.items]


def _result(survey: Survey, node: Node, values: Mapping[Node, Heads], layer: Layer, rotates: bool) -> HeadsResult:
    node = _finished(survey, node, values, layer) if rotates else node
    outer = values[node].outer
    return HeadsResult(node, (*outer, len(outer)), rotates, _strides_matter(survey, node))


def _strides_matter(survey: Survey, node: Node) -> bool:
    """Not if only attention reads it, whose result may follow its layout, but is made contiguous before any view."""
    for reader in survey.readers[node]:
        passes = survey[reader].name == "permute" or describe(reader) == "scaled_dot_product_attention"
        ends = describe(reader) == "contiguous" or (passes and not _strides_matter(survey, reader))
        if not ends or not survey.is_final(reader):
            return True
    return False


def _finished(survey: Survey, output: Node, values: Mapping[Node, Heads], layer: Layer) -> Node:
    """Takes in the cast back to the GEMM's dtype, and the concatenation with an unrotated rest that is empty."""
    node = output
    while (reader := survey.sole_reader(node)) and values.get(reader) == values[output]:
        if survey[reader].name == "cat" or dtype(reader) == layer.dtype != dtype(node):
            output = reader
        node = reader
    return output


def _count(node: Node, heads: Heads) -> int:
    return int(shape(node)[heads.outer.index(len(heads.outer) - 1)])


def _in_order(columns: Sequence[Sum]) -> bool:
    return all(terms == (Term(j),) for j, terms in enumerate(columns))


def _is_whole_and_untouched(features: Node, node: Node, heads: Heads) -> bool:
    """Whether `node` has all of `features`, with one real axis for a head's."""
    whole = len(heads.grid.shape) == 1 and _count(node, heads) * heads.grid.shape[0] == int(shape(features)[-1])
    return whole and _in_order(heads.grid.items)


def _rotation(columns: Sequence[Sum], output: Node) -> tuple[Pairing, Factor, Factor]:
    span = sum(map(is_rotated, columns))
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

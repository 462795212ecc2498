"""Rotary position embeddings: in each head, every leading column is mixed with one partner by two tables."""

from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from coda_inductor.epilogue.program import Pairing
from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import Cover, at
from coda_inductor.graph.nodes import describe, source
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, shape
from coda_inductor.patterns import codes
from coda_inductor.patterns.matches import HeadsResult, Layer, NormLayer, Rope
from coda_inductor.patterns.rope.columns import columns_of, is_untouched, rotation_of, shared_out
from coda_inductor.patterns.rope.heads import Heads, Interpreter, rotated, split_into_heads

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
    turns = shared_out(layer.output, values)
    if turns is None or (wide and len(turns) > 1):
        raise Refusal(codes.ROPE_LAYOUT, f"{at(rotated(values)[-1])} rotates columns that never form whole heads again")
    rotations = {
        node: rotation_of(values[node], columns, node) for node, columns in turns.items() if values[node].rotates
    }
    first, rotation = next(iter(rotations.items()))
    for node, other in rotations.items():
        if other[1:] != rotation[1:]:
            raise Refusal(codes.ROPE_TABLE, f"{at(first)} and {at(node)} rotate heads of one weight differently")
    _, pairing, own, cross, order = rotation
    if any(edge % pairing.period for columns in turns.values() for edge in (columns.start, columns.stop)):
        raise Refusal(codes.ROPE_LAYOUT, f"the heads of {at(first)} alternate with others of another size")
    for node, columns in turns.items():
        if (norm := values[node].norm) and (
            list(rotations) != [node] or order or not _spans(norm, values, columns, pairing)
        ):
            raise Refusal(codes.ROPE_PATH, f"the norm at {norm.source} does not span just the head that is rotated")
    if order and (wide or equal(shape(layer.output)[-2], 1)):
        raise Refusal(codes.ROPE_LAYOUT, f"{at(first)} reorders the columns, behind a norm or for a single token")

    cycle, starts = max(columns.stop for columns in turns.values()), {each.start for each in rotations.values()}
    rotating = tuple(start in starts for start in range(0, cycle, pairing.period))
    results = tuple(_result(survey, node, values, layer) for node in turns)
    nodes = [node for result in results for node in survey.cone(result.node, reached)]
    cover = layer.cover | Cover.of(nodes, (own.table, cross.table))
    head_norm = values[first].norm
    if norm := head_norm or wide:
        cover |= norm.cover.unshared()
    return Rope(layer, pairing, own, cross, results, source(first), cover, rotating, order, head_norm, wide)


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
        if (norm := norms.get(node)) and heads.norm is None and is_untouched(heads):
            in_norms.update(norm.cover.nodes)
            values[norm.output] = replace(heads, norm=norm)
        return True

    reached = set(survey.spread([start], accept))
    return values, reached


def _spans(norm: NormLayer, values: Mapping[Node, Heads], columns: range, pairing: Pairing) -> bool:
    return columns_of(values[norm.input]) == columns and len(columns) == pairing.period


def _result(survey: Survey, node: Node, values: Mapping[Node, Heads], layer: Layer) -> HeadsResult:
    node = _finished(survey, node, values, layer) if values[node].rotates else node
    outer = values[node].outer
    return HeadsResult(node, (*outer, len(outer)), _strides_matter(survey, node))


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

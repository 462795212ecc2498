"""Low-rank adapters: ``linear(x) + scale * up(down(dropout(x)))``."""

from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from coda_inductor.graph.barriers import Cover
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import covers, dtype, same_shape, shape
from coda_inductor.operands import Adapter
from coda_inductor.patterns.layers.sums import addend, drawn
from coda_inductor.patterns.matches import Layer


class _Found(NamedTuple):
    output: Node
    adapter: Adapter
    cover: Cover
    """From `low` on."""
    up: Node
    down: Node


def with_adapters(survey: Survey, products: dict[Node, Layer]) -> dict[Node, Layer]:
    """The layers that are no adapter's, each with its adapters, under the node that multiplies."""
    plain, layers = {layer.output: node for node, layer in products.items()}, dict(products)
    for node, whole in products.items():
        opened, own = whole, list[Node]()
        while node in layers and (found := _next_adapter(survey, opened, products, plain)):
            opened = _extended(opened, found.output, found.cover, found.adapter)
            adapter, first = _with_first_layer(survey, whole, found, products[found.down])
            whole = _extended(whole, found.output, found.cover | first, adapter)
            own += [found.up, found.down]
            if dtype(found.output) == whole.dtype or _is_widened(survey, products[node]):
                for product in own:
                    layers.pop(product, None)
                layers[node] = replace(whole, opened=opened)
    return layers


def _extended(layer: Layer, output: Node, cover: Cover, adapter: Adapter) -> Layer:
    return layer.extended(output, cover, adapters=(*layer.linear.adapters, adapter))


def _is_widened(survey: Survey, layer: Layer) -> bool:
    """Whether the model casts the layer's own result up, as one that computes in 16 bits among wider ones does."""
    node = layer.output
    while (reader := survey.sole_reader(node)) and survey.is_lossless(reader):
        node = reader
    return dtype(node) != layer.dtype


def _next_adapter(survey: Survey, layer: Layer, products: dict[Node, Layer], plain: dict[Node, Node]) -> _Found | None:
    added = addend(survey, layer.output)
    if added is None or added.scale != 1:
        return None
    up = _product_before(survey, added.other, plain)
    if up is None or products[up].linear.transposed:
        return None
    second = products[up]
    down = _product_before(survey, second.input, plain)
    if down is None or _undropped(survey, products[down].input) is not _undropped(survey, layer.input):
        return None
    update = addend(survey, second.output)
    if update is None or update.sum is not added.sum or not same_shape(shape(second.output), shape(layer.output)):
        return None
    nodes = [*added.nodes]
    while dtype(nodes[-1]) != layer.dtype and (cast := survey.sole_reader(nodes[-1])) and survey.is_identity(cast):
        nodes.append(cast)
    nodes = nodes if dtype(nodes[-1]) == layer.dtype else added.nodes  # The casts of a wider sum are its reader's.
    adapter = Adapter(second.input, second.linear.weight, update.scale, bias=second.linear.bias)
    return _Found(nodes[-1], adapter, second.cover | Cover.of([*nodes, *update.nodes], [update.scale]), up, down)


def _with_first_layer(survey: Survey, layer: Layer, found: _Found, first: Layer) -> tuple[Adapter, Cover]:
    """The adapter with its first layer and that one's nodes, if it is a bare one that serves nothing else."""
    is_bare = first.linear.bias is None and not first.linear.transposed
    if not is_bare or first.output is not found.adapter.low or survey.sole_reader(first.output) is None:
        return found.adapter, Cover()

    def is_copy(node: Node) -> bool:
        return (survey.keeps_rows(node) or survey[node].name == "cast") and covers(dtype(node), layer.dtype)

    x, own = survey.origin(layer.input, layer.output, is_copy)
    node, copies, dropouts = first.input, list[Node](), list[Node]()
    while node is not x and node not in own:
        if is_copy(node):
            copies.append(node)
        elif not dropouts and drawn(survey, node) and all(map(survey.sole_reader, (node, *copies))):
            dropouts = [*copies, node]
        else:
            return found.adapter, Cover()
        node = survey[node].input
    dropout = drawn(survey, dropouts[-1]) if dropouts else None
    cover = first.cover | Cover.of(dropouts, [node], set(copies) - set(dropouts))
    return found.adapter._replace(low=None, down=first.linear.weight, dropout=dropout), cover


def _product_before(survey: Survey, node: Node, plain: dict[Node, Node]) -> Node | None:
    while node not in plain:
        if not (survey.is_scaling(node) or survey.is_identity(node)):
            return None
        (node,) = survey.operands(node)
    return plain[node]


def _undropped(survey: Survey, node: Node) -> Node:
    while survey[node].name in ("dropout", "reshape", "cast"):
        node = survey[node].input
    return node

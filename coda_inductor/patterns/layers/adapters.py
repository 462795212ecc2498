"""Low-rank adapters: ``linear(x) + scale * up(down(dropout(x)))``."""

from collections.abc import Iterable

from torch.fx import Node

from coda_inductor.graph.barriers import Cover
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, same_shape, shape
from coda_inductor.operands import Adapter
from coda_inductor.patterns.layers.sums import addend
from coda_inductor.patterns.matches import Layer


def with_adapters(survey: Survey, products: dict[Node, Layer]) -> tuple[dict[Node, Layer], dict[Node, Layer]]:
    """The layers that are no adapter's, each with its adapters, and the first layer of each adapter with a `down`.

    All are under the node that multiplies.
    """
    plain = {layer.output: node for node, layer in products.items()}
    layers, downs = dict(products), dict[Node, Layer]()
    for node, layer in products.items():
        own: dict[Node, Node] = {}
        while node in layers and (adapted := _with_adapter(survey, layer, products, plain)):
            layer, up, down = adapted
            own[up] = down
            if dtype(layer.output) == layer.dtype:
                layers[node] = layer
                for (up, down), adapter in zip(own.items(), layer.linear.adapters, strict=True):
                    layers.pop(up, None)
                    layers.pop(down, None)
                    downs |= {down: products[down]} if adapter.down else {}
    return layers, downs


def unpaired(layers: Iterable[Layer], downs: Iterable[Layer]) -> list[Node]:
    """The `low` of each adapter that is among only `layers`, or only `downs`."""
    return sorted({adapter.low for layer in layers for adapter in layer.linear.adapters} ^ {x.output for x in downs})


def _with_adapter(
    survey: Survey, layer: Layer, products: dict[Node, Layer], plain: dict[Node, Node]
) -> tuple[Layer, Node, Node] | None:
    """Also gives the products of `up` and `down`."""
    added = addend(survey, layer.output)
    if added is None or added.scale != 1:
        return None
    up = _product_before(survey, added.other, plain)
    if up is None or products[up].linear.bias is not None or products[up].linear.transposed:
        return None
    second = products[up]
    down = _product_before(survey, second.input, plain)
    if down is None or _undropped(survey, products[down].input) is not _undropped(survey, layer.input):
        return None
    update = addend(survey, second.output)
    if update is None or update.sum is not added.sum or not same_shape(shape(second.output), shape(layer.output)):
        return None
    nodes = [*added.nodes]
    while dtype(nodes[-1]) != layer.dtype:
        cast = survey.sole_reader(nodes[-1])
        if cast is None or not survey.is_identity(cast):
            break  # A wider sum goes on to the next adapter.
        nodes.append(cast)
    first = products[down]
    bare = first.output is second.input and first.linear.bias is None and not first.linear.transposed
    adapter = Adapter(second.input, second.linear.weight, update.scale, first.linear.weight if bare else None)
    cover = products[up].cover | Cover.of([*nodes, *update.nodes], [update.scale])
    return layer.extended(nodes[-1], cover, adapters=(*layer.linear.adapters, adapter)), up, down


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

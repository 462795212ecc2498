"""Linear layers: ``F.layer``, ``x @ w.T`` and ``addmm``, with their bias, their adapters and their split."""

from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from coda_inductor import tree
from coda_inductor.graph.barriers import Cover
from coda_inductor.graph.nodes import source
from coda_inductor.graph.spelling import indices
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, has_features, same_shape, shape
from coda_inductor.operands import Linear
from coda_inductor.patterns.layers.adapters import with_adapters
from coda_inductor.patterns.layers.sums import addend
from coda_inductor.patterns.matches import Layer


class Layers(NamedTuple):
    by_product: dict[Node, Layer]
    """Each layer under the node that multiplies, in graph order. Adapters' own layers are left out."""
    by_output: dict[Node, Layer]
    by_node: dict[Node, Layer]
    """Under each node that is part of only that layer, or of its adapters."""


def find_layers(survey: Survey) -> Layers:
    products = {}
    for node in survey.named("linear", "matmul", "addmm"):
        if found := _product(survey, node):
            products[node] = _with_bias(survey, _with_rows(survey, found))
    layers = with_adapters(survey, products)
    by_node = {node: layer for layer in layers.values() for node in layer.cover.nodes - layer.cover.shared}
    return Layers(layers, {found.output: found for found in layers.values()}, by_node)


def readers(survey: Survey, start: Node, layers: Layers) -> tuple[list[Node], list[Layer], list[tuple[Node, Node]]]:
    """`start` and its views, the layers whose rows those are, and each other reader with the view that it reads."""
    views, found, others = [start], list[Layer](), list[tuple[Node, Node]]()
    for value in views:
        for node in survey.readers[value]:
            if survey.keeps_rows(node) or survey.is_identity(node):
                views.append(node)
            else:
                others.append((value, node))
    strangers = []
    for value, node in others:
        layer = layers.by_node.get(node)
        if layer is None or layer.input not in views or value in tree.find(layer.linear, Node):
            strangers.append((value, node))
        elif layer not in found:
            found.append(layer)
    return views, found, strangers


def rows_of(survey: Survey, layer: Layer) -> Node:
    """The same node for all linear layers that read the same rows."""
    return survey.origin(layer.input, layer.output, survey.keeps_rows)[0]


def _product(survey: Survey, node: Node) -> Layer | None:
    call = survey[node]
    match call.name:
        case "linear":
            x, weight, bias, transposed = call.input, call["weight"], call["bias"], False
        case "matmul":
            x, weight, bias, transposed = call.input, call["other"], None, True
        case "addmm" if call["alpha"] == 1 and call["beta"] == 1:
            x, weight, bias, transposed = call["mat1"], call["mat2"], call.input, True
        case _:
            return None
    if len(shape(weight)) != 2 or len(shape(x)) < 2 or not dtype(node).is_floating_point or dtype(node).itemsize < 2:
        return None
    if any(equal(size, 0) for size in shape(x)) or not has_features(x) or not has_features(node):
        return None
    if bias is not None and not same_shape(shape(bias), shape(node)[-1:]):
        return None

    def is_transpose(candidate: Node) -> bool:
        return survey[candidate].name == "permute" and survey[candidate]["dims"] == (1, 0)

    weight, transposes = survey.origin(weight, node, is_transpose)
    transposed ^= len(transposes) % 2 == 1
    linear = Linear(weight, bias, (), dtype(node), transposed)
    return Layer(linear, x, node, source(node), Cover.of([node], (x, weight, bias)))


def _with_rows(survey: Survey, layer: Layer) -> Layer:
    """Takes in the pair of views that flattens the rows for a two-dimensional product, and restores them."""
    restored = survey.sole_reader(layer.output)
    if restored is None or not survey.keeps_rows(restored) or survey.is_identity(restored):
        return layer
    x, flattening = survey.origin(layer.input, layer.output, survey.keeps_rows)
    for candidate in (*flattening, x):
        if len(shape(candidate)) > 1 and same_shape(shape(candidate)[:-1], shape(restored)[:-1]):
            cover = Cover.of([*layer.cover.nodes, restored], (candidate, layer.linear.weight, layer.linear.bias))
            return replace(layer, input=candidate, output=restored, cover=cover)
    return layer


def _with_bias(survey: Survey, layer: Layer) -> Layer:
    added = addend(survey, layer.output) if layer.linear.bias is None else None
    if added is None or len(added.nodes) != 1 or added.scale != 1 or dtype(added.sum) != layer.dtype:
        return layer
    if not dtype(added.other).is_floating_point or not same_shape(shape(added.other), shape(layer.output)[-1:]):
        return layer
    return layer.extended(added.sum, Cover.of(added.nodes, [added.other]), bias=added.other)


def pieces(survey: Survey, layer: Layer) -> list[Layer]:
    """A layer for each reader that takes a range of this layer's features, by ascending range."""
    split = []
    sizes = shape(layer.output)
    for reader in survey.readers[layer.output]:
        call = survey[reader]
        if call.name != "slice" or not same_shape(shape(reader)[:-1], sizes[:-1]):
            continue
        taken = next((indices(cut, int(sizes[-1])) for cut in call["cuts"] if cut.axis == len(sizes) - 1), None)
        if taken and taken.step == 1 and equal(shape(reader)[-1], len(taken)):
            cover = Cover(frozenset([reader]), shared=frozenset([layer.output]))
            split.append((taken.start, layer.extended(reader, cover, features=(taken.start, taken.stop))))
    return [piece for _, piece in sorted(split, key=lambda entry: entry[0])]


def is_partition(survey: Survey, whole: Layer, split: list[Layer]) -> bool:
    """Whether the pieces take every feature once, and nothing else reads the whole."""
    edge = 0
    for piece in split:
        if piece.linear.features is None or piece.linear.features[0] != edge:
            return False
        edge = piece.linear.features[1]
    return equal(shape(whole.output)[-1], edge) and len(split) == len(survey.readers[whole.output])

"""Linear layers: ``F.linear``, ``x @ w.T`` and ``addmm``, with their bias, their adapters and their split."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Node

from coda_inductor.graphs import source
from coda_inductor.patterns.barriers import Found, Region, region
from coda_inductor.patterns.matches import Adapter, Linear, Scalar
from coda_inductor.patterns.spelling import indices
from coda_inductor.patterns.survey import Survey
from coda_inductor.patterns.values import dtype, equal, has_features, is_number, number, same_shape, scalar, shape


class Layers(NamedTuple):
    by_product: dict[Node, Found[Linear]]
    """Each layer under the node that multiplies, in graph order. Adapters' own layers are left out."""
    by_output: dict[Node, Found[Linear]]
    downs: dict[Node, Found[Linear]]
    """The first layer of each adapter that has a `down`, under the node that multiplies."""


class Addend(NamedTuple):
    """``sum = other + scale * value``, where `nodes` lead from the value to the sum."""

    sum: Node
    other: Node
    scale: Scalar
    nodes: list[Node]


def find_layers(survey: Survey) -> Layers:
    products = {}
    for node in survey.named("linear", "matmul", "addmm"):
        if found := _product(survey, node):
            products[node] = _with_bias(survey, _with_rows(survey, found))
    plain = {found.match.output: node for node, found in products.items()}
    layers, downs = dict(products), dict[Node, Found[Linear]]()
    for node, found in products.items():
        own: dict[Node, Node] = {}
        while node in layers and (adapted := _with_adapter(survey, found, products, plain)):
            found, up, down = adapted
            own[up] = down
            if dtype(found.match.output) == found.match.dtype:
                layers[node] = found
                for (up, down), adapter in zip(own.items(), found.match.adapters, strict=True):
                    layers.pop(up, None)
                    layers.pop(down, None)
                    downs |= {down: products[down]} if adapter.down else {}
    return Layers(layers, {found.match.output: found for found in layers.values()}, downs)


def rows_of(survey: Survey, linear: Linear) -> Node:
    """The same node for all linear layers that read the same rows."""
    return survey.origin(linear.input, linear.output, survey.keeps_rows)[0]


def _product(survey: Survey, node: Node) -> Found[Linear] | None:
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
    linear = Linear(x, weight, bias, node, dtype(node), source(node), transposed)
    return Found(linear, region([node], (x, weight, bias)))


def _with_rows(survey: Survey, found: Found[Linear]) -> Found[Linear]:
    """Takes in the pair of views that flattens the rows for a two-dimensional product, and restores them."""
    linear = found.match
    restored = survey.sole_reader(linear.output)
    if restored is None or not survey.keeps_rows(restored) or survey.is_identity(restored):
        return found
    x, flattening = survey.origin(linear.input, linear.output, survey.keeps_rows)
    for candidate in (*flattening, x):
        if len(shape(candidate)) > 1 and same_shape(shape(candidate)[:-1], shape(restored)[:-1]):
            area = region([*found.region.nodes, restored], (candidate, linear.weight, linear.bias))
            return Found(replace(linear, input=candidate, output=restored), area)
    return found


def _with_bias(survey: Survey, found: Found[Linear]) -> Found[Linear]:
    linear = found.match
    added = addend(survey, linear.output) if linear.bias is None else None
    if added is None or len(added.nodes) != 1 or added.scale != 1 or dtype(added.sum) != linear.dtype:
        return found
    if not dtype(added.other).is_floating_point or not same_shape(shape(added.other), shape(linear.output)[-1:]):
        return found
    return Found(replace(linear, bias=added.other, output=added.sum), found.region | region(added.nodes, [added.other]))


def _with_adapter(
    survey: Survey, found: Found[Linear], products: dict[Node, Found[Linear]], plain: dict[Node, Node]
) -> tuple[Found[Linear], Node, Node] | None:
    """``linear(x) + scale * up(down(dropout(x)))``. Also gives the products of `up` and `down`."""
    linear = found.match
    added = addend(survey, linear.output)
    if added is None or added.scale != 1:
        return None
    up = _product_before(survey, added.other, plain)
    if up is None or products[up].match.bias is not None or products[up].match.transposed:
        return None
    second = products[up].match
    down = _product_before(survey, second.input, plain)
    if down is None or _undropped(survey, products[down].match.input) is not _undropped(survey, linear.input):
        return None
    update = addend(survey, second.output)
    if update is None or update.sum is not added.sum or not same_shape(shape(second.output), shape(linear.output)):
        return None
    nodes = [*added.nodes]
    while dtype(nodes[-1]) != linear.dtype:
        cast = survey.sole_reader(nodes[-1])
        if cast is None or not survey.is_identity(cast):
            break  # A wider sum goes on to the next adapter.
        nodes.append(cast)
    first = products[down].match
    bare = first.output is second.input and first.bias is None and not first.transposed
    adapter = Adapter(second.input, second.weight, update.scale, first.weight if bare else None)
    area = found.region | products[up].region | region([*nodes, *update.nodes], [update.scale])
    return Found(replace(linear, output=nodes[-1], adapters=(*linear.adapters, adapter)), area), up, down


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


def addend(survey: Survey, value: Node) -> Addend | None:
    """Follows `value` through casts and constant factors to a sum with another tensor. Each step is the only reader."""
    nodes = scaled(survey, value)
    value = nodes[-1] if nodes else value
    node = survey.sole_reader(value)
    call = survey[node]
    if node is None or call.name not in ("add", "sub") or len(survey.operands(node)) != 2:
        return None
    if value is call["other"] and is_number(call["alpha"]):
        other, factors = call.input, [call["alpha"], -1 if call.name == "sub" else 1]
    elif call.name == "add" and call["alpha"] == 1:
        other, factors = call["other"], []
    else:
        return None
    factors += [survey.factor(step) for step in nodes if survey.is_scaling(step)]
    return Addend(node, other, _product_of(factors), [*nodes, node])


def scaled(survey: Survey, value: Node) -> list[Node]:
    """The casts and constant factors that follow `value`, while each is the only reader."""
    nodes = []
    while (node := survey.sole_reader(value)) and (survey.is_identity(node) or survey.is_scaling(node)):
        nodes.append(value := node)
    return nodes


def _product_of(factors: list[Any]) -> Scalar:
    factors = [factor for factor in factors if factor != 1]
    return scalar(factors[0]) if len(factors) == 1 else math.prod(map(number, factors), start=1.0)


def pieces(survey: Survey, found: Found[Linear]) -> list[Found[Linear]]:
    """A layer for each reader that takes a range of this layer's features, by ascending range."""
    linear, split = found.match, []
    sizes = shape(linear.output)
    for reader in survey.readers[linear.output]:
        call = survey[reader]
        if call.name != "slice" or not same_shape(shape(reader)[:-1], sizes[:-1]):
            continue
        taken = next((indices(cut, int(sizes[-1])) for cut in call["cuts"] if cut.axis == len(sizes) - 1), None)
        if taken and taken.step == 1 and equal(shape(reader)[-1], len(taken)):
            piece = replace(linear, output=reader, features=(taken.start, taken.stop))
            area = found.region | Region(frozenset([reader]), shared=frozenset([linear.output]))
            split.append((taken.start, Found(piece, area)))
    return [piece for _, piece in sorted(split, key=lambda entry: entry[0])]


def is_partition(survey: Survey, whole: Linear, split: list[Found[Linear]]) -> bool:
    """Whether the pieces take every feature once, and nothing else reads the whole."""
    edge = 0
    for piece in split:
        if piece.match.features is None or piece.match.features[0] != edge:
            return False
        edge = piece.match.features[1]
    return equal(shape(whole.output)[-1], edge) and len(split) == len(survey.readers[whole.output])

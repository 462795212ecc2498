"""Respells ``layer(x).view(*rows, 3, heads, size).unbind(-3)`` as a split of the features, and views of its pieces.

Both give the same views of the same memory, and the patterns know the second as several layers in one weight.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor.graph.effects import modes
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import example, run
from coda_inductor.graph.spelling import indices
from coda_inductor.graph.values import same_shape, same_width, shape

_LAYERS = ("linear", "matmul", "addmm", "add", "cast")
"""What a linear layer ends with, its bias and adapters included."""


class _Packed(NamedTuple):
    whole: Node
    inner: tuple[int, ...]
    """The axes of one piece's features."""
    order: tuple[int, ...]
    """Of a piece's axes, as the graph has permuted them."""
    pieces: dict[Node, int]
    between: list[Node]


def split_before_viewing(graph: Graph, memory: Memory) -> bool:
    """Whether it has changed the graph."""
    found = [packed for node in graph.nodes if (packed := _packed(node, memory))]
    mode = modes(graph) if found else {}
    found = [one for one in found if all(mode[node] == mode[one.whole] for node in (*one.between, *one.pieces))]
    for packed in found:
        _respell(packed)
    return bool(found)


def _packed(view: Node, memory: Memory) -> _Packed | None:
    calls = memory.calls
    if calls[view].name != "reshape" or not _may_be_a_layer(whole := calls[view].input, memory):
        return None
    axis = len(shape(whole)) - 1
    sizes: tuple[Any, ...] = shape(view)
    if axis < 1 or len(sizes) < axis + 3 or not same_shape(sizes[:axis], shape(whole)[:-1]):
        return None
    if memory.writers(whole) or view not in memory.aliases(whole):
        return None
    between, order = [view], tuple(range(len(sizes)))
    while len(users := list(between[-1].users)) == 1 and calls[users[0]].name == "permute":
        order = tuple(order[dim] for dim in calls[users[0]]["dims"])
        between += users
    if len(users) == 1 and calls[users[0]].name == "pieces":
        between += users
    elif memory.is_shared_with_caller(whole):  # Autograd lets it write to an indexed tensor, but not to a split one.
        return None
    pieces = {}
    for piece in between[-1].users:
        if calls[piece].name != "slice" or [cut.axis for cut in calls[piece]["cuts"]] != [order.index(axis)]:
            return None
        others = [sizes[own] for own in order if own != axis]
        if not isinstance(sizes[axis], int) or not same_shape(shape(piece), others):
            return None
        if len(taken := indices(calls[piece]["cuts"][0], sizes[axis])) != 1:
            return None
        pieces[piece] = taken[0]
    inner = sizes[axis + 1 :]
    if len(pieces) < 2 or not all(isinstance(size, int) and size for size in inner):
        return None
    order = tuple(own - (own > axis) for own in order if own != axis)
    return _Packed(whole, inner, order, pieces, between) if private.is_plain_example(example(whole)) else None


def _may_be_a_layer(node: Node, memory: Memory) -> bool:
    while (call := memory.calls[node]).name == "reshape" and same_width(node, call.input):
        node = call.input
    return call.name in _LAYERS


def _respell(packed: _Packed) -> None:
    graph, view = packed.whole.graph, packed.between[0]

    def insert(like: Node, target: Any, *args: Any) -> Node:
        with graph.inserting_before(like):
            node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args)
        with private.faking(example(view)), torch.set_grad_enabled(example(view).requires_grad):
            node.meta.update(like.meta, example_value=run(node, example))
        return node

    split = insert(view, "split", packed.whole, math.prod(packed.inner), -1)
    features = {i: insert(view, operator.getitem, split, i) for i in sorted(set(packed.pieces.values()))}
    for piece, i in packed.pieces.items():
        heads = insert(piece, "unflatten", features[i], -1, packed.inner)
        is_permuted = packed.order != tuple(sorted(packed.order))
        piece.replace_all_uses_with(insert(piece, "permute", heads, packed.order) if is_permuted else heads)
    for node in (*packed.pieces, *reversed(packed.between)):
        graph.erase_node(node)

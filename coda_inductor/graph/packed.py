"""Respells ``layer(x).view(*rows, 3, heads, size).unbind(-3)`` as a split of the features, and views of its pieces.

Likewise slices of the heads in ``layer(x).view(*rows, heads + 2, size)``. Both spellings give the same views of the
same memory, and the patterns know the second as several layers in one weight.
"""

import math
import operator
from itertools import pairwise
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor.graph.effects import modes
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import example, insert_like, storages
from coda_inductor.graph.spelling import indices
from coda_inductor.graph.values import is_tensor, same_shape, same_width, shape

_LAYERS = ("linear", "matmul", "addmm", "add", "cast")
"""What a linear layer ends with, its bias and adapters included."""


class _Packed(NamedTuple):
    whole: Node
    inner: tuple[int, ...]
    """The axes of the features, but for the first, which the pieces share out."""
    order: tuple[int, ...]
    """Of a piece's axes, as the graph has permuted them."""
    pieces: dict[Node, range]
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
    if axis < 1 or len(sizes) < axis + 2 or not same_shape(sizes[:axis], shape(whole)[:-1]):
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
    inner, ranks = sizes[axis + 1 :], {len(shape(piece)) for piece in between[-1].users if is_tensor(piece)}
    if len(ranks) != 1 or min(ranks) < axis + 2 or not all(isinstance(size, int) and size for size in sizes[axis:]):
        return None
    keeps_axis, pieces = ranks == {len(sizes)}, {}
    for piece in between[-1].users:
        if not (taken := _taken(piece, memory, order.index(axis), sizes[axis])):
            return None
        expected = [len(taken) if own == axis else sizes[own] for own in order if own != axis or keeps_axis]
        if not same_shape(shape(piece), expected):
            return None
        pieces[piece] = taken
    distinct = set(pieces.values())
    if len(pieces) < 2 or sum(map(len, distinct)) != len(set().union(*distinct)):
        return None
    order = order if keeps_axis else tuple(own - (own > axis) for own in order if own != axis)
    return _Packed(whole, inner, order, pieces, between) if private.is_plain_example(example(whole)) else None


def _taken(piece: Node, memory: Memory, axis: int, size: int) -> range | None:
    """Which places along `axis` it takes, by a slice or by a list of one index."""
    call = memory.calls[piece]
    if call.name == "slice":
        taken = indices(call["cuts"][0], size) if [cut.axis for cut in call["cuts"]] == [axis] else None
        return taken if taken and taken.step == 1 else None
    index = piece.args[1] if piece.target is operator.getitem else None
    if not isinstance(index, tuple) or index[:1] != (...,) or len(index) != len(shape(piece)) - axis + 1:
        return None
    listed, *rest = index[1:]
    if not isinstance(listed, list) or list(map(type, listed)) != [int] or any(x != slice(None) for x in rest):
        return None
    return range(listed[0] % size, listed[0] % size + 1)


def _may_be_a_layer(node: Node, memory: Memory) -> bool:
    while (call := memory.calls[node]).name == "reshape" and same_width(node, call.input):
        node = call.input
    return call.name in _LAYERS


def _respell(packed: _Packed) -> None:
    graph, view = packed.whole.graph, packed.between[0]
    step, count = math.prod(packed.inner), shape(view)[len(shape(packed.whole)) - 1]
    edges = sorted({0, count, *(edge for taken in packed.pieces.values() for edge in (taken.start, taken.stop))})
    split = insert_like(view, "split", packed.whole, [(b - a) * step for a, b in pairwise(edges)], -1)
    starts = sorted({taken.start for taken in packed.pieces.values()})
    features = {start: insert_like(view, operator.getitem, split, edges.index(start)) for start in starts}
    for piece, taken in packed.pieces.items():
        kept = (len(taken),) * (len(shape(piece)) == len(shape(view)))
        heads = insert_like(piece, "unflatten", features[taken.start], -1, (*kept, *packed.inner))
        if packed.order != tuple(sorted(packed.order)):
            heads = insert_like(piece, "permute", heads, packed.order)
        is_view = storages([piece]) == storages([view])
        piece.replace_all_uses_with(heads if is_view else insert_like(piece, "clone", heads))
    for node in (*packed.pieces, *reversed(packed.between)):
        graph.erase_node(node)

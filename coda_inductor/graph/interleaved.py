"""Respells ``out = empty_like(x); out[..., 0::2] = a; out[..., 1::2] = b`` as a stack, which the patterns can read."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor.graph import indexing
from coda_inductor.graph.effects import modes
from coda_inductor.graph.nodes import example, insert_like
from coda_inductor.graph.values import dtype, is_tensor, same_shape, shape

_HALVES = ([(..., slice(0, None, 2)), (..., slice(None, None, 2))], [(..., slice(1, None, 2))])


def stack_halves(graph: Graph) -> None:
    for second in graph.find_nodes(op="call_function", target=operator.setitem):
        out: Any = second.args[0]
        writes = sorted(out.users)[:2]
        if len(writes) < 2 or writes[1] is not second or not _fill(out, writes):
            continue
        if (mode := modes(graph))[writes[0]] != mode[second]:
            continue
        halves = [write.args[2] for write in writes]
        flat = insert_like(second, "flatten", insert_like(second, torch.stack, halves, -1), -2)
        result = insert_like(second, "to", flat, dtype(out))
        for write in writes:
            graph.erase_node(write)
        result.meta.update(example_value=example(out))  # Its later views share that memory.
        out.replace_all_uses_with(result)
        graph.erase_node(out)


def _fill(out: Node, writes: list[Node]) -> bool:
    """Whether they fill a new, contiguous `out`, and the first one's source is still the same at the second."""
    if indexing.read(out).name != "blank" or not private.is_plain_example(example(out)):
        return False
    if not example(out).is_contiguous() or not dtype(out).is_floating_point:
        return False
    first: Any = writes[0].args[-1]
    for write, indexes in zip(writes, _HALVES, strict=True):
        if write.target is not operator.setitem or write.args[0] is not out or write.args[1] not in indexes:
            return False
        source: Any = write.args[2]
        if not is_tensor(source) or len(source.users) > 1 or example(source).device != example(out).device:
            return False
        is_own = source.target in (operator.add, operator.sub) and dtype(source) == dtype(first)
        if not (is_own and shape(source) and same_shape((*shape(source)[:-1], 2 * shape(source)[-1]), shape(out))):
            return False
    return True

"""Finishes together the sums of partial results that a graph only returns: the gradients of vectors and small weights.

Inductor would launch one or two kernels for each, which in an encoder is a third of all launches.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor.epilogue.language import dtype_name
from coda_inductor.lowering.peepholes.launches import LAUNCH, insert, pin_strides
from coda_inductor.lowering.plan import MOST_SUMS
from coda_inductor.torch_private import value

_aten = torch.ops.aten
_MOVES = (_aten.view.default, _aten.reshape.default, _aten.permute.default, _aten.alias.default, _aten.cat.default)
_MOST_BYTES = 2**26
"""Of partial results that wait for their launch."""
_WIDTH_MULTIPLE = 16


class _Sum(NamedTuple):
    partials: Node
    steps: list[Node]
    """The sum, and any cast of it."""

    @property
    def bytes(self) -> int:
        return 4 * math.prod(map(private.typical, value(self.partials).shape))


def gather_all(graph: Graph) -> int:
    batches: dict[tuple[Any, ...], list[list[_Sum]]] = {}
    for found in filter(None, map(_returned, graph.find_nodes(op="call_function", target=_aten.sum.dim_IntList))):
        result = value(found.steps[-1])
        own = batches.setdefault((result.device, result.dtype), [[]])
        if len(own[-1]) == MOST_SUMS or sum(each.bytes for each in (*own[-1], found)) > _MOST_BYTES:
            own.append([])
        own[-1].append(found)
    return sum(_gather(batch) for own in batches.values() for batch in own if len(batch) > 1)


def _returned(node: Any) -> _Sum | None:
    item = node.args[0]
    if node.args[1:] != ([0],) or node.kwargs or item.target is not operator.getitem:
        return None
    width = math.prod(value(item).shape[1:])
    if item.args[0].target is not LAUNCH or value(item).dtype != torch.float32 or not isinstance(width, int):
        return None
    casts = [user for user in node.users if user.target is torch.ops.prims.convert_element_type.default]
    steps = [node, *casts] if len(node.users) == 1 else [node]
    fits = width and width % _WIDTH_MULTIPLE == 0 and value(steps[-1]).dtype.itemsize in (2, 4)
    readers = (reader for reader in _readers(steps[-1]) if reader.target not in _MOVES)
    return _Sum(item, steps) if fits and all(reader.op == "output" for reader in readers) else None


def _readers(node: Node) -> list[Node]:
    """Through those that only move elements."""
    return [each for user in node.users for each in (user, *(_readers(user) if user.target in _MOVES else ()))]


def _gather(batch: list[_Sum]) -> int:
    last = max(each.steps[0] for each in batch)
    graph, results = last.graph, [value(each.steps[-1]) for each in batch]
    with graph.inserting_before(last):
        arguments = [each.partials for each in batch], dtype_name(results[0].dtype)
        call = insert(graph, torch.ops.coda.sums.default, *arguments, example=results)
        items = [insert(graph, operator.getitem, call, i, example=result) for i, result in enumerate(results)]
    pin_strides(call)
    for early in sorted({reader for each in batch for reader in _readers(each.steps[-1]) if reader < last}):
        last.prepend(early)
    for each, item in zip(batch, items, strict=True):
        each.steps[-1].replace_all_uses_with(item)
        for step in reversed(each.steps):
            graph.erase_node(step)
    return len(batch)

"""Spares a search for live blocks the matrices that a launch has filled with zeros outside its own list."""

from typing import Any

import torch
from torch.fx import Graph, Node

from coda_inductor.lowering.peepholes.launches import pin_strides, producer

_SEARCH = torch.ops.coda.nonzero_blocks.default


def reuse_all(graph: Graph) -> int:
    return sum(map(_reuse, graph.find_nodes(op="call_function", target=_SEARCH)))


def _reuse(search: Any) -> bool:
    tensors, by_kernel = search.args[:2]
    lists = {x: _list_of(x) for x in tensors}
    if (known := next(filter(None, lists.values()), None)) is None:
        return False
    if rest := [x for x, own in lists.items() if own is not known]:
        search.args = (rest, by_kernel, known)
        pin_strides(search)
    else:
        search.replace_all_uses_with(known)
        search.graph.erase_node(search)
    return True


def _list_of(matrix: Node) -> Node | None:
    if (found := producer(matrix)) is None:
        return None
    call, _, output = found
    return call.blocks if output.sink == "store" and not (output.scratch or output.transposed) else None

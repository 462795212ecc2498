"""Keeps what a compiled forward saves as its backward expects it, and apart from what the caller holds."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from coda_inductor import torch_private as private
from coda_inductor.graph.nodes import run
from coda_inductor.torch_private import value


def separate(forward: Graph, results: int, parameters: Collection[int], *, copies: bool) -> None:
    """`forward` returns the caller's `results` and then what it saves. `parameters` are positions among its arguments.

    With `copies`, no later write of the caller's can reach the backward unnoticed.
    """
    _refresh_views(forward)
    output = forward.output_node()
    outputs: Any = output.args[0]
    for node in dict.fromkeys(outputs[results:]):
        _pin_layout(node)
    if not copies:
        return
    outputs = output.args[0]
    arguments = [node for i, node in enumerate(forward.find_nodes(op="placeholder")) if i not in parameters]
    held = set(private.memories([value(node) for node in (*outputs[:results], *arguments)]))

    def own(node: Any) -> Any:
        if node in arguments or held.isdisjoint(private.memories(value(node))):  # Autograd watches an argument.
            return node
        with forward.inserting_before(output), private.faking(value(node)):
            copy = forward.call_function(torch.ops.coda.copy.default, (node,))
            copy.meta.update(node.meta, val=run(copy, value), eager_input_vals=((value(node),), {}))
        return copy

    output.args = ((*outputs[:results], *map(own, outputs[results:])),)


def _pin_layout(node: Any) -> None:
    """Inductor lays a saved tensor out as it likes, and cannot tell the backward if a size depends on data."""
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    tensor = value(node)
    computed = getattr(node.target, "namespace", None) == "aten" and isinstance(tensor, torch.Tensor)
    if computed and tensor.dim() > 1 and has_free_unbacked_symbols(tensor):
        with node.graph.inserting_after(node):
            pinned = node.graph.call_function(private.stride_order(), (node, [*map(private.typical, tensor.stride())]))
        pinned.meta.update(node.meta)
        pinned.meta.pop("unbacked_bindings", None)
        node.replace_all_uses_with(pinned, lambda user: user is not pinned)


def _refresh_views(graph: Graph) -> None:
    """Inductor removes a needless clone, and leaves the examples of its views on the clone's memory.

    By those, a returned view would share nothing with a saved tensor, and the backward would take that for scratch.
    """
    for node in graph.nodes:
        if node.target is operator.getitem or getattr(node.target, "is_view", False):
            source = private.memories(value(node.args[0]))
            if source and not set(source).issuperset(private.memories(value(node))):
                with private.faking(value(node)[0] if isinstance(value(node), list | tuple) else value(node)):
                    node.meta["val"] = run(node, value)

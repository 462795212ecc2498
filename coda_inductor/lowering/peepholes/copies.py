"""Lets the kernel that computes a value store it, where ``coda::after`` would copy it and wait for nothing."""

import torch
from torch.fx import Graph

from coda_inductor import torch_private as private
from coda_inductor.lowering.peepholes.launches import insert
from coda_inductor.torch_private import value


def absorb_all(graph: Graph) -> int:
    """The clone keeps the value apart from its source, and the order of strides makes Inductor store it once."""
    calls = graph.find_nodes(op="call_function", target=torch.ops.coda.after.default)
    copies = [node for node in calls if not node.args[1]]
    for node in copies:
        example = value(node)
        with graph.inserting_before(node):
            clone = insert(graph, torch.ops.aten.clone.default, node.args[0], example=example)
            strides = [*map(private.typical, example.stride())]
            node.replace_all_uses_with(insert(graph, private.stride_order(), clone, strides, example=example))
        graph.erase_node(node)
    return len(copies)

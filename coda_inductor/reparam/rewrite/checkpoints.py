"""Keeps gradient checkpointing effective where a checkpointed block ends in a region."""

import operator

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from coda_inductor import torch_private as private

_RECOMPUTED = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def save_block_outputs(joint: Graph) -> None:
    """Marks the operation behind each block's result as saved.

    The partitioner marks the result itself, and then ignores the mark on a view or a ``getitem``. The backward would
    recompute every block before it started.
    """
    for node in list(joint.nodes):
        if not _is_alias(node) or node.meta.get("recompute") not in _RECOMPUTED:
            continue
        block = node.meta.get("ac_graph_id")
        if any(_is_forward(user) and user.meta.get("ac_graph_id") != block for user in node.users):
            while node.meta.get("ac_graph_id") == block and node.meta.get("recompute") in _RECOMPUTED:
                node = _copy(node) if _has_siblings(node) else node
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                if not _is_alias(node):
                    break
                node = node.all_input_nodes[0]


def _has_siblings(node: Node) -> bool:
    """Whether it is one of several results. Once their operation counted as saved, none could be computed again."""
    if node.target is not operator.getitem or _is_alias(whole := node.all_input_nodes[0]):
        return False
    return isinstance(node.meta.get("val"), torch.Tensor) and any(x is not node and x.users for x in whole.users)


def _copy(node: Node) -> Node:
    """A clone that its readers read instead. Inductor removes it once the graph is partitioned."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    copy.meta.update(node.meta)
    with private.faking(value := node.meta["val"]):
        copy.meta["val"] = value.clone()
    node.replace_all_uses_with(copy, lambda user: user is not copy)
    return copy


def _is_alias(node: Node) -> bool:
    target = node.target
    return target is operator.getitem or target is torch.ops.aten.reshape.default or getattr(target, "is_view", False)


def _is_forward(node: Node) -> bool:
    return node.op != "output" and "backward" not in node.meta.get("partitioner_tag", "")

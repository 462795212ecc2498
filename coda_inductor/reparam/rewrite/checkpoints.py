"""Keeps gradient checkpointing effective where a checkpointed block ends in a region."""

import operator

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

_RECOMPUTED = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def save_block_outputs(joint: Graph) -> None:
    """Marks the operation behind each block's result as saved.

    The partitioner marks the result itself, and then ignores the mark on a view or a ``getitem``. The backward would
    recompute every block before it started.
    """
    for node in joint.nodes:
        if not _is_alias(node) or node.meta.get("recompute") not in _RECOMPUTED:
            continue
        block = node.meta.get("ac_graph_id")
        if any(_is_forward(user) and user.meta.get("ac_graph_id") != block for user in node.users):
            while node.meta.get("ac_graph_id") == block and node.meta.get("recompute") in _RECOMPUTED:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                if not _is_alias(node):
                    break
                node = node.all_input_nodes[0]


def _is_alias(node: Node) -> bool:
    target = node.target
    return target is operator.getitem or target is torch.ops.aten.reshape.default or getattr(target, "is_view", False)


def _is_forward(node: Node) -> bool:
    return node.op != "output" and "backward" not in node.meta.get("partitioner_tag", "")

"""Where a mask comes from: whether its values follow from shapes alone."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from coda_inductor import torch_private as private
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import example, is_pure, torch_name


class Recipe(NamedTuple):
    """How a mask is made from nothing but sizes, and perhaps some of the graph's inputs."""

    steps: list[Node]
    sizes: list[Node]
    inputs: list[Node]

    def fingerprint(self, use: Any) -> str:
        """The same for two recipes only if they give the same mask for the same sizes and `use` of their nodes."""
        number = {node: f"%{index}" for index, node in enumerate((*self.sizes, *self.inputs, *self.steps))}
        lines = [
            (node.op, torch_name(node), map_arg((node.args, node.kwargs), number.__getitem__), _dtype(node))
            for node in self.steps
        ]
        return hashlib.sha256(repr((lines, map_arg(use, number.__getitem__))).encode()).hexdigest()[:20]


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(example(node), "dtype", None)


def recipe(terms: Iterable[Node], memory: Memory, *, inputs: bool = False) -> Recipe | None:
    """The recipe of a mask's `terms`, or None if it may depend on the values of a tensor, other than `inputs`."""
    read: set[Node] = set()
    steps: set[Node] = set()
    sizes: set[Node] = set()
    pending = list(terms)
    while pending:
        node = pending.pop()
        if node in steps or node in sizes:
            continue
        if isinstance(example(node), torch.SymInt) and private.number_hint(example(node)) is not None:
            sizes.add(node)
        elif inputs and node.op == "placeholder" and _dtype(node) and not memory.writers(node):
            read.add(node)
        elif is_pure(node) and not memory.writers(node):
            steps.add(node)
            pending += node.all_input_nodes
        else:
            return None
    return Recipe(sorted(steps), sorted(sizes), sorted(read))

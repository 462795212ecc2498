"""Where a mask comes from: whether its values follow from shapes alone, and if they are static, what they are."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from coda_inductor import torch_private as private
from coda_inductor.graphs import example, share_memory

_LIBRARIES = frozenset(("torch", "_operator", "builtins"))
_PURE = frozenset(
    """
    arange ones zeros full eye ones_like zeros_like full_like new_ones new_zeros new_full tril triu
    add sub rsub mul neg abs floordiv floor_divide mod remainder minimum maximum clamp cumsum diff any all
    eq ne lt le gt ge and and_ or or_ xor invert logical_and logical_or logical_not where masked_fill
    getitem size view reshape expand repeat repeat_interleave unsqueeze squeeze transpose permute flatten cat stack
    to bool int long float contiguous clone item
    """.split()  # noqa: SIM905
)


def name_of(node: Node) -> str:
    """The name of the tensor method, operator or PyTorch function that `node` calls, or "" for any other node."""
    if node.op == "call_method":
        name = str(node.target)
    elif node.op == "call_function" and (getattr(node.target, "__module__", None) or "").split(".")[0] in _LIBRARIES:
        name = getattr(node.target, "__name__", "") if not private.is_operator(node.target) else ""
    else:
        return ""
    return name[2:-2] if name.startswith("__") else name


def is_pure(node: Node) -> bool:
    """Whether `node` is known to write nothing and to draw no random numbers."""
    return name_of(node) in _PURE and "out" not in node.kwargs


def is_written(node: Node) -> bool:
    """Whether the graph may write in place to the tensor `node`, or to a view of it, at any point."""
    value = example(node)
    if not isinstance(value, Tensor):
        return False
    escapes = (x for f in private.DATA_ACCESSES for x in node.graph.find_nodes(op="call_function", target=f))
    uncounted = any(share_memory(value, example(x.all_input_nodes[0])) for x in escapes)
    return uncounted or value.is_inference() or private.write_count(value) > 0


class Recipe(NamedTuple):
    """How a mask is made from nothing but sizes."""

    steps: list[Node]
    sizes: list[Node]

    def fingerprint(self) -> str:
        """The same for two recipes only if they give the same mask for the same sizes."""
        number = {node: f"%{index}" for index, node in enumerate((*self.sizes, *self.steps))}
        lines = [
            (node.op, name_of(node), map_arg((node.args, node.kwargs), number.__getitem__), _dtype(node))
            for node in self.steps
        ]
        return hashlib.sha256(repr(lines).encode()).hexdigest()[:20]

    def evaluate(self) -> Tensor:
        """The mask itself, for a recipe without `sizes`."""
        values: dict[Node, Any] = {}
        with private.real_tensors():
            for node in self.steps:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                if isinstance(node.target, str):
                    values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
                else:
                    values[node] = node.target(*args, **kwargs)
        return values[self.steps[-1]]


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(example(node), "dtype", None)


def recipe(mask: Node) -> Recipe | None:
    """The recipe of `mask`, or None if it may depend on the values of a tensor."""
    steps: set[Node] = set()
    sizes: set[Node] = set()
    pending = [mask]
    while pending:
        node = pending.pop()
        if node in steps or node in sizes:
            continue
        if isinstance(example(node), torch.SymInt) and private.number_hint(example(node)) is not None:
            sizes.add(node)
        elif is_pure(node) and not is_written(node):
            steps.add(node)
            pending += node.all_input_nodes
        else:
            return None
    return Recipe(sorted(steps), sorted(sizes))

"""Keys and values as they were before their heads were repeated for grouped queries."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_inductor import torch_private as private
from coda_inductor.attention.axes import USUAL, Axes, in_heads
from coda_inductor.graph.memory import Memory, is_hook
from coda_inductor.graph.nodes import example, torch_name, traced
from coda_inductor.graph.values import equal, same_shape


class Heads(NamedTuple):
    """Queries, keys or values."""

    node: Node
    axes: Axes = USUAL
    copied: bool = False
    """Whether the backward needs a copy, as the repeat was one, because `node` may be overwritten before it."""

    @property
    def value(self) -> torch.Tensor:
        """Its example, as [batch, heads, length, head size]."""
        with private.faking(example(self.node)):
            return in_heads(example(self.node), *self.axes)


_BY_AXIS = {1: USUAL, 2: Axes((0, 2, 1, 3))}
"""By where the heads are."""


def unrepeated(key: Heads, value: Heads, reader: Node, memory: Memory) -> tuple[Heads, Heads]:
    """Both as they were before their repeat, or else as they are."""
    keys, values = (_before_repeat(heads, reader, memory) for heads in (key, value))
    return (keys, values) if keys and values and equal(keys.value.shape[1], values.value.shape[1]) else (key, value)


def _before_repeat(heads: Heads, reader: Node, memory: Memory) -> Heads | None:
    """What `heads` were before each was repeated in place, if that still holds when `reader` runs."""
    node = repeated = heads.node
    if example(repeated).dim() != 4 or heads.axes not in _BY_AXIS.values():
        return None
    axis = heads.axes.order[1]
    while True:
        if torch_name(node) == "transpose" and node.args[1:] in ((1, 2), (2, 1), (-3, -2), (-2, -3)):
            axis = 3 - axis
        elif torch_name(node) != "contiguous":
            break
        node = _first(node)
    before = _interleaved(node, axis) or _expanded(node, axis)
    if before is None or _gradient_is_touched(before, repeated):
        return None
    first = min(user for user in before.users if user <= node and _feeds(user, node))
    writers = (*memory.writers(before), *memory.writers(node), *memory.writers(repeated))
    if any(first < writer < reader for writer in writers):
        return None
    unsafe = memory.is_shared_with_caller(before) or any(writer > reader for writer in memory.writers(before))
    return Heads(before, _BY_AXIS[axis], copied=unsafe and example(reader).requires_grad)


def _gradient_is_touched(before: Node, repeated: Node) -> bool:
    """Whether the gradient is cut or hooked on its way from `repeated` back to `before`."""
    node = repeated
    while node is not before:
        if any(map(is_hook, node.users)):
            return True
        if example(node).requires_grad != example(before).requires_grad:
            return True
        node = _first(node)
    return False


def _first(node: Node) -> Node:
    return node.all_input_nodes[0]


def _feeds(early: Node, late: Node) -> bool:
    while late > early:
        late = _first(late)
    return late is early


def _interleaved(node: Node, axis: int) -> Node | None:
    if torch_name(node) != "repeat_interleave":
        return None
    arguments: dict[str, Any] = dict(zip(("input", "repeats", "dim"), node.args, strict=False)) | node.kwargs
    uniform = isinstance(traced(arguments.get("repeats")), int | torch.SymInt)
    return arguments["input"] if uniform and arguments.get("dim") in (axis, axis - 4) else None


def _expanded(node: Node, axis: int) -> Node | None:
    """A new dimension after the heads, expanded, and merged with them."""
    if torch_name(node) not in ("reshape", "view", "flatten"):
        return None
    wide = _first(node)
    while torch_name(wide) == "contiguous":
        wide = _first(wide)
    if torch_name(wide) != "expand" or not adds_axes(thin := _first(wide)):
        return None
    before = _first(thin)
    shape, groups = tuple(example(before).shape), example(wide).shape[axis + 1 : axis + 2]
    if len(shape) != 4 or not groups:
        return None
    head, tail = shape[: axis + 1], shape[axis + 1 :]
    expected = (
        (thin, (*head, 1, *tail)),
        (wide, (*head, groups[0], *tail)),
        (node, (*head[:-1], head[-1] * groups[0], *tail)),
    )
    kept = all(
        same_shape(example(step).shape, shape) and example(step).dtype == example(before).dtype
        for step, shape in expected
    )
    return before if kept else None


def adds_axes(node: Node) -> bool:
    """Whether `node` keeps all elements in their order."""
    if torch_name(node) == "getitem":
        index = node.args[1]
        return isinstance(index, tuple) and all(each in (None, ..., slice(None)) for each in index)
    return torch_name(node) in ("unsqueeze", "view", "reshape")

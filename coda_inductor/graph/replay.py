"""What a node really does, whatever its spelling: the operators that reach the dispatcher when it runs on stand-ins."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from coda_inductor import torch_private as private
from coda_inductor.graph.nodes import example, run
from coda_inductor.graph.values import is_tensor

_SEES_LAYOUT = ("as_strided", "_reshape_alias", "set", "resize")
"""Prefixes of the operators that reach memory by strides and offsets of their own."""


class Operation(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Replay(NamedTuple):
    operations: list[Operation]
    written: list[int]
    exposed: list[int]
    """Positions among the node's `tensors`: those that it writes, and those whose layout in memory it can tell."""


def tensors(node: Node) -> list[Node]:
    return [argument for argument in node.all_input_nodes if is_tensor(argument)]


class Replays:
    """Nodes that differ only in which tensors they read share one replay, so a model costs as many as one layer."""

    def __init__(self) -> None:
        self._known: dict[Any, Replay | None] = {}

    def of(self, node: Node) -> Replay | None:
        """None if `node`, which reads a tensor, cannot be run alone."""
        places = {argument: i for i, argument in enumerate(tensors(node))}
        arguments = map_arg((node.args, node.kwargs), lambda x: (places.get(x), map_aggregate(example(x), _kind)))
        key = node.target, repr(arguments)
        if key not in self._known:
            self._known[key] = _replay(node)
        return self._known[key]


def _kind(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    plain = private.is_plain_example(value)
    return (value.shape, value.stride(), value.dtype, value.device) if plain else id(value)


def _replay(node: Node) -> Replay | None:
    """The graph may have turned autocast on, without which the operands' dtypes need not fit."""
    device = example(tensors(node)[0]).device.type
    contexts: list[Callable[[], AbstractContextManager[Any]]] = [nullcontext]
    contexts += [lambda dtype=dtype: torch.autocast(device, dtype) for dtype in (torch.bfloat16, torch.float16)]  # type: ignore[misc]
    for context in contexts if node.op in ("call_function", "call_method") else ():
        # Whatever goes wrong, nothing is known of the node, and the caller assumes the worst.
        with suppress(Exception), private.faking(example(tensors(node)[0])), torch.no_grad(), context():
            return _observe(node)
    return None


def _observe(node: Node) -> Replay:
    stand_ins = {argument: _stand_in(example(argument)) for argument in tensors(node)}
    memories = [private.memories(value) for value in stand_ins.values()]
    operations: list[Operation] = []
    with private.observing(lambda *call: operations.append(Operation(*call))):
        run(node, lambda argument: stand_ins.get(argument, example(argument)))

    def positions(touched: list[Any]) -> list[int]:
        found: set[Any] = set()
        map_aggregate(touched, lambda value: found.update(private.memories(value)))
        return [i for i, own in enumerate(memories) if not found.isdisjoint(own)]

    written = [private.written_arguments(*call[:3]) for call in operations]
    exposed = [(call.args, call.kwargs) for call in operations if _sees_layout(call.operator)]
    # An operator that gives a tensor other memory has left no trace of the memory that it had.
    moved = [i for i, value in enumerate(stand_ins.values()) if private.memories(value) != memories[i]]
    return Replay(operations, positions(written) + moved, positions(exposed) + moved)


def _sees_layout(operator: Any) -> bool:
    """An extension's kernel may be handed strides as numbers, which the graph holds as constants."""
    return operator.namespace not in ("aten", "prim", "prims") or operator.__name__.startswith(_SEES_LAYOUT)


def _stand_in(value: Tensor) -> Tensor:
    if not private.is_plain_example(value):
        return value.detach().clone()
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)

"""What a graph does beside passing values: it changes modes, overwrites memory and registers hooks."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from coda_inductor.graphs import describe, example
from coda_inductor.patterns.spelling import OPAQUE, Call
from coda_inductor.patterns.values import is_tensor
from coda_inductor.torch_private import write_count


class Mode(NamedTuple):
    """Two nodes with equal modes run under the same thread state."""

    grad: bool | None = None
    """None if the graph never sets it."""
    contexts: tuple[Any, ...] = ()
    transforms: int = 0
    epoch: int = 0
    """How many changes of state that we cannot follow came before."""
    stream: Any = None


_ENTER = ("_enter_autocast", "_enter_inference_mode")
_EXIT = ("_exit_autocast", "_exit_inference_mode")
_STATELESS = ("_log_api_usage_once",)
_IN_PLACE_OPERATORS = (
    *(operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv),
    *(operator.imod, operator.ipow, operator.imatmul, operator.iand, operator.ior, operator.ixor),
    *(operator.ilshift, operator.irshift, setattr),
)


def modes(graph: Graph) -> dict[Node, Mode]:
    # Dynamo records only real changes, so the first one tells the state that the graph starts in.
    switches = (node for node in graph.nodes if describe(node) == "_set_grad_enabled")
    mode = Mode(grad=next((not node.args[0] for node in switches), None))
    found = {}
    for node in graph.nodes:
        if node.op == "call_function":
            mode = _after(node, mode)
        found[node] = mode._replace(stream=node.meta.get("custom", {}).get("stream"))
    return found


def _after(node: Node, mode: Mode) -> Mode:
    name = describe(node)
    if name == "_set_grad_enabled":
        return mode._replace(grad=bool(node.args[0]))
    if name in _ENTER:
        return mode._replace(contexts=(*mode.contexts, (name, node.args)))
    if name in _EXIT and mode.contexts:
        return mode._replace(contexts=mode.contexts[:-1])
    if "autocast" not in name and name.endswith(("_increment_nesting", "_enter_dual_level")):
        return mode._replace(transforms=mode.transforms + 1)
    if "autocast" not in name and name.endswith(("_decrement_nesting", "_exit_dual_level")):
        return mode._replace(transforms=mode.transforms - 1)
    only_for_effect = example(node) is None and not node.all_input_nodes and name not in _STATELESS
    if only_for_effect or name in _EXIT or name == "set_stream":
        return mode._replace(epoch=mode.epoch + 1)
    return mode


def is_hook(node: Node) -> bool:
    name = describe(node)
    return "register_hook" in name or name == "retain_grad"


class Memory:
    """Which nodes share storage, and which nodes overwrite or hook it."""

    def __init__(self, calls: Mapping[Node, Call]) -> None:
        self._storage = {node: _storage(node) for node in calls if is_tensor(node)}
        self._aliases: dict[Any, list[Node]] = defaultdict(list)
        self._writers: dict[Any, list[Node]] = defaultdict(list)
        for node, storage in self._storage.items():
            self._aliases[storage].append(node)
        for node, call in calls.items():
            for storage in {self._storage[target] for target in _written(node, call)}:
                self._writers[storage].append(node)
        # A body shares its values with the graph that calls it, which may overwrite them once it has returned.
        end = next(reversed(list(calls)))
        for storage, (owner, *_) in self._aliases.items():
            if owner.op != "placeholder" and storage not in self._writers and _was_written(owner):
                self._writers[storage].append(end)

    def aliases(self, node: Node) -> list[Node]:
        """Every node that shares memory with `node`, itself included, in graph order."""
        return self._aliases[self._storage[node]]

    def writers(self, node: Node) -> list[Node]:
        """Every node that may overwrite or hook the memory of `node`, in graph order."""
        return self._writers.get(self._storage.get(node), [])


def _storage(node: Node) -> Any:
    try:
        return example(node).untyped_storage()
    except (NotImplementedError, RuntimeError):  # Sparse tensors and those of `torch.func` have none.
        return node


def _was_written(node: Node) -> bool:
    value = example(node)
    return not value.is_inference() and write_count(value) > 0


def _written(node: Node, call: Call) -> Iterable[Node]:
    if call is not OPAQUE:
        return _tensors(call.input) if call.in_place else []
    if node.op in ("placeholder", "get_attr", "output"):
        return []
    name = describe(node)
    tensors = _tensors((node.args, node.kwargs))
    if "triton_kernel_wrapper" in name or _has_mutable_schema(node.target):
        return tensors
    by_name = name.endswith("_") and not name.endswith("__") and node.target not in (operator.and_, operator.or_)
    by_operator = node.target in _IN_PLACE_OPERATORS or name == "__setitem__"
    declared = tensors[:1] if by_name or by_operator or is_hook(node) or node.kwargs.get("inplace") else []
    # Any other unknown operation is a suspect if it is handed a tensor that something has written to.
    return [*declared, *_tensors(node.kwargs.get("out")), *filter(_was_written, tensors)]


def _has_mutable_schema(target: Any) -> bool:
    return bool(getattr(getattr(target, "_schema", None), "is_mutable", False))


def _tensors(arguments: Any) -> list[Node]:
    nodes: list[Node] = []
    map_arg(arguments, nodes.append)
    return [node for node in nodes if is_tensor(node)]

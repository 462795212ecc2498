"""The thread state under which each node of a graph runs."""

from typing import Any, NamedTuple

from torch.fx import Graph, Node

from coda_inductor.graph.nodes import describe, example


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

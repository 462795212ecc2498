"""Small questions about the nodes of a Dynamo graph."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from coda_inductor.findings import Source
from coda_inductor.torch_private import faking, is_operator, is_plain_example

_FRAME = re.compile(r'^\s*File "(?P<path>.*)", line (?P<line>\d+).*\n?(?!\s*File ")(?P<text>.*)', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
_LIBRARIES = frozenset(("torch", "_operator", "builtins"))
_PURE = frozenset(
    """
    arange ones zeros full eye ones_like zeros_like full_like new_ones new_zeros new_full tril triu
    add sub rsub mul neg abs floordiv floor_divide mod remainder minimum maximum clamp cumsum diff any all
    eq ne lt le gt ge and and_ or or_ xor invert logical_and logical_or logical_not where masked_fill
    getitem size view reshape expand repeat repeat_interleave unsqueeze squeeze transpose permute flatten cat stack
    tensor scalar_tensor pad roll to bool int long float contiguous clone item
    """.split()  # noqa: SIM905
)

CHECKPOINT = "tag_activation_checkpoint"
TRANSPARENT = (CHECKPOINT, "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled", "invoke_subgraph")
"""Higher-order ops that run their body once on their last arguments, and whose bodies autograd sees as they are."""


def example(node: Node) -> Any:
    """What Dynamo saw `node` compute: a fake tensor, a symbolic number or a tuple of them. None if it kept nothing."""
    return node.meta.get("example_value")


def traced(argument: Any) -> Any:
    """A node's example, or a constant argument itself."""
    return example(argument) if isinstance(argument, Node) else argument


def describe(node: Node) -> str:
    """The operation's name as the user wrote it."""
    return getattr(node.target, "__name__", str(node.target))


def torch_name(node: Node) -> str:
    """The name of the tensor method, operator or PyTorch function that `node` calls, or "" for any other node."""
    if node.op == "call_method":
        name = str(node.target)
    elif node.op == "call_function" and (getattr(node.target, "__module__", None) or "").split(".")[0] in _LIBRARIES:
        name = getattr(node.target, "__name__", "") if not is_operator(node.target) else ""
    else:
        return ""
    return name[2:-2] if name.startswith("__") else name


def is_pure(node: Node) -> bool:
    """Whether `node` is known to be a function of its arguments alone, and to write nothing."""
    return torch_name(node) in _PURE and "out" not in node.kwargs


def run(node: Node, value: Callable[[Node], Any]) -> Any:
    """What `node` gives, with this `value` for each of its inputs."""
    args, kwargs = map_arg((node.args, node.kwargs), value)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def nodes_in(arguments: Any) -> list[Node]:
    """Through any nesting that a node's arguments may have."""
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def inherited(node: Node) -> dict[str, Any]:
    """What of its `meta` goes to a node that stands for it: its source line, its module and its stream."""
    return {key: node.meta[key] for key in _INHERITED if key in node.meta}


def bodies_of(node: Node) -> list[GraphModule]:
    """The graphs that a higher-order op runs."""
    found = (getattr(node.graph.owning_module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr")
    return [body for body in found if isinstance(body, GraphModule)]


def source(node: Node) -> Source:
    """The innermost line outside PyTorch that led to `node`, or the innermost of all if every line is PyTorch's."""
    frames = [
        Source(found["path"], int(found["line"]), found["text"].strip())
        for found in _FRAME.finditer(node.meta.get("stack_trace") or "")
    ]
    users = [frame for frame in frames if not frame.path.startswith(_TORCH)]
    return (users or frames or [Source("<unknown>", 0, "")])[-1]


def storages(nodes: Iterable[Node]) -> set[Any]:
    """The memory behind the values of `nodes`, which views share."""
    values = (example(node) for node in nodes)
    return {value.untyped_storage() for value in values if isinstance(value, torch.Tensor) and is_plain_example(value)}


def insert_like(like: Node, target: Any, *args: Any) -> Node:
    """A call of a function or a method before `like`, with its source line. Its operands' examples give its own."""
    with like.graph.inserting_before(like):
        node = like.graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args)
    first = example(node.all_input_nodes[0])
    with faking(first[0] if isinstance(first, tuple | list) else first), torch.enable_grad():
        node.meta.update(like.meta, example_value=run(node, example))
    return node

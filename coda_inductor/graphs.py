"""Small questions about the nodes of a Dynamo graph."""

import os
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from coda_inductor.findings import Source
from coda_inductor.torch_private import is_plain_example

_FRAME = re.compile(r'^\s*File "(?P<path>.*)", line (?P<line>\d+).*\n?(?!\s*File ")(?P<text>.*)', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep


def example(node: Node) -> Any:
    """What Dynamo saw `node` compute: a fake tensor, a symbolic number or a tuple of them. None if it kept nothing."""
    return node.meta.get("example_value")


def traced(argument: Any) -> Any:
    """A node's example, or a constant argument itself."""
    return example(argument) if isinstance(argument, Node) else argument


def describe(node: Node) -> str:
    """The operation's name as the user wrote it."""
    return getattr(node.target, "__name__", str(node.target))


def source(node: Node) -> Source:
    """The innermost line outside PyTorch that led to `node`, or the innermost of all if every line is PyTorch's."""
    frames = [
        Source(found["path"], int(found["line"]), found["text"].strip())
        for found in _FRAME.finditer(node.meta.get("stack_trace") or "")
    ]
    users = [frame for frame in frames if not frame.path.startswith(_TORCH)]
    return (users or frames or [Source("<unknown>", 0, "")])[-1]


def share_memory(a: Any, b: Any) -> bool:
    """Whether two examples are plain tensors with one storage."""
    plain = all(isinstance(value, torch.Tensor) and is_plain_example(value) for value in (a, b))
    return plain and a.untyped_storage() is b.untyped_storage()


def storages(nodes: Iterable[Node]) -> set[Any]:
    """The memory behind the values of `nodes`, which views share."""
    values = (example(node) for node in nodes)
    return {value.untyped_storage() for value in values if isinstance(value, torch.Tensor) and is_plain_example(value)}

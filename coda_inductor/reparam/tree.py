"""Nested tuples, named or plain, which is how a region holds its operands."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def find(tree: Any, kind: Any) -> list[Any]:
    """The instances of `kind` in `tree`, in order."""
    if isinstance(tree, kind):
        return [tree]
    return [found for item in tree for found in find(item, kind)] if isinstance(tree, tuple) else []


def tensors(tree: Any) -> list[Tensor]:
    """The tensors in `tree`, each once."""
    return list({id(leaf): leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)}.values())


def replace(tree: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """`tree` with `function` applied to each instance of `kind`, which may itself be a named tuple."""
    if isinstance(tree, kind):
        return function(tree)
    if not isinstance(tree, tuple):
        return tree
    items = [replace(item, kind, function) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)

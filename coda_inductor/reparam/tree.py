"""Nested tuples, named or plain, which is how a region holds its operands.

Most leaves are the numbers of a formula or a table, so no walk spends a call on a leaf that it does not want.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, tuple):
        return [tree]
    return [leaf for item in tree for leaf in (leaves(item) if isinstance(item, tuple) else (item,))]


def find(tree: Any, kind: Any) -> list[Any]:
    """The instances of `kind` in `tree`, in order."""
    if isinstance(tree, kind):
        return [tree]
    if not isinstance(tree, tuple):
        return []
    wanted = (tuple, kind)
    return [found for item in tree if isinstance(item, wanted) for found in find(item, kind)]


def tensors(tree: Any) -> list[Tensor]:
    """The tensors in `tree`, each once."""
    return list({id(tensor): tensor for tensor in find(tree, Tensor)}.values())


def replace(tree: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """`tree` with `function` applied to each instance of `kind`, which may itself be a named tuple."""
    if isinstance(tree, kind):
        return function(tree)
    if not isinstance(tree, tuple):
        return tree
    wanted = (tuple, kind)
    items = [replace(item, kind, function) if isinstance(item, wanted) else item for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)

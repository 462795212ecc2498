"""Nested tuples, named or plain, which is how a region holds its operands.

Most leaves are the numbers of a formula or a table, so no walk spends a call on a leaf that it does not want.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

_Type = TypeVar("_Type", bound=type)
_RECORDS: dict[str, type] = {}


def record(kind: _Type) -> _Type:
    """Lets a named tuple be decoded."""
    assert _RECORDS.setdefault(kind.__name__, kind) is kind
    return kind


def encode(value: Any) -> Any:
    """A named tuple becomes its type's name and its fields, and a plain tuple a list: FX can print and hash those."""
    if not isinstance(value, tuple):
        return value
    items = [encode(item) for item in value]
    return (type(value).__name__, *items) if hasattr(value, "_fields") else items


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(decode, value))
    return _RECORDS[value[0]](*map(decode, value[1:])) if isinstance(value, tuple) else value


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

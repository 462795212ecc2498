"""Shapes, dtypes and numbers of a graph's values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from coda_inductor.graph.nodes import example, traced
from coda_inductor.torch_private import number_hint

Size = int | torch.SymInt


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(example(value), torch.Tensor)


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(example(node).shape)


def dtype(node: Node) -> torch.dtype:
    return example(node).dtype


def equal(a: Size, b: Size) -> bool:
    """Whether two sizes are equal at every call. Asking adds no guard."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def guard_same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Whether two shapes are equal in this call. If so, Dynamo compiles again for a call in which they are not."""
    if len(a) != len(b):
        return False
    pairs = [(x, y) for x, y in zip(a, b, strict=True) if not equal(x, y)]
    if not all(number_hint(x) is not None and number_hint(x) == number_hint(y) for x, y in pairs):
        return False
    return all(bool(x == y) for x, y in pairs)


def same_width(a: Node, b: Node) -> bool:
    """Whether the last axes agree. A reshape between such tensors keeps rows and features apart."""
    return bool(shape(a) and shape(b)) and equal(shape(a)[-1], shape(b)[-1])


def has_features(node: Node) -> bool:
    """Whether it has a last axis, whose size is known while compiling and not zero."""
    return bool(shape(node) and number_hint(shape(node)[-1]))


def is_per_sample(vector: Node, x: Node) -> bool:
    """Whether `vector` has the features of `x`, follows some of its first axes, and is broadcast along the others."""
    if not (0 < len(shape(vector)) <= len(shape(x)) and dtype(vector).is_floating_point and same_width(vector, x)):
        return False
    own, rows = (1,) * (len(shape(x)) - len(shape(vector))) + shape(vector)[:-1], shape(x)[:-1]
    followed = next((i for i, sizes in enumerate(zip(own, rows, strict=True)) if not equal(*sizes)), len(rows))
    broadcast = followed < len(rows) and all(equal(size, 1) for size in own[followed:])
    return broadcast and all(statically_known_true(size > 0) for size in rows)


def covers(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` holds every value of `narrow`. Neither of bf16 and fp16 covers the other."""
    wide = wide.to_real() if wide.is_complex else wide
    return wide == narrow or (wide.is_floating_point and wide.itemsize > narrow.itemsize)


def is_number(value: Any) -> bool:
    """Whether `value` is a real number that is known while compiling, if only symbolically."""
    value = traced(value)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return not has_free_unbacked_symbols(value)
    return isinstance(value, int | float)


def number(value: Any) -> float:
    """The value of something that `is_number`. If it is symbolic, Dynamo guards on it from here on."""
    return float(traced(value))


def hint(value: Any) -> float:
    """The value that something that `is_number` has in this call. Asking adds no guard."""
    return number_hint(traced(value))


def scalar(value: Any) -> float | Node:
    """Something that `is_number`, with a symbolic float left symbolic."""
    return value if isinstance(value, Node) and isinstance(example(value), torch.SymFloat) else number(value)

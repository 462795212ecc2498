"""What regions are made of. Each is first as the model stores it, and `Preparation` makes it what a kernel reads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, Result, Value, column, column_sum, row, row_sum, store, tile
from coda_inductor.epilogue.program import Role
from coda_inductor.reparam import tree

Number = Any
"""A float, or under ``dynamic=True`` a symbolic one."""


class Adapter(NamedTuple):
    """``scale * low @ weight.T``. Once prepared, `low` or `down` includes the scale."""

    low: Any
    """None at first if there is a `down`."""
    weight: Tensor
    scale: Number = 1.0
    down: Tensor | None = None
    """Given if the region computes ``low = norm(x) @ down.T`` itself."""


class Linear(NamedTuple):
    """Once prepared, `weight` is an ``[out, in]`` view of this layer's features, in `dtype`."""

    weight: Tensor
    bias: Tensor | None
    adapter: Adapter | None
    dtype: torch.dtype
    transposed: bool = False
    features: tuple[int, int] | None = None


class Norm(NamedTuple):
    """A layernorm if `centred`, else an rmsnorm. Once prepared, `gain` includes its offset."""

    centred: bool
    gain: Tensor | None
    shift: Tensor | None
    eps: Number
    gain_offset: float = 0.0


class Extra(NamedTuple):
    """What a branch reads beside its layers' results. Once prepared, it is what the load of its `role` takes."""

    role: Role
    tensor: Tensor

    def load(self) -> Expr:
        return {"column": column, "row": row, "tile": tile}[self.role](self.tensor)

    def gradient(self, share: Expr) -> Result:
        """`share` is the gradient of the load, element by element."""
        if self.role == "tile":
            return store(share, self.tensor.dtype)
        return column_sum(share) if self.role == "column" else row_sum(share)


class Hints(NamedTuple):
    """What a norm's forward needs of its input ``h``, which takes no gradient.

    ``a = (h - pivot) * gain`` is None where it equals ``h``. An rmsnorm's pivot is zero. A layernorm's is near the
    row's `mean`, and ``drift = mean - pivot``.
    """

    a: Tensor | None
    r: Tensor
    mean: Tensor | None = None
    drift: Tensor | None = None


class Input(NamedTuple):
    """The rows that linear layers read, through `norm` if there is one."""

    x: Tensor
    norm: Norm | None = None
    hints: Hints | None = None


class Layout(NamedTuple):
    """How the model holds a result: ``view(shape).permute(axes)``, its axes lying in memory in `order`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: tuple[int, ...] | None = None
    order: tuple[int, ...] | None = None

    def restore(self, value: Tensor) -> Tensor:
        value = value.reshape(self.shape).to(self.dtype)
        if self.axes is not None:
            value = value.permute(self.axes)
        if self.order is not None:
            value = value.permute(self.order).contiguous().permute(inverse(self.order))
        return value


class Returned(NamedTuple):
    """What a region gives the graph."""

    values: tuple[Tensor, ...]
    """They replace the match's outputs."""
    passed: Tensor | None = None
    """The region's input again. A gradient that arrives through it is added in the region's epilogue."""
    hints: Hints | None = None
    """For the next norm."""


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def precise(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype of an epilogue's values."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def is_constant(number: Number, value: float) -> bool:
    return isinstance(number, int | float) and number == value


def uniform(number: Number, weight: Tensor) -> Value | Expr:
    """`number` in the epilogue of a GEMM with `weight`. A symbolic one travels as a vector, so it stays symbolic."""
    if isinstance(number, int | float):
        return number
    return column(precise(weight.new_ones(weight.shape[0])) * number)


class Preparation:
    """Views and casts, which autograd differentiates. Equal operands stay one tensor, so their gradients meet."""

    def __init__(self, region: Any) -> None:
        self._done: dict[tuple[Any, ...], Any] = {}
        self._linears: list[Linear] = tree.find(region, Linear)

    def rows(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        key = ("rows", id(x), dtype or x.dtype)
        if key not in self._done:
            self._done[key] = x.to(dtype or x.dtype).reshape(-1, x.shape[-1]).contiguous()
        return self._done[key]

    def input(self, source: Input, dtype: torch.dtype) -> Input:
        if source.norm is None:
            return Input(self.rows(source.x, dtype))
        return Input(self.rows(source.x), self.norm(source.norm), source.hints)

    def norm(self, norm: Norm) -> Norm:
        if norm.gain is None or not norm.gain_offset:
            return norm
        return norm._replace(gain=precise(norm.gain) + norm.gain_offset, gain_offset=0.0)

    def extra(self, extra: Extra, width: int) -> Extra:
        """`width` is that of the layers' results."""
        role, tensor = extra
        if role == "tile":
            return Extra(role, tensor.reshape(-1, width))
        vector = precise(tensor).flatten()
        return Extra(role, vector.repeat(width // vector.numel()) if role == "column" else vector)

    def linear(self, linear: Linear) -> Linear:
        weight = self._features(linear, linear.weight, int(linear.transposed), linear.dtype)
        weight = weight.t() if linear.transposed else weight
        bias = None if linear.bias is None else self._features(linear, linear.bias, 0, linear.bias.dtype)
        if (adapter := linear.adapter) is not None:
            first = adapter.low if adapter.down is None else adapter.down
            first = (first if is_constant(adapter.scale, 1) else first * adapter.scale).to(linear.dtype)
            whole = adapter.weight.shape[0] == weight.shape[0]
            up = adapter.weight.to(linear.dtype) if whole else self._features(linear, adapter.weight, 0, linear.dtype)
            if adapter.down is None:
                adapter = Adapter(first.reshape(-1, first.shape[-1]), up)
            else:
                adapter = Adapter(None, up, down=first)
        return Linear(weight, bias, adapter, linear.dtype)

    def _features(self, linear: Linear, stored: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
        if linear.features is None:
            return stored.to(dtype)
        key = ("features", id(stored), axis, id(linear.weight), linear.transposed)
        if key not in self._done:
            # One split, whose gradient is a concatenation. Slices would each be padded with zeros, and added.
            alike = (o for o in self._linears if o.weight is linear.weight and o.transposed == linear.transposed)
            edges = sorted({edge for other in alike for edge in other.features or ()})
            self._done[key] = edges, stored.to(dtype).split([b - a for a, b in itertools.pairwise(edges)], axis)
        edges, pieces = self._done[key]
        own = pieces[slice(*map(edges.index, linear.features))]
        return own[0] if len(own) == 1 else torch.cat(own, axis)  # several, where a weight is shared out in two ways

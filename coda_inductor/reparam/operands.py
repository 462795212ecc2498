"""What regions are made of. Each is first as the model stores it, and `Preparation` makes it what a kernel reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, Result, Value, column, column_sum, row, row_sum, store, tile
from coda_inductor.epilogue.program import Role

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
    """Once prepared, `weight` is an ``[out, in]`` view of this layer's features in `dtype`. Adapters become one."""

    weight: Tensor
    bias: Tensor | None
    adapters: tuple[Adapter, ...]
    dtype: torch.dtype
    transposed: bool = False
    features: tuple[int, int] | None = None

    @property
    def adapter(self) -> Adapter | None:
        return self.adapters[0] if self.adapters else None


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

"""From the rows that a kernel stores to the tensor that the model expects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.tree import record


@record
class Layout(NamedTuple):
    """How the model holds a result: ``view(shape).permute(axes)``, its axes lying in memory in `order`."""

    shape: Any
    dtype: torch.dtype
    axes: tuple[int, ...] | None = None
    order: tuple[int, ...] | None = None

    def restore(self, value: Tensor) -> Tensor:
        """With no `shape`, it stays a matrix."""
        value = (value.reshape(self.shape) if self.shape is not None else value.flatten(1)).to(self.dtype)
        if self.axes is not None:
            value = value.permute(self.axes)
        if self.order is not None:
            value = value.permute(self.order).contiguous().permute(inverse(self.order))
        return value


def restored(layout: Layout | None, value: Any) -> tuple[Tensor, ...]:
    """For a result that only some regions have."""
    return () if layout is None else (layout.restore(value),)


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))

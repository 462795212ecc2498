"""From the rows that a kernel stores to the tensor that the model expects."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.tree import record


@record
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


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))

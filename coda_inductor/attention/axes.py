"""Between the axes that a model gives an attention's tensors, and [batch, heads, length, width]."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Axes(NamedTuple):
    order: tuple[int, ...] = (0, 1, 2, 3)
    """The leading axes, then the length's and the width's. A negative one is missing, and is broadcast."""
    heads: tuple[int, ...] = ()
    """The sizes of the leading axes after the first, if there are several. With one, how many heads it includes."""


USUAL = Axes()


def in_heads(x: Tensor, order: Sequence[int], heads: Sequence[int]) -> Tensor:
    x = x.permute([axis for axis in order if axis >= 0])[tuple(None if axis < 0 else slice(None) for axis in order)]
    if x.dim() == 3 and x.shape[0] != 1:
        return x.unflatten(0, (-1, *heads))
    if x.dim() <= 4:
        return x[(None,) * (4 - x.dim())]
    return (x if math.prod(x.shape[1:-2]) == 1 else x.expand(-1, *heads, -1, -1)).flatten(1, -3)


def from_heads(x: Tensor, order: Sequence[int], heads: Sequence[int]) -> Tensor:
    """Undoes `in_heads`, for a tensor that lacks no axis."""
    if len(order) != 4:
        x = x.unflatten(1, heads) if len(order) > 4 else x.flatten(0, 1) if len(order) == 3 else x[0, 0]
    return x.permute([order.index(axis) for axis in range(len(order))])


def laid_out(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with its axes in this `order` in memory: that of the replaced call, on which a `view` may rely."""
    return x.permute(*order).contiguous().permute([order.index(axis) for axis in range(x.dim())])

"""Rows that a forward has skipped. They hold zeros, and a gradient that reaches one is an error."""

from typing import Any

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.operators import define

_REACHED = (
    "A gradient has reached a padded position, which coda.padding='skip' has not computed. Leave such positions out of "
    "the loss, or use coda.padding='exact'."
)


@define("(Tensor gradient, Tensor live) -> Tensor", lambda gradient, live: live.new_empty(live.shape))
def unreached(gradient: Tensor, live: Tensor) -> Tensor:
    """A copy of `live`, which broadcasts to `gradient`. Inductor keeps the check, since the gradient reads the copy."""
    reached = gradient.any([axis for axis, size in enumerate(live.shape) if size == 1], keepdim=True)
    private.assert_later(~(reached & ~live).any(), _REACHED)
    return live.clone(memory_format=torch.contiguous_format)


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, live: Tensor, clears: bool) -> Tensor:
        ctx.save_for_backward(live)
        return x.masked_fill(~live, 0) if clears else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (live,) = ctx.saved_tensors
        return gradient.masked_fill(~torch.ops.coda.unreached(gradient.detach(), live), 0), None, None


def zeroed(x: Tensor, live: Tensor) -> Tensor:
    """`x` with zeros where it is not `live`, which has its rank."""
    return _Watched.apply(x, live, True)


def watched(rows: Tensor, live: Tensor) -> Tensor:
    """The same for a matrix that has its zeros already, and a vector."""
    return _Watched.apply(rows, live[:, None], False) if rows.requires_grad else rows

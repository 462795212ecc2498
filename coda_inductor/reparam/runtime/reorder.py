"""A permutation whose gradient is a gather too, where autograd's would add into zeros."""

from typing import Any

import torch
from torch import Tensor

from coda_inductor.reparam.runtime.layout import inverse


class Reorder(torch.autograd.Function):
    """Puts each group of rows in the given order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: tuple[int, ...]) -> Tensor:
        ctx.order = order
        return x.unflatten(0, (-1, len(order)))[:, torch.tensor(order, device=x.device)].flatten(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Reorder.apply(gradient, inverse(ctx.order)), None

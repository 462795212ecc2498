"""Rows in another order, so that scattered live ones fill whole blocks. It is made on the device, with no sync."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Order(NamedTuple):
    origin: Tensor
    """Where each sorted row comes from."""
    place: Tensor
    """Where each row goes."""

    @staticmethod
    def live_first(live: Any) -> Order:
        position, count = torch.arange(live.shape[0], device=live.device), live.cumsum(0)
        place = torch.where(live, count - 1, live.sum() + position - count)
        return Order(torch.zeros_like(place).scatter(0, place, position), place)

    def sort(self, rows: Tensor) -> Tensor:
        return _Permute.apply(rows, self.origin, self.place)

    def unsort(self, rows: Tensor) -> Tensor:
        return _Permute.apply(rows, self.place, self.origin)


class _Permute(torch.autograd.Function):
    """Both directions are gathers, so that no sum is atomic."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return rows.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.saved_tensors[0]), None, None

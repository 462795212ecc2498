"""Rows in another order, which is made on the device, with no sync."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.reparam.runtime.layout import inverse


class Order(NamedTuple):
    origin: Tensor
    """Where each sorted row comes from."""
    place: Tensor
    """Where each row goes."""

    @staticmethod
    def live_first(live: Any) -> Order:
        """So that scattered live rows fill whole blocks."""
        position, count = torch.arange(live.shape[0], device=live.device), live.cumsum(0)
        place = torch.where(live, count - 1, live.sum() + position - count)
        return Order(torch.zeros_like(place).scatter(0, place, position), place)

    @staticmethod
    def in_groups(order: Sequence[int], rows: int, device: torch.device) -> Order:
        """Each group of so many rows takes that `order`."""
        starts = torch.arange(0, rows, len(order), device=device)[:, None]
        return Order(*((starts + torch.tensor(own, device=device)).flatten() for own in (order, inverse(order))))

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

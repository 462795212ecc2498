"""Turns a region's operands, as the model stores them, into what a kernel reads."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from coda_inductor import tree
from coda_inductor.operands import Dropout, Linear, Norm, precise
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.vectors import by_sample


class Preparation:
    """Views and casts, which autograd differentiates. Equal operands stay one tensor, so their gradients meet."""

    def __init__(self, region: Any) -> None:
        self.linears: list[Linear] = tree.find(region, Linear)
        self._x: Tensor = region.input.x
        self._done: dict[tuple[Any, ...], Any] = {}
        self._kept: dict[Dropout | None, Tensor] = {}

    def once(self, make: Callable[[], Any], *key: Any) -> Any:
        if key not in self._done:
            self._done[key] = make()
        return self._done[key]

    def rows(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.once(lambda: x.to(dtype or x.dtype).reshape(-1, x.shape[-1]).contiguous(), id(x), dtype or x.dtype)

    def input(self, input: Input, dtype: torch.dtype) -> Input:
        """Comes first, and draws the adapters' dropout in the model's order."""
        widths = {one.dropout: one.down.shape[1] for linear in self.linears for one in linear.adapters if one.dropout}
        for dropout in sorted(widths, key=lambda dropout: dropout.order):
            self._kept[dropout] = self.draw(dropout, widths[dropout])
        if input.norm is None:
            return Input(self.rows(input.x, dtype))
        return Input(self.rows(input.x), self.norm(input.norm), input.state)

    def draw(self, dropout: Dropout, width: int) -> Tensor:
        """Which elements it keeps, of a matrix that has the input's rows."""
        rows = math.prod(self._x.shape[:-1])
        if dropout.free:
            return torch.ops.coda.draws(torch.randint(2**62, (), device=self._x.device), rows, int(width), dropout.p)
        return torch.native_dropout(self._x.new_ones(rows, width, dtype=dropout.dtype), dropout.p, True)[1]

    def kept(self, dropout: Dropout | None) -> Tensor | None:
        return self._kept.get(dropout)

    def norm(self, norm: Norm) -> Norm:
        gain = precise(norm.gain) + norm.gain_offset if norm.gain is not None and norm.gain_offset else norm.gain
        shift = norm.shift
        for operation, stored in norm.modulation:
            vector = by_sample(stored)
            if operation == "mul":
                gain, shift = vector if gain is None else gain * vector, None if shift is None else shift * vector
            else:
                shift = vector if shift is None else shift + vector
        return Norm(norm.centred, gain, shift, norm.eps)

"""Turns a region's operands, as the model stores them, into what a kernel reads."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_inductor.reparam import tree
from coda_inductor.reparam.operands import Adapter, Extra, Input, Linear, Norm, is_constant, precise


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
        firsts, ups = [], []
        for low, up, scale, down in linear.adapters:
            first = low if down is None else down
            first = (first if is_constant(scale, 1) else first * scale).to(linear.dtype)
            firsts.append(first.reshape(-1, first.shape[-1]))
            whole = up.shape[0] == weight.shape[0]
            ups.append(up.to(linear.dtype) if whole else self._features(linear, up, 0, linear.dtype))
        if not ups:
            return Linear(weight, bias, (), linear.dtype)
        inside, up = linear.adapters[0].down is not None, _joined(ups, 1)
        adapter = Adapter(None, up, down=_joined(firsts, 0)) if inside else Adapter(_joined(firsts, 1), up)
        return Linear(weight, bias, (adapter,), linear.dtype)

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
        # Several, where a weight is shared out in two ways.
        return _joined(pieces[slice(*map(edges.index, linear.features))], axis)


def _joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), axis)

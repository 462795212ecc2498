"""A norm, split between the epilogue before it and the epilogues after it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, column, column_sum, row, row_sum, store, tile
from coda_inductor.reparam.differentiable import Gradients
from coda_inductor.reparam.launch import Results
from coda_inductor.reparam.operands import Hints, Input, Linear, Norm, precise


class Next(NamedTuple):
    """The norm that reads a region's result, and the dtype of the GEMM behind it."""

    norm: Norm
    dtype: torch.dtype

    def results(self, h: Expr, dtype: torch.dtype, pivot: Tensor | None) -> Results:
        """What the epilogue that makes `h` adds for this norm."""
        h = h if pivot is None else h - row(pivot)
        results: Results = {"squares": row_sum(h * h)}
        if pivot is not None:
            results["sum"] = row_sum(h)
        if pivot is not None or self.norm.gain is not None or dtype != self.dtype:
            results["a"] = store(h if self.norm.gain is None else h * column(self.norm.gain), self.dtype)
        return results

    def hints(self, computed: dict[Hashable, Tensor], width: int, pivot: Tensor | None) -> Hints:
        squares = computed["squares"] / width
        if pivot is None:
            return Hints(computed.get("a"), torch.rsqrt(squares + self.norm.eps))
        drift = computed["sum"] / width
        variance = (squares - drift * drift).clamp_min(0.0)
        return Hints(computed["a"], torch.rsqrt(variance + self.norm.eps), pivot + drift, drift)


def hinted(source: Input, dtype: torch.dtype) -> Input:
    """`source` with its hints. Where no region made them, Inductor fuses these operations into one pass."""
    x, norm, hints = source
    if norm is None or hints is not None:
        return source
    h = precise(x)
    mean = h.mean(1) if norm.centred else None
    h = h if mean is None else h - mean[:, None]
    r = torch.rsqrt((h * h).mean(1) + norm.eps)
    a = (h if norm.gain is None else h * norm.gain).to(dtype)
    return Input(x, norm, Hints(a, r, mean, None if mean is None else torch.zeros_like(mean)))


def statistics(source: Input) -> Hints | None:
    """The hints that the backward reads."""
    return source.hints and source.hints._replace(a=None, drift=None)


def normalised(source: Input, dtype: torch.dtype) -> Tensor:
    """The rows that the linear layers stand for, in plain PyTorch."""
    x, norm, hints = source
    if norm is None:
        return x
    assert hints is not None
    n = (precise(x) if hints.mean is None else precise(x) - hints.mean[:, None]) * hints.r[:, None]
    n = n if norm.gain is None else n * norm.gain
    return (n if norm.shift is None else n + norm.shift).to(dtype)


def gain_image(norm: Norm, linear: Linear) -> Tensor:
    """``W @ gain``: what a row of ones becomes."""
    weight = precise(linear.weight)
    return (weight if norm.gain is None else weight * norm.gain).sum(1)


def offset(norm: Norm | None, linear: Linear) -> Tensor | None:
    """``W @ shift + bias``: the part of a linear layer's result that no row changes."""
    if norm is None or norm.shift is None:
        return linear.bias
    image = (precise(linear.weight) * norm.shift).sum(1)
    return image if linear.bias is None else image + linear.bias


def unit(source: Input) -> Expr:
    """``(x - mean) * r``"""
    x, _, hints = source
    assert hints is not None
    return (tile(x) if hints.mean is None else tile(x) - row(hints.mean)) * row(hints.r)


def affine(norm: Norm, value: Expr) -> Expr:
    return _gained(norm, value) if norm.shift is None else _gained(norm, value) + column(norm.shift)


def _gained(norm: Norm | None, value: Expr) -> Expr:
    return value if norm is None or norm.gain is None else value * column(norm.gain)


def row_sums(source: Input, dn: Expr) -> Results:
    """`s` and, for a layernorm, `t`: each row's ``sum(dn * gain * unit)`` and ``sum(dn * gain)``."""
    scaled = _gained(source.norm, dn)
    return {"s": row_sum(scaled * unit(source))} | (
        {"t": row_sum(scaled)} if source.norm and source.norm.centred else {}
    )


def input_slope(source: Input, dn: Expr, s: Tensor, t: Tensor | None) -> Expr:
    """The gradient of the norm's input, given its `row_sums`."""
    x, norm, hints = source
    assert hints is not None
    slope = _gained(norm, dn) - unit(source) * row(s / x.shape[1])
    return (slope if t is None else slope - row(t / x.shape[1])) * row(hints.r)


def vector_gradients(source: Input, dn: Expr, gradients: Gradients) -> Results:
    """Those of the gain and the shift, if they are wanted."""
    assert source.norm is not None
    shares = (("gain", source.norm.gain, dn * unit(source)), ("shift", source.norm.shift, dn))
    return {name: column_sum(share) for name, vector, share in shares if gradients.wants(vector)}


def gradient_results(
    source: Input, dn: Expr, s: Tensor | None, t: Tensor | None, gradients: Gradients, keep: torch.dtype | None
) -> Results:
    """The norm's backward as an epilogue on `dn`. It adds the gradient that the input has been given so far.

    `s` and `t` are the `row_sums`. The normalised rows are stored too if `keep` is a dtype.
    """
    x, norm, _ = source
    assert norm is not None
    results: Results = {}
    if gradients.wants(x):
        assert s is not None
        dx, earlier = input_slope(source, dn, s, t), gradients.take(x)
        results["x"] = store(dx if earlier is None else dx + tile(earlier), x.dtype)
    results |= vector_gradients(source, dn, gradients)
    if keep is not None:
        results["n"] = store(affine(norm, unit(source)), keep)
    return results

"""A norm, split between the epilogue before it and the epilogues after it."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, column, row, row_sum, store, tile
from coda_inductor.operands import Held, Norm, precise
from coda_inductor.reparam.algebra import vectors
from coda_inductor.reparam.runtime.differentiable import Gradients
from coda_inductor.reparam.runtime.layout import Layout
from coda_inductor.reparam.runtime.runner import Results
from coda_inductor.tree import record


@record
class NormState(NamedTuple):
    """What a norm's forward needs of its input ``h``, which takes no gradient.

    ``a = (h - pivot) * gain`` is None where it equals ``h``. An rmsnorm's pivot is zero. A layernorm's is near the
    row's `mean`, and ``drift = mean - pivot``. Where the scale is not delayed, the norm's result `n` stands for both.
    """

    a: Tensor | None
    r: Tensor
    mean: Tensor | None = None
    drift: Tensor | None = None
    n: Tensor | None = None


@record
class Input(NamedTuple):
    """The rows that linear layers read, through `norm` if there is one."""

    x: Held
    norm: Norm | None = None
    state: NormState | None = None


@record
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

    def state(self, computed: dict[Hashable, Tensor], width: int, pivot: Tensor | None) -> NormState:
        squares = computed["squares"] / width
        if pivot is None:
            return NormState(computed.get("a"), torch.rsqrt(squares + self.norm.eps))
        drift = computed["sum"] / width
        variance = (squares - drift * drift).clamp_min(0.0)
        return NormState(computed["a"], torch.rsqrt(variance + self.norm.eps), pivot + drift, drift)


def with_state(input: Input, dtype: torch.dtype) -> Input:
    """`input` with its state. Where no region made it, Inductor fuses these operations into one pass.

    That pass finishes the norm if the GEMM lacks the range for unscaled rows, or would need a pass over its weight.
    """
    x, norm, state = input
    if norm is None or state is not None:
        return input
    h = precise(x)
    mean = h.mean(1) if norm.centred else None
    h = h if mean is None else h - mean[:, None]
    r = torch.rsqrt((h * h).mean(1) + norm.eps)
    if dtype == torch.float16 or norm.centred or norm.shift is not None:
        state = NormState(None, r, mean)
        return Input(x, norm, state._replace(n=normalised(Input(x, norm, state), dtype)))
    return Input(
        x, norm, NormState((h if norm.gain is None else h * vectors.spread(norm.gain, x.shape[0])).to(dtype), r)
    )


def with_result(input: Input, dtype: torch.dtype, stored: Layout | None) -> tuple[Input, Tensor | None]:
    """What a forward's GEMMs read of `input`, which has its state, and the norm's result if that is to be `stored`.

    They then read that result, so that a router among them sees the very rounding that its experts do.
    """
    if stored is None:
        return Input(input.state.n) if input.state and input.state.n is not None else input, None
    n = normalised(input, stored.dtype)
    return Input(n.to(dtype)), n


def statistics(input: Input) -> NormState | None:
    """The part of the state that the backward reads."""
    return input.state and input.state._replace(a=None, drift=None, n=None)


def normalised(input: Input, dtype: torch.dtype) -> Tensor:
    """The rows that the linear layers stand for, in plain PyTorch."""
    x, norm, state = input
    if norm is None:
        return x
    assert state is not None
    n = (precise(x) if state.mean is None else precise(x) - state.mean[:, None]) * state.r[:, None]
    n = n if norm.gain is None else n * vectors.spread(norm.gain, x.shape[0])
    return (n if norm.shift is None else n + vectors.spread(norm.shift, x.shape[0])).to(dtype)


def unit(input: Input) -> Expr:
    """``(x - mean) * r``"""
    x, _, state = input
    assert state is not None
    return (tile(x) if state.mean is None else tile(x) - row(state.mean)) * row(state.r)


def affine(norm: Norm, value: Expr) -> Expr:
    return _gained(norm, value) if norm.shift is None else _gained(norm, value) + vectors.load(norm.shift)


def _gained(norm: Norm | None, value: Expr) -> Expr:
    return value if norm is None or norm.gain is None else value * vectors.load(norm.gain)


def row_sums(input: Input, dn: Expr) -> Results:
    """`s` and, for a layernorm, `t`: each row's ``sum(dn * gain * unit)`` and ``sum(dn * gain)``."""
    scaled = _gained(input.norm, dn)
    return {"s": row_sum(scaled * unit(input))} | ({"t": row_sum(scaled)} if input.norm and input.norm.centred else {})


def input_slope(input: Input, dn: Expr, s: Tensor, t: Tensor | None) -> Expr:
    """The gradient of the norm's input, given its `row_sums`."""
    x, norm, state = input
    assert state is not None
    slope = _gained(norm, dn) - unit(input) * row(s / x.shape[1])
    return (slope if t is None else slope - row(t / x.shape[1])) * row(state.r)


def vector_gradients(input: Input, dn: Expr, gradients: Gradients) -> Results:
    """Those of the gain and the shift, if they are wanted."""
    assert input.norm is not None
    shares = (("gain", input.norm.gain, dn * unit(input)), ("shift", input.norm.shift, dn))
    return {name: vectors.gradient(x, share, input.x.dtype) for name, x, share in shares if gradients.wants(x)}


def gradient_results(
    input: Input, dn: Expr, s: Tensor | None, t: Tensor | None, gradients: Gradients, keep: torch.dtype | None
) -> Results:
    """The norm's backward as an epilogue on `dn`. It adds the gradient that the input has been given so far.

    `s` and `t` are the `row_sums`. The normalised rows are stored too if `keep` is a dtype.
    """
    x, norm, _ = input
    assert norm is not None
    results: Results = {}
    if gradients.wants(x):
        assert s is not None
        dx, earlier = input_slope(input, dn, s, t), gradients.take(x)
        results["x"] = store(dx if earlier is None else dx + tile(earlier), x.dtype)
    results |= vector_gradients(input, dn, gradients)
    if keep is not None:
        results["n"] = store(affine(norm, unit(input)), keep, scratch=True)
    return results

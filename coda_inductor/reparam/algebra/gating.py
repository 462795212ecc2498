"""Gated maps whose backward reads their result in place of `up`, so that neither direction stores a third matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from coda_inductor.epilogue.derivative import gradients as derive
from coda_inductor.epilogue.language import Expr, apply, argument, call, formula, ordered
from coda_inductor.epilogue.program import Formula

_ZERO, _SHRINK = 2.0**-50, 2.0**-88
"""A gate below the first counts as zero. `up` times the second is below the first, and in bf16's range, for 2^±38."""
_GUARDED_SHRINK = (2.0**91, 2.0**-90, 2.0**-89)
"""The same in steps, the first of which makes infinity of an `up` that would otherwise pass for a gate."""
_FP64_POWER = 8
"""fp64's exponent reaches this many times as far."""


class Gating(NamedTuple):
    """y = gate * sigmoid(p(gate)) * up, as in SwiGLU and in GEGLU by tanh

    d_gate = dy * y * (1 / gate + (1 - sigmoid) * p'), which needs no `up`. Where the gate is zero, y says nothing of
    `up`, so there `up` is saved in the gate's place, scaled to a size that no saved gate has.
    """

    gate: int
    """Which of the map's two arguments it is."""
    p: Formula
    dtype: torch.dtype

    @staticmethod
    def of(function: Formula, dtype: torch.dtype) -> Gating | None:
        """None for any other function, and for fp16, which lacks the range."""
        arguments = [argument(0), argument(1)]
        if dtype == torch.float16 or {op.attrs[0] for op in function if op.name == "argument"} != {0, 1}:
            return None
        factors = _factors(apply(function, arguments))
        curves = [factor for factor in factors if factor.name == "sigmoid"]
        if len(factors) != 3 or len(curves) != 1 or not all(one in factors for one in arguments):
            return None
        read = [i for i, one in enumerate(arguments) if one in ordered(curves)]
        return Gating(read[0], formula(curves[0].args[0]), dtype) if len(read) == 1 else None

    def forward(self, zs: Sequence[Expr]) -> tuple[Expr, Expr]:
        """`y`, and what to save beside it. The gate is rounded as the backward will read it, and `up` never is."""
        gate, up = zs[self.gate].round(self.dtype), zs[1 - self.gate]
        shrunk = up
        for factor in _GUARDED_SHRINK:
            shrunk = shrunk * factor**self._power
        return gate * call("sigmoid", self._p(gate)) * up, call("where", self._is_zero(gate), shrunk, gate)

    def backward(self, dy: Expr, y: Expr, saved: Expr) -> list[tuple[Expr, Expr]]:
        """For each argument ``z``: ``dz``, and ``z * dz``."""
        zero = self._is_zero(saved)
        gate = call("where", zero, 0.0, saved)
        p = self._p(gate)
        curve, share = call("sigmoid", p), dy * y
        (through_curve,) = derive(p, share - share * curve, [gate])
        d_gate = call("where", zero, dy * curve * (saved * _SHRINK**-self._power), share / saved + through_curve)
        pairs = [(d_gate, gate * d_gate), (dy * curve * gate, share)]
        return pairs[::-1] if self.gate else pairs

    def _p(self, gate: Expr) -> Expr:
        return apply(self.p, [gate, gate])

    def _is_zero(self, value: Expr) -> Expr:
        return call("lt", call("abs", value), _ZERO**self._power)

    @property
    def _power(self) -> int:
        return _FP64_POWER if self.dtype == torch.float64 else 1


def _factors(value: Expr) -> list[Expr]:
    return [factor for arg in value.args for factor in _factors(arg)] if value.name == "mul" else [value]

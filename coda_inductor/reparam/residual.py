"""A linear layer added to the residual stream."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import store, tile
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam import result_norm
from coda_inductor.reparam.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.launch import INDUCTOR, Results, launch
from coda_inductor.reparam.linear import project, small_gradients, weight_gradient
from coda_inductor.reparam.norm import Next
from coda_inductor.reparam.operands import (
    Hints,
    Input,
    Layout,
    Linear,
    Norm,
    Number,
    Returned,
    is_constant,
    precise,
    uniform,
)
from coda_inductor.reparam.preparation import Preparation
from coda_inductor.reparam.result_norm import Measured


class Join(NamedTuple):
    """``residual + scale * y`` in `dtype`, where ``y`` is a linear layer's result, through `norm` if there is one."""

    residual: Tensor
    scale: Number
    dtype: torch.dtype
    norm: Norm | None = None
    next: Next | None = None
    mean: Tensor | None = None
    """Of each row of `residual`, if a layernorm has found it already."""

    def prepared(self, prepare: Preparation) -> Join:
        following = self.next
        if following is not None:
            gain = prepare.norm(following.norm).gain
            norm = following.norm._replace(gain=None if gain is None else gain.detach(), gain_offset=0.0)
            following = following._replace(norm=norm)
        return self._replace(
            residual=prepare.rows(self.residual), norm=self.norm and prepare.norm(self.norm), next=following
        )

    def forward(self, target: Target, x: Tensor, linear: Linear) -> tuple[Tensor, Hints | None, Measured | None]:
        """The sum, the next norm's hints, and what `backward` reads."""
        (y,), measured = project(Input(x), [linear]), None
        if self.norm is not None:
            measured = Measured.of(launch(target, result_norm.results(y, self.norm, linear.dtype))[0], self.norm)
            target, y = INDUCTOR, measured.normalised(self.norm)
        h = y * uniform(self.scale, linear.weight) + tile(self.residual)
        results: Results = {"h": store(h, self.dtype)}
        if self.next is None:
            return launch(target, results)[0]["h"], None, measured
        pivot = self._pivot(linear) if self.next.norm.centred else None
        (computed,) = launch(target, results | self.next.results(h.round(self.dtype), self.dtype, pivot))
        return computed["h"], self.next.hints(computed, linear.weight.shape[0], pivot), measured

    def _pivot(self, linear: Linear) -> Tensor:
        """All of the new rows' means that is known before the GEMM. Taking it out first keeps a large mean harmless."""
        mean = precise(self.residual).mean(1) if self.mean is None else self.mean
        return mean if linear.bias is None else mean + precise(linear.bias).mean() * self.scale

    def backward(self, gradients: Gradients, dh: Tensor, linear: Linear, measured: Measured | None) -> Tensor:
        """The gradient of the linear layer's result."""
        gradients.add(self.residual, dh)
        if self.norm is None or measured is None:
            return (dh if is_constant(self.scale, 1) else dh * self.scale).to(linear.dtype)
        dz = measured.backward(INDUCTOR, self.norm, tile(dh) * uniform(self.scale, linear.weight), gradients)
        return launch(INDUCTOR, {"dz": store(dz, linear.dtype)})[0]["dz"]


class Residual(NamedTuple):
    """h = residual + scale * (x W^T + b), with the next norm's a = h * gain and r = rsqrt(mean(h^2) + eps)

    The sum is rounded once, and the norm's statistics are of the rounded h. The backward is two plain GEMMs.
    With a norm before the sum, the epilogue stores the layer's result and its row sums, and one pass does the rest.
    """

    x: Tensor
    linear: Linear
    join: Join
    layout: Layout

    def apply(self, target: Target) -> Returned:
        prepare = Preparation(self)
        x = prepare.rows(self.x, self.linear.dtype)
        region = Residual(x, prepare.linear(self.linear), self.join.prepared(prepare), self.layout)
        h, hints = differentiate(target, region)
        return Returned((self.layout.restore(h),), hints=hints)

    def forward(self, target: Target, gradients: Gradients) -> Forward:
        h, hints, measured = self.join.forward(target, self.x, self.linear)
        reread = self.x if gradients.wants(self.linear.weight) else None
        return Forward((h, hints), (h,), measured, reread, self.join.residual)

    def backward(self, target: Target, gradients: Gradients, saved: Measured | None, upstream: Any) -> None:
        if upstream[0] is None:
            return
        dy = self.join.backward(gradients, upstream[0], self.linear, saved)
        weight_gradient(gradients, self.linear, dy, self.x)
        small_gradients(gradients, self.linear, dy)
        if gradients.wants(self.x):
            gradients.add(self.x, dy @ self.linear.weight)

"""A linear layer's result joins the residual stream."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import store, tile
from coda_inductor.operands import Held, Linear, Norm, Number, is_constant, precise
from coda_inductor.reparam.algebra import result_norm
from coda_inductor.reparam.algebra.linears import Linears, uniform
from coda_inductor.reparam.algebra.norm import Input, Next, NormState
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.algebra.result_norm import Measured
from coda_inductor.reparam.runtime.differentiable import Gradients
from coda_inductor.reparam.runtime.runner import Results, Runner
from coda_inductor.tree import record


@record
class Join(NamedTuple):
    """``residual + scale * y`` in `dtype`, where ``y`` is a linear layer's result, through `norm` if there is one."""

    residual: Held
    """None where it is the result of its region's own norm."""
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
        residual = None if self.residual is None else prepare.rows(self.residual)
        return self._replace(residual=residual, norm=self.norm and prepare.norm(self.norm), next=following)

    def forward(self, runner: Runner, x: Tensor, linear: Linear) -> tuple[Tensor, NormState | None, Measured | None]:
        """The sum, the next norm's state, and what `backward` reads."""
        (y,), measured = Linears(runner, linear).forward(Input(x)), None
        if self.norm is not None:
            measured = Measured.of(runner.launch(result_norm.results(y, self.norm, linear.dtype))[0], self.norm)
            runner, y = runner.unfused, measured.normalised(self.norm)
        h = y * uniform(linear, self.scale) + tile(self.residual)
        results: Results = {"h": store(h, self.dtype)}
        if self.next is None:
            return runner.launch(results)[0]["h"], None, measured
        pivot = self._pivot(linear) if self.next.norm.centred else None
        (computed,) = runner.launch(results | self.next.results(h.round(self.dtype), self.dtype, pivot))
        return computed["h"], self.next.state(computed, linear.width, pivot), measured

    def added(self, y: Tensor) -> Tensor:
        """The sum in plain PyTorch, for a `y` that a pass makes. It has no norm."""
        return (y * self.scale + self.residual).to(self.dtype)

    def through(self, gradients: Gradients, dh: Tensor) -> Tensor:
        """The gradient of that `y`."""
        gradients.add(self.residual, dh)
        return dh if is_constant(self.scale, 1) else precise(dh) * self.scale

    def _pivot(self, linear: Linear) -> Tensor:
        """All of the new rows' means that is known before the GEMM. Taking it out first keeps a large mean harmless."""
        mean = precise(self.residual).mean(1) if self.mean is None else self.mean
        return mean if linear.bias is None else mean + precise(linear.bias).mean() * self.scale

    def backward(
        self, runner: Runner, gradients: Gradients, dh: Tensor, linear: Linear, measured: Measured | None
    ) -> Tensor:
        """The gradient of the linear layer's result."""
        gradients.add(self.residual, dh)
        if measured is None and is_constant(self.scale, 1) and dh.dtype == linear.dtype:
            return dh
        dz = tile(dh) * uniform(linear, self.scale)
        if self.norm is not None and measured is not None:
            dz = measured.backward(runner.unfused, self.norm, dz, gradients)
        return runner.unfused.launch({"dz": store(dz, linear.dtype)})[0]["dz"]

"""A map between two GEMMs, such as gate and up, SwiGLU, and down."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from coda_inductor.epilogue.language import gemm, store, tile
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam import norm as norms
from coda_inductor.reparam.branches import Map
from coda_inductor.reparam.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.gating import Gating
from coda_inductor.reparam.launch import Results, launch
from coda_inductor.reparam.linear import (
    Backward,
    Slope,
    lows,
    plain,
    project,
    reread,
    small_gradients,
    weight_gradient,
    with_lows,
)
from coda_inductor.reparam.operands import Input, Layout, Linear, Returned
from coda_inductor.reparam.preparation import Preparation
from coda_inductor.reparam.projection import evaluate
from coda_inductor.reparam.residual import Join


class Mlp(NamedTuple):
    """residual + f(r * ((h * gain) W^T)) V^T, with f and the sum each in its GEMM's epilogue

    Backward: the epilogue of dy V applies the derivative of f, and sums z * dz for the norm. A `Gating` saves the gate
    and f's result. Any other f saves z, reads it as rounded for that, and is computed again for the gradient of V.
    """

    source: Input
    map: Map
    tail: Linear
    join: Join | None
    layout: Layout
    passed: Layout | None
    """Given if the input is to be handed on."""

    def apply(self, target: Target) -> Returned:
        prepare = Preparation(self)
        region = self._replace(
            source=prepare.input(self.source, self.map.linears[0].dtype),
            map=self.map.prepared(prepare),
            tail=prepare.linear(self.tail),
            join=self.join and self.join.prepared(prepare),
        )
        y, passed, hints = differentiate(target, region)
        return Returned((self.layout.restore(y),), self.passed and self.passed.restore(passed), hints)

    def forward(self, target: Target, gradients: Gradients) -> Forward:
        source = norms.hinted(self.source, self.map.linears[0].dtype)
        low = lows(source, self.map)
        activated, zs = self._activate(target, source, with_lows(self.map, low), self._reads_z(gradients))
        activated = activated.to(self.tail.dtype)
        if self.join:
            y, hints, measured = self.join.forward(target, activated, self.tail)
        else:
            y, hints, measured = plain(activated, self.tail), None, None
        passed = source.x if self.passed else None
        saved = (norms.statistics(source), zs, measured, low)
        addend = self.join.residual if self.join else None
        return Forward((y, passed, hints), (y, passed), saved, reread(source, gradients, self.map), addend)

    def backward(self, target: Target, gradients: Gradients, saved: Any, upstream: Any) -> None:
        (hints, zs, measured, low), (dy, d_passed, _) = saved, upstream
        gradients.add(self.source.x, d_passed)
        if dy is None:
            return
        dy = self.join.backward(gradients, dy, self.tail, measured) if self.join else dy
        small_gradients(gradients, self.tail, dy)
        if not self._reads_z(gradients):
            return
        backward = Backward(target, self.source._replace(hints=hints), gradients)
        layers, d_activated = with_lows(self.map, low), gemm((dy, self.tail.weight.t()))
        if gating := self._gating:
            pairs = gating.backward(d_activated, *map(tile, zs))
            terms, _ = backward.through([[Slope(one, *pair) for one, pair in zip(layers.linears, pairs, strict=True)]])
            activated = zs[0].to(self.tail.dtype)
        else:
            slopes, again = layers.derived(d_activated, zs)
            also: Results = {"activated": store(again, self.tail.dtype)} if gradients.wants(self.tail.weight) else {}
            terms, (computed,) = backward.through([slopes], [also])
            activated = computed.get("activated")
        weight_gradient(gradients, self.tail, dy, activated)  # first, which frees its operand
        backward.finish(terms)

    @property
    def _gating(self) -> Gating | None:
        return Gating.of(self.map.formula, self.map.linears[0].dtype)

    def _activate(self, target: Target, source: Input, layers: Map, trained: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The map's result, and what its backward reads."""
        if (gating := self._gating) is None:
            return evaluate(target, source, [layers], [trained])[0]
        y, beside = (store(value, gating.dtype) for value in gating.forward(project(source, layers.linears)))
        (computed,) = launch(target, {"y": y, "beside": beside} if trained else {"y": y})
        return computed["y"], tuple(computed.values()) if trained else ()

    def _reads_z(self, gradients: Gradients) -> bool:
        return gradients.wants(self.source.x, self.source.norm, self.map, self.tail.weight)

"""A map between two GEMMs, such as gate and up, SwiGLU, and down."""

from typing import Any, NamedTuple

from torch import Tensor

from coda_inductor.epilogue.language import store, tile
from coda_inductor.operands import Linear
from coda_inductor.reparam.algebra import linears
from coda_inductor.reparam.algebra import norm as norms
from coda_inductor.reparam.algebra.backward import Backward, Slope
from coda_inductor.reparam.algebra.branches import Branch, Map, evaluate
from coda_inductor.reparam.algebra.gating import Gating
from coda_inductor.reparam.algebra.join import Join
from coda_inductor.reparam.algebra.linears import Linears
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.regions.protocol import Returned
from coda_inductor.reparam.runtime.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.runtime.layout import Layout, restored
from coda_inductor.reparam.runtime.runner import Results, Runner
from coda_inductor.tree import record


@record
class Mlp(NamedTuple):
    """residual + f(r * ((h * gain) W^T)) V^T, with f and the sum each in its GEMM's epilogue

    Backward: the epilogue of dy V applies the derivative of f, and sums z * dz for the norm. A `Gating` saves the gate
    and f's result. Any other f saves z, reads it as rounded for that, and is computed again for the gradient of V.
    """

    input: Input
    map: Map
    tail: Linear
    join: Join | None
    layout: Layout
    normed: Layout | None
    """Given if the norm's result has other readers."""
    passed: Layout | None
    """Given if the input is to be handed on."""
    late: bool
    """Whether the backward takes the norm's row sums after its GEMM."""

    def apply(self, runner: Runner) -> Returned:
        prepare = Preparation(self)
        region = self._replace(
            input=prepare.input(self.input, self.map.linears[0].dtype),
            map=self.map.prepared(prepare),
            tail=(tail := linears.prepared(self.tail, prepare)),
            join=self.join and self.join.prepared(prepare, self.layout, tail.width),
        )
        y, n, passed, state = differentiate(runner, region)
        values = (self.layout.restore(y), *restored(self.normed, n))
        return Returned(values, self.passed and self.passed.restore(passed), state)

    def deferred(self, *, lazy: bool = False) -> None:
        return None

    def forward(self, runner: Runner, gradients: Gradients) -> Forward:
        input = norms.with_state(self.input, self.map.linears[0].dtype)
        read, n = norms.with_result(input, self.map.linears[0].dtype, self.normed)
        begun = linears.begin(runner, read, self.map)
        activated, zs = self._activate(runner, read, linears.begun(self.map, begun), self._reads_z(gradients))
        activated = activated.to(self.tail.dtype)
        ended = linears.begin(runner, Input(activated), self.tail)
        if self.join:
            join = self.join._replace(residual=n) if self.join.residual is None else self.join
            y, state, measured = join.forward(runner, gradients, activated, linears.begun(self.tail, ended))
        else:
            y, state, measured = Linears(runner, linears.begun(self.tail, ended)).plain(activated), None, None
        passed = input.x if self.passed else None
        differentiable = (y, n if gradients.wants(input.x, input.norm) else None, passed)
        saved = (norms.statistics(input), zs, measured, begun, ended)
        return Forward((y, n, passed, state), differentiable, saved, self.join.residual if self.join else None)

    def backward(self, runner: Runner, gradients: Gradients, saved: Any, upstream: Any) -> None:
        (state, zs, measured, begun, ended), (dy, d_normed, d_passed, _) = saved, upstream
        gradients.add(self.input.x, d_passed)
        backward = Backward(runner, self.input._replace(state=state), gradients, late=self.late)
        if dy is None:
            return backward.finish(d_normed)
        if self.join and self.join.residual is None:
            d_normed = dy if d_normed is None else d_normed + dy
        dy = self.join.backward(runner, gradients, dy, self.tail, measured) if self.join else dy
        tail = Linears(runner, linears.begun(self.tail, ended))
        tail.small_gradients([dy], gradients)
        if not self._reads_z(gradients):
            return None
        layers, d_activated = linears.begun(self.map, begun), tail.input_gradient([dy])
        if gating := self._gating:
            pairs = gating.backward(d_activated, *map(tile, zs))
            backward.through([[Slope(one, *pair) for one, pair in zip(layers.linears, pairs, strict=True)]])
            activated = zs[0].to(self.tail.dtype)
        else:
            slopes, again = layers.derived(d_activated, zs)
            kept = store(again, self.tail.dtype, scratch=True)
            also: Results = {"activated": kept} if linears.trained(self.tail, gradients) else {}
            (computed,) = backward.through([slopes], [also])
            activated = computed.get("activated")
        tail.weight_gradients([dy], activated, gradients)  # first, which frees its operand
        return backward.finish(d_normed)

    @property
    def _gating(self) -> Gating | None:
        return Gating.of(self.map.formula, self.map.linears[0].dtype)

    def _activate(self, runner: Runner, input: Input, layers: Map, trained: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The map's result, and what its backward reads."""
        if (gating := self._gating) is None:
            return evaluate(runner, input, [Branch(layers)], [trained])[0]
        zs = Linears(runner, *layers.linears).forward(input)
        y, beside = (store(value, gating.dtype) for value in gating.forward(zs))
        (computed,) = runner.launch({"y": y, "beside": beside} if trained else {"y": y})
        return computed["y"], tuple(computed.values()) if trained else ()

    def _reads_z(self, gradients: Gradients) -> bool:
        return gradients.wants(self.input.x, self.input.norm, self.map) or linears.trained(self.tail, gradients)

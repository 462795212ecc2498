"""A linear layer added to the residual stream."""

from typing import Any, NamedTuple

from coda_inductor.operands import Linear
from coda_inductor.reparam.algebra import linears
from coda_inductor.reparam.algebra.join import Join
from coda_inductor.reparam.algebra.linears import Linears
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.regions.protocol import Returned
from coda_inductor.reparam.runtime.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.runtime.layout import Layout
from coda_inductor.reparam.runtime.runner import Runner
from coda_inductor.tree import record


@record
class Residual(NamedTuple):
    """h = residual + scale * (x W^T + b), with the next norm's a = h * gain and r = rsqrt(mean(h^2) + eps)

    The sum is rounded once, and the norm's statistics are of the rounded h. The backward is two plain GEMMs.
    With a norm before the sum, the epilogue stores the layer's result and its row sums, and one pass does the rest.
    The scale may be a dropout's mask, or vary by column, row or sample. If it is learned, the layer's result is stored.
    """

    input: Input
    linear: Linear
    join: Join
    layout: Layout

    def apply(self, runner: Runner) -> Returned:
        prepare = Preparation(self)
        input = prepare.input(self.input, self.linear.dtype)
        linear = linears.prepared(self.linear, prepare)
        region = Residual(input, linear, self.join.prepared(prepare, self.layout, linear.width), self.layout)
        h, state = differentiate(runner, region)
        return Returned((self.layout.restore(h),), state=state)

    def deferred(self, *, lazy: bool = False) -> None:
        return None

    def forward(self, runner: Runner, gradients: Gradients) -> Forward:
        begun = linears.begin(runner, self.input, self.linear)
        h, state, measured = self.join.forward(runner, gradients, self.input.x, linears.begun(self.linear, begun))
        return Forward((h, state), (h,), (measured, begun), self.join.residual)

    def backward(self, runner: Runner, gradients: Gradients, saved: Any, upstream: Any) -> None:
        if upstream[0] is None:
            return
        measured, begun = saved
        dy = self.join.backward(runner, gradients, upstream[0], self.linear, measured)
        layer = Linears(runner, linears.begun(self.linear, begun))
        layer.small_gradients([dy], gradients)
        layer.weight_gradients([dy], self.input.x, gradients)
        if gradients.wants(self.input.x):
            gradients.add(self.input.x, layer.plain_input_gradient([dy]))

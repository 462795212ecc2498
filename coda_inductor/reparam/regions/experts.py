"""A mixture of experts: each token goes through some of many MLPs, and sums their results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.derivative import gradients as derive
from coda_inductor.epilogue.language import apply, column, gathered, row, row_sum, store
from coda_inductor.epilogue.program import Formula
from coda_inductor.operands import Linear, Routing
from coda_inductor.reparam.algebra import stacks
from coda_inductor.reparam.algebra.join import Join
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.algebra.route import Route
from coda_inductor.reparam.algebra.stacks import Stacks
from coda_inductor.reparam.algebra.turns import Turns, named
from coda_inductor.reparam.regions.protocol import Returned
from coda_inductor.reparam.runtime.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.runtime.layout import Layout
from coda_inductor.reparam.runtime.runner import Results, Runner
from coda_inductor.tree import record


@record
class Experts(NamedTuple):
    """residual + sum over a token's experts e of w * (f(x W_e^T + b_e) V_e^T + c_e), with f in its GEMM's epilogue

    Backward: the epilogue of da = dy V_e computes a = f(z) again, applies the derivative of f to w * da, and sums
    a * da, which with dy . c_e is the gradient of w. So only x and z are saved.
    """

    input: Input
    routing: Routing
    linears: tuple[Linear, ...]
    formula: Formula
    """With more arguments than there are layers, those take turns in the columns, and its forward is a pass."""
    tail: Linear
    join: Join | None
    layout: Layout

    def apply(self, runner: Runner) -> Returned:
        prepare, weights = Preparation(self), self.routing.weights
        region = self._replace(
            input=Input(prepare.rows(self.input.x)),
            routing=self.routing._replace(
                weights=weights if weights is None else weights.reshape(-1, self.routing.per_token)
            ),
            linears=tuple(stacks.prepared(linear, prepare) for linear in self.linears),
            tail=stacks.prepared(self.tail, prepare),
            join=self.join and self.join.prepared(prepare, self.layout, self.join.residual.shape[-1]),
        )
        return Returned((self.layout.restore(differentiate(runner, region)),))

    def deferred(self, *, lazy: bool = False) -> None:
        return None

    def forward(self, runner: Runner, gradients: Gradients) -> Forward:
        x, dtype = self.input.x, self.tail.dtype
        route = Route.of(self.routing, x.shape[0], int(self.tail.weight.shape[0]))
        grouped, trained = route.runner(runner), self._reads_z(gradients)
        products = Stacks(grouped, *self.linears).forward(self._rows(grouped, route.token))
        kept: Results = {i: store(z, dtype, scratch=True) for i, z in enumerate(products)}
        if self._turns.arguments > 1:
            (computed,) = grouped.launch(kept)
            a = store(apply(self.formula, self._turns.loads([computed[0]])), dtype, scratch=True)
            computed["a"] = grouped.one(a)
        else:
            a = store(apply(self.formula, [z.round(dtype) for z in products]), dtype, scratch=True)
            (computed,) = grouped.launch((kept if trained else {}) | {"a": a})
        (result,) = Stacks(grouped, self.tail).forward(computed.pop("a"))
        y = route.of_tokens(grouped.one(store(result, dtype, scratch=True)), self.routing.weights)
        y = self.join.added(y) if self.join else y.to(self.layout.dtype)
        saved = (route, tuple(computed.values()) if trained else ())
        return Forward(y, (y,), saved, self.join.residual if self.join else None)

    def backward(self, runner: Runner, gradients: Gradients, saved: Any, upstream: Any) -> None:
        (route, zs), dy, x = saved, upstream, self.input.x
        if dy is None:
            return
        dy = self.join.through(gradients, dy) if self.join else dy
        route = route if runner.blocks is None else route.only(dy.any(1))
        grouped, dtype = route.runner(runner), self.tail.dtype
        dzs = self._through_tail(grouped, route, dy, zs, gradients)
        if not dzs:
            return
        first = Stacks(grouped, *self.linears)
        slopes = first.slopes(dzs, gradients)
        if gradients.wants(x):
            gradients.add(x, route.of_tokens(grouped.one(store(first.input_gradient(slopes), dtype, scratch=True))))
        if gradients.wants(*(linear.weight for linear in self.linears)):
            # The compiler would else save the forward's copy of these rows.
            first.weight_gradients(slopes, self._rows(grouped, torch.ops.coda.after(route.token, dzs)), gradients)

    def _rows(self, grouped: Runner, tokens: Tensor) -> Tensor:
        """The input, with a row for each choice."""
        return grouped.one(store(gathered(self.input.x, tokens), self.tail.dtype, scratch=True))

    def _through_tail(self, grouped: Runner, route: Route, dy: Tensor, zs: Any, gradients: Gradients) -> list[Tensor]:
        """From the tokens' `dy`: gives the tail, the weights and the biases their gradients, and returns those of z."""
        tail, weights, dtype = Stacks(grouped, self.tail), self.routing.weights, self.tail.dtype
        w = route.row_weights(weights, dtype)
        rows = self._gathered(grouped, route, dy, w, gradients)
        if not self._reads_z(gradients):
            return []
        dys = tail.slopes([rows["dy"]], gradients)
        da, arguments = tail.input_gradient(dys), self._turns.loads(zs)
        a = apply(self.formula, arguments)
        slopes = derive(a, da * row(w), arguments) if gradients.wants(self.input.x, self.linears) else []
        results = self._turns.stores(slopes)
        if gradients.wants(*(linear.bias for linear in self.linears)):
            results |= {("bias", i): route.block_sums(dz, dtype) for i, dz in enumerate(slopes)}
        if gradients.wants(self.tail.weight):
            results["a"] = store(a * row(w), dtype, scratch=True)
        if gradients.wants(weights):
            results["w"] = row_sum(a * da)
        (computed,) = grouped.launch(results)
        if "a" in computed:
            tail.weight_gradients(dys, computed["a"], gradients)
        if "w" in computed:
            gradients.add(weights, route.of_choices(computed["w"] + rows["w"] if "w" in rows else computed["w"]))
        if sums := self._turns.joined([route.of_experts(x) for x in named("bias", computed)]):
            Stacks(grouped, *self.linears).bias_gradients(sums, gradients)
        return self._turns.stored(computed)

    def _gathered(self, grouped: Runner, route: Route, dy: Tensor, w: Tensor, gradients: Gradients) -> Any:
        """One pass takes each row's unweighted `dy`, and all that the tail's bias needs of it."""
        taken, dtype, bias = gathered(dy, route.token), self.tail.dtype, self.tail.bias
        results: Results = {"dy": store(taken, dtype, scratch=True)} if self._reads_z(gradients) else {}
        if gradients.wants(bias):
            results["bias"] = route.block_sums(taken * row(w), dtype)
        if bias is not None and gradients.wants(self.routing.weights):
            results["w"] = row_sum(taken * column(bias))
        (computed,) = grouped.launch(results)
        if "bias" in computed:
            gradients.add(bias, route.of_experts(computed["bias"]))
        return computed

    @property
    def _turns(self) -> Turns:
        return Turns(sum(op.name == "argument" for op in self.formula) // len(self.linears), self.tail.dtype)

    def _reads_z(self, gradients: Gradients) -> bool:
        return gradients.wants(self.input.x, self.routing, self.linears, self.tail.weight)

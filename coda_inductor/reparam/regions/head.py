"""A head whose scores are only reduced along the vocabulary."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor import tree
from coda_inductor.epilogue.derivative import gradients as derive
from coda_inductor.epilogue.language import Expr, apply, call, column_index, row, row_logsumexp, row_sum, store, tile
from coda_inductor.epilogue.program import Formula
from coda_inductor.epilogue.reference import value_of
from coda_inductor.operands import Held, Linear, precise, total
from coda_inductor.reparam.algebra import linears
from coda_inductor.reparam.algebra import norm as norms
from coda_inductor.reparam.algebra.backward import Backward, Slope
from coda_inductor.reparam.algebra.chunks import Chunked
from coda_inductor.reparam.algebra.linears import Linears
from coda_inductor.reparam.algebra.losses import LossTerms, Statistics
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.algebra.scaling import Scaling, as_scaling
from coda_inductor.reparam.regions.protocol import Recipe, Returned
from coda_inductor.reparam.runtime.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.runtime.layout import Layout
from coda_inductor.reparam.runtime.runner import Results, Runner
from coda_inductor.tree import record


@record
class LossHead(NamedTuple):
    """logits = r * ((h * gain) W^T), with each row's log-sum-exp kept in the epilogue; losses follow from row vectors

    The log-sum-exp is of the rounded logits, which the backward reads. That goes through the vocabulary in chunks: each
    slice of the weight's gradient is one whole GEMM, and only dn accumulates, in fp32. The norm's row sums
    come from dn: logits can share an offset so large that their rounding would swamp those of z * dz.
    """

    input: Input
    linear: Linear
    logits_formula: Formula | None
    scores_formula: Formula | None
    labels: Held
    """Once prepared, one for each row."""
    terms: LossTerms
    layout: Layout
    detached: bool = False
    """Whether the logits leave without a gradient."""

    def apply(self, runner: Runner) -> Returned:
        prepare = Preparation(self)
        region = self._replace(
            input=prepare.input(self.input, self.linear.dtype),
            linear=linears.prepared(self.linear, prepare),
            labels=None if self.labels is None else self.terms.spread(self.labels, self.layout.shape[:-1]),
        )
        logits, statistics = differentiate(runner, region)
        values = self.terms.read(statistics, self.labels, self.layout.shape[:-1], logits.shape[1])
        return Returned((self.layout.restore(logits), *values))

    def forward(self, runner: Runner, gradients: Gradients) -> Forward:
        dtype = self.linear.dtype
        input = norms.with_state(self.input, dtype)
        (z,) = Linears(runner, self.linear).forward(input)
        logits = apply(self.logits_formula, [z.round(dtype)]) if self.logits_formula else z
        scores = self._scores(logits.round(dtype))
        results: Results = {"logits": store(logits, dtype)}
        if self.logits_formula and not self._scaling and gradients.wants(self):
            results["z"] = store(z, dtype)
        if self.terms.need_logsumexp:
            results["logsumexp"] = row_logsumexp(scores)
        if self.terms.need_total:
            results["total"] = row_sum(scores)
        (computed,) = runner.launch(results)
        stored, picked = computed["logits"], None
        if self.labels is not None:
            # Inductor checks an index's range, but would count a negative one from the end.
            labels = torch.where(self.labels < 0, stored.shape[1], self.labels)
            picked = value_of(self.scores_formula, precise(stored.gather(1, labels[:, None])[:, 0]))
        statistics = Statistics(computed.get("logsumexp"), picked, computed.get("total"))
        saved = (norms.statistics(input), stored, computed.get("z"), statistics.logsumexp)
        differentiable = (None if self.detached else stored, *statistics)
        return Forward((stored, statistics), differentiable, saved)

    def backward(self, runner: Runner, gradients: Gradients, saved: Any, upstream: Any) -> None:
        d_logits, d_rows = upstream
        if not tree.tensors(upstream):
            return
        backward = Backward(runner, self.input._replace(state=saved[0]), gradients, late=True)
        chunked, x = Chunked(backward, self.linear), self.input.x
        # Starting from zeros makes the first chunk's program that of the middle ones.
        carried = precise(x.new_zeros(x.shape)) if len(chunked.spans) > 2 and backward.reaches_input else None
        for span in chunked.spans:
            d_weight, *others = chunked.through(span, functools.partial(self._slope, span, saved, d_logits, d_rows))
            if span is chunked.spans[-1]:
                backward.input_gradient(carried)
                break
            if backward.reaches_input:
                carried = backward.summed(torch.promote_types(self.linear.dtype, torch.float32), carried)
            d_rows = _delayed(d_rows, [d_weight, carried, *others])
        chunked.finish()

    def deferred(self) -> tuple[LossHead, Recipe]:
        curved = not self.detached and bool(self._scaling and self._scaling.curve)
        return self._replace(detached=True), Recipe(self.input, self.linear, self.logits_formula, curved)

    @property
    def _scaling(self) -> Scaling | None:
        """The logits' formula, if its backward needs only the logits."""
        return as_scaling(self.logits_formula, self.linear.dtype) if self.logits_formula else None

    def _scores(self, logits: Expr) -> Expr:
        return apply(self.scores_formula, [logits]) if self.scores_formula else logits

    def _slope(self, span: slice, saved: Any, d_logits: Tensor | None, d: Statistics, piece: Linear) -> Slope:
        _, stored, stored_z, logsumexp = saved
        logits = tile(stored[:, span])
        scores = self._scores(logits)
        shares = []
        if d.logsumexp is not None:
            shares.append(call("exp", scores - row(logsumexp)) * row(d.logsumexp))
        else:  # some operand must give the launch its width
            shares.append(call("where", call("lt", logits, logits), logits, 0.0))
        if d.picked is not None and self.labels is not None:
            label = row((self.labels - span.start).to(d.picked.dtype))
            shares.append(call("where", call("eq", column_index(), label), row(d.picked), 0.0))
        if d.total is not None:
            shares.append(row(d.total))
        (dy,) = derive(scores, total(shares), [logits])
        if d_logits is not None:
            dy = _where_read(d, dy) + tile(d_logits[:, span])
        if self.logits_formula and not self._scaling:
            z = tile(stored_z[:, span])
            (dz,) = derive(apply(self.logits_formula, [z]), dy, [z])
        else:
            dz = dy * (self._scaling or Scaling(1.0)).slope(logits)
        return Slope(piece, _where_read(d, dz) if d_logits is None else dz, None)


def _where_read(d: Statistics, slope: Expr) -> Expr:
    """Zero in the rows that no gradient reaches, whatever their logits hold."""
    if not (sizes := [call("abs", row(gradient)) for gradient in d if gradient is not None]):
        return slope
    return call("where", call("eq", total(sizes), 0.0), 0.0, slope)


def _delayed(d_rows: Statistics, earlier: list[Tensor | None]) -> Statistics:
    """The next chunk reads these, so it waits until all that reads this chunk is done, and only one is ever alive."""
    name = next((name for name, gradient in d_rows._asdict().items() if gradient is not None), None)
    if name is None:
        return d_rows
    return d_rows._replace(**{name: torch.ops.coda.after(getattr(d_rows, name), tree.tensors(tuple(earlier)))})

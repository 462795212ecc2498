"""A head whose scores are only reduced along the vocabulary."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.derivative import gradients as derive
from coda_inductor.epilogue.language import (
    Expr,
    apply,
    call,
    column_index,
    row,
    row_logsumexp,
    row_sum,
    store,
    tile,
)
from coda_inductor.epilogue.program import Formula
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam import norm as norms
from coda_inductor.reparam import tree
from coda_inductor.reparam.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.formulas import evaluate
from coda_inductor.reparam.launch import Results, launch
from coda_inductor.reparam.linear import Backward, Slope, accumulate, project, reread, total, weight_gradient
from coda_inductor.reparam.operands import Input, Layout, Linear, Returned, precise
from coda_inductor.reparam.preparation import Preparation
from coda_inductor.reparam.readers import Readers, Statistics
from coda_inductor.reparam.scaling import Scaling, as_scaling
from coda_inductor.reparam.slices import chunks


class Head(NamedTuple):
    """logits = r * ((h * gain) W^T), with each row's log-sum-exp kept in the epilogue; losses follow from row vectors

    The log-sum-exp is of the rounded logits, which the backward reads. That goes through the vocabulary in chunks: each
    slice of the weight's gradient is one whole GEMM, and only dn accumulates, in fp32. The norm's row sums
    come from dn: logits can share an offset so large that their rounding would swamp those of z * dz.
    """

    source: Input
    linear: Linear
    logits_formula: Formula | None
    scores_formula: Formula | None
    labels: Tensor | None
    """Once prepared, one for each row."""
    readers: Readers
    layout: Layout
    detached: bool
    """Whether the logits leave without a gradient."""

    def apply(self, target: Target) -> Returned:
        prepare = Preparation(self)
        region = self._replace(
            source=prepare.input(self.source, self.linear.dtype),
            linear=prepare.linear(self.linear),
            labels=None if self.labels is None else self.readers.spread(self.labels, self.layout.shape[:-1]),
        )
        logits, statistics = differentiate(target, region)
        values = self.readers.read(statistics, self.labels, self.layout.shape[:-1], logits.shape[1])
        return Returned((self.layout.restore(logits), *values))

    def forward(self, target: Target, gradients: Gradients) -> Forward:
        dtype = self.linear.dtype
        source = norms.hinted(self.source, dtype)
        (z,) = project(source, [self.linear])
        logits = apply(self.logits_formula, [z.round(dtype)]) if self.logits_formula else z
        scores = self._scores(logits.round(dtype))
        results: Results = {"logits": store(logits, dtype)}
        if self.logits_formula and not self._scaling and gradients.wants(self):
            results["z"] = store(z, dtype)
        if self.readers.need_logsumexp:
            results["logsumexp"] = row_logsumexp(scores)
        if self.readers.need_total:
            results["total"] = row_sum(scores)
        (computed,) = launch(target, results)
        stored, picked = computed["logits"], None
        if self.labels is not None:
            # Inductor checks an index's range, but would count a negative one from the end.
            labels = torch.where(self.labels < 0, stored.shape[1], self.labels)
            picked = evaluate(self.scores_formula, precise(stored.gather(1, labels[:, None])[:, 0]))
        statistics = Statistics(computed.get("logsumexp"), picked, computed.get("total"))
        saved = (norms.statistics(source), stored, computed.get("z"), statistics.logsumexp)
        differentiable = (None if self.detached else stored, *statistics)
        return Forward((stored, statistics), differentiable, saved, reread(source, gradients, self.linear))

    def backward(self, target: Target, gradients: Gradients, saved: Any, upstream: Any) -> None:
        d_logits, d_rows = upstream
        if not tree.tensors(upstream):
            return
        source, (weight, bias, _, dtype, *_) = self.source._replace(hints=saved[0]), self.linear
        backward = Backward(target, source, gradients, late=True)
        spans = chunks(weight.shape[0])
        n = norms.normalised(source, dtype) if gradients.wants(weight) else None
        d_weight = weight.new_empty(weight.shape) if n is not None and len(spans) > 1 else None
        # Starting from zeros makes the first chunk's program that of the middle ones.
        carried = precise(source.x.new_zeros(source.x.shape)) if len(spans) > 2 and backward.reaches_input else None
        d_bias, d_up = [], []
        for span in spans:
            piece = self._piece(span)
            pairs = zip(tree.leaves(self.linear), tree.leaves(piece), strict=True)
            own = Gradients(part for whole, part in pairs if gradients.wants(whole))
            terms, _ = backward.through([[self._slope(piece, span, saved, d_logits, d_rows)]], gradients=own)
            if d_weight is not None and n is not None:
                torch.ops.coda.matmul_into(d_weight, span.start, terms[0][1].t(), n)
            else:
                weight_gradient(gradients, self.linear, terms[0][1], n)
            low, up, *_ = piece.adapter or (None, None)
            d_bias.append(own.take(piece.bias))
            d_up.append(own.take(up))
            gradients.add(low, d_low := own.take(low))
            if span is spans[-1]:
                backward.input_gradient(terms, carried)
                break
            if backward.reaches_input:
                wide = torch.promote_types(dtype, torch.float32)
                carried = launch(target, {"dn": store(accumulate(terms, [carried]), wide)})[0]["dn"]
            d_rows = _delayed(d_rows, [d_weight, carried, d_up[-1], d_low])
        gradients.add(weight, d_weight)
        for whole, pieces in ((bias, d_bias), (self.linear.adapter and self.linear.adapter.weight, d_up)):
            if gradients.wants(whole):
                gradients.add(whole, torch.cat([piece for piece in pieces if piece is not None]))

    @property
    def slope_reads_logits(self) -> bool:
        """Whether the logits' own gradient needs them."""
        return not self.detached and bool(self._scaling and self._scaling.curve)

    @property
    def _scaling(self) -> Scaling | None:
        """The logits' formula, if its backward needs only the logits."""
        return as_scaling(self.logits_formula, self.linear.dtype) if self.logits_formula else None

    def _scores(self, logits: Expr) -> Expr:
        return apply(self.scores_formula, [logits]) if self.scores_formula else logits

    def _piece(self, span: slice) -> Linear:
        weight, bias, adapters, dtype, *_ = self.linear
        adapters = tuple(adapter._replace(weight=adapter.weight[span]) for adapter in adapters)
        return Linear(weight[span], None if bias is None else bias[span], adapters, dtype)

    def _slope(self, piece: Linear, span: slice, saved: Any, d_logits: Tensor | None, d: Statistics) -> Slope:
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

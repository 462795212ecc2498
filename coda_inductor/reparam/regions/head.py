"""A head whose scores are only reduced along the vocabulary."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.epilogue.derivative import gradients as derive
from coda_inductor.epilogue.language import (
    Expr,
    apply,
    call,
    column_index,
    gathered,
    row,
    row_logsumexp,
    row_sum,
    store,
    tile,
)
from coda_inductor.epilogue.program import Formula
from coda_inductor.epilogue.reference import value_of
from coda_inductor.operands import Held, Linear, precise, total
from coda_inductor.reparam.algebra import linears
from coda_inductor.reparam.algebra import norm as norms
from coda_inductor.reparam.algebra.backward import Backward, Slope
from coda_inductor.reparam.algebra.branches import Shares
from coda_inductor.reparam.algebra.chunks import Chunked, chunks
from coda_inductor.reparam.algebra.linears import Linears
from coda_inductor.reparam.algebra.losses import LossTerms, Statistics
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.algebra.scaling import Scaling, as_scaling
from coda_inductor.reparam.regions.protocol import Recipe, Returned
from coda_inductor.reparam.runtime.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.runtime.layout import Layout, restored
from coda_inductor.reparam.runtime.order import Order
from coda_inductor.reparam.runtime.runner import Results, Runner
from coda_inductor.reparam.runtime.skipped import watched
from coda_inductor.tree import record

Load = Callable[[Tensor], Expr]

_LAZY_CHUNKS = 4
"""The fewest, or a small vocabulary's gradient would be the very tensor that lazy logits avoid."""
_OUT_OF_RANGE = "index out of bounds: a label is outside the vocabulary"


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
    per_row: tuple[Any, ...] = ()
    """Each `PerRow` that the scores read, or once prepared its vector."""
    normed: Layout | None = None
    """Given if the norm's result has other readers."""
    detached: bool = False
    """Whether the logits leave without a gradient."""
    lazy: bool = False
    """Whether they are never stored. The backward then computes each chunk again, and a stand-in has their shape."""
    live: Tensor | None = None
    """Which rows to compute, if not all. The others' logits are zero."""

    def apply(self, runner: Runner) -> Returned:
        prepare, shape = Preparation(self), self.layout.shape[:-1]
        region = self._replace(
            input=prepare.input(self.input, self.linear.dtype),
            linear=linears.prepared(self.linear, prepare),
            labels=None if self.labels is None else self.terms.spread(self.labels, shape),
            per_row=tuple(self.terms.vector(operand, shape, self.input.x.device) for operand in self.per_row),
            live=self.terms.counted(self.labels, shape, self.input.x.device) if self.lazy else self.live,
        )
        if self.lazy and runner.target.skips:
            order = Order.live_first(region.live)
            logits, *by_row = differentiate(runner, region._with_rows(order.sort))
            statistics, n = tree.replace(tuple(by_row), Tensor, order.unsort)
        else:
            logits, statistics, n = differentiate(runner, region)
        values = (*self.terms.read(statistics, self.labels, shape, region.linear.width), *restored(self.normed, n))
        if logits is None:
            return Returned((self.input.x.new_zeros((), dtype=self.layout.dtype).expand(self.layout.shape), *values))
        return Returned((self.layout.restore(logits if self.live is None else watched(logits, self.live)), *values))

    def forward(self, runner: Runner, gradients: Gradients) -> Forward:
        dtype, runner = self.linear.dtype, runner.where_nonzero(tree.tensors(self.live))
        input = norms.with_state(self.input, dtype)
        z, logits = self._logits(runner, input, self.linear)
        scores = self._scores(logits.round(dtype))
        results: Results = {}
        if not self.lazy:
            kept = logits if self.live is None else call("where", call("eq", row(self.live.float()), 0.0), 0.0, logits)
            results["logits"] = store(kept, dtype)
            if self.logits_formula and not self._scaling and gradients.wants(self):
                results["z"] = store(z, dtype)
        elif self.labels is not None:
            private.assert_later(((self.labels >= 0) & (self.labels < self.linear.width)).all(), _OUT_OF_RANGE)
            results["picked"] = row_sum(call("where", self._is_label(0), scores, 0.0))
        if self.terms.need_logsumexp:
            results["logsumexp"] = row_logsumexp(scores)
        if self.terms.need_total:
            results["total"] = row_sum(scores)
        (computed,) = runner.launch(results)
        stored, picked = computed.get("logits"), computed.get("picked")
        if self.labels is not None and stored is not None:
            # Inductor checks an index's range, but would count a negative one from the end.
            labels = torch.where(self.labels < 0, stored.shape[1], self.labels)
            picked = value_of(self.scores_formula, precise(stored.gather(1, labels[:, None])[:, 0]), *self.per_row)
        negentropy = None
        if self.terms.need_negentropy:  # It needs the whole log-sum-exp, and so a launch of its own.
            log_p = (scores if stored is None else self._scores(tile(stored))) - row(computed["logsumexp"])
            negentropy = runner.one(row_sum(call("exp", log_p) * log_p))
        statistics = Statistics(computed.get("logsumexp"), picked, computed.get("total"), negentropy)
        read = statistics._replace(picked=None, total=None)
        saved = (input.state if self.lazy else norms.statistics(input), stored, computed.get("z"), read)
        n = self.normed and norms.normalised(input, self.normed.dtype)
        wanted = gradients.wants(input.x, input.norm)
        differentiable = (None if self.detached else stored, *statistics, n if wanted else None)
        return Forward((stored, statistics, n), differentiable, saved)

    def backward(self, runner: Runner, gradients: Gradients, saved: Any, upstream: Any) -> None:
        d_logits, d_rows, carried = upstream
        if not tree.tensors(upstream):
            return
        backward = Backward(runner, self.input._replace(state=saved[0]), gradients, late=True)
        only_labels = d_logits is None and carried is None and not (self.lazy or self.per_row or self.linear.adapters)
        if only_labels and runner.blocks is not None and len(chunks(self.linear.width, self.input.x.shape[0])) > 1:
            return self._on_live_rows(backward, saved, d_rows)
        return self._by_chunks(backward, saved, upstream, tile)

    def _on_live_rows(self, backward: Backward, saved: Any, d_rows: Statistics) -> None:
        """Labels may be scattered, as a masked model's are, so the rows that have a gradient are moved together."""
        (_, *stored, statistics), gradients, dtype = saved, backward.gradients, self.linear.dtype
        live = functools.reduce(torch.logical_or, (gradient != 0 for gradient in tree.tensors(d_rows)))
        order = Order.live_first(live)
        live, n = order.sort(live), order.sort(norms.normalised(backward.input, dtype).to(dtype))
        n = n.where(live[:, None], 0.0)
        labels, statistics, d_rows = tree.replace((self.labels, statistics, d_rows), Tensor, order.sort)
        own = Gradients([x for x in tree.tensors(self.linear) if gradients.wants(x)] + [n] * backward.reaches_input)
        inner = Backward(backward.runner.where_nonzero([live]), Input(n), own)
        load = functools.partial(gathered, rows=order.origin)
        region = self._replace(input=inner.input, labels=labels)
        region._by_chunks(inner, (None, *stored, statistics), (None, d_rows, None), load)
        for operand in tree.tensors(self.linear):
            gradients.add(operand, own.take(operand))
        if (dn := own.take(n)) is not None and self.input.norm is None:
            gradients.add(self.input.x, order.unsort(dn))
        elif dn is not None:
            backward.finish(order.unsort(dn))

    def _by_chunks(self, backward: Backward, saved: Any, upstream: Any, load: Load) -> None:
        """`load` reads a slice of the stored logits."""
        d_logits, d_rows, carried = upstream
        chunked, x = Chunked(backward, self.linear, _LAZY_CHUNKS if self.lazy else 1), self.input.x
        # Starting from zeros makes the first chunk's program that of the middle ones.
        if carried is None and len(chunked.spans) > 2 and backward.reaches_input:
            carried = precise(x.new_zeros(x.shape))
        for span in chunked.spans:
            slope = functools.partial(self._slope, backward, span, saved, d_logits, d_rows, load)
            d_weight, *others = chunked.through(span, slope)
            if span is chunked.spans[-1]:
                backward.input_gradient(carried)
                break
            if backward.reaches_input:
                carried = backward.summed(torch.promote_types(self.linear.dtype, torch.float32), carried)
            d_rows = _delayed(d_rows, [d_weight, carried, *others])
        chunked.finish()

    def deferred(self, *, lazy: bool = False) -> tuple[LossHead, Recipe]:
        curved = not self.detached and bool(self._scaling and self._scaling.curve)
        return self._replace(detached=True, lazy=lazy), Recipe(self.input, self.linear, self.logits_formula, curved)

    def _with_rows(self, function: Callable[[Tensor], Tensor]) -> LossHead:
        x, state = tree.replace((self.input.x, self.input.state), Tensor, function)
        own = {name: tree.replace(getattr(self, name), Tensor, function) for name in ("labels", "live", "per_row")}
        linear = linears.with_rows(self.linear, function)
        return self._replace(input=self.input._replace(x=x, state=state), linear=linear, **own)

    def _logits(self, runner: Runner, input: Input, linear: Linear) -> tuple[Expr, Expr]:
        """The layer's result, and the logits before they are rounded."""
        (z,) = Linears(runner, linear).forward(norms.with_result(input, linear.dtype, None)[0])
        return z, apply(self.logits_formula, [z.round(linear.dtype)]) if self.logits_formula else z

    def _is_label(self, start: int) -> Expr:
        return call("eq", column_index(), row((self.labels - start).float()))

    @property
    def _scaling(self) -> Scaling | None:
        """The logits' formula, if its backward needs only the logits."""
        return as_scaling(self.logits_formula, self.linear.dtype) if self.logits_formula else None

    def _scores(self, logits: Expr, loads: Sequence[Expr] = ()) -> Expr:
        return (
            apply(self.scores_formula, [logits, *(loads or map(row, self.per_row))]) if self.scores_formula else logits
        )

    def _slope(
        self, backward: Backward, span: slice, saved: Any, d_logits: Any, d: Statistics, load: Load, piece: Linear
    ) -> tuple[Slope, Shares]:
        _, stored, stored_z, statistics = saved
        if self.lazy:
            z, logits = (x.round(piece.dtype) for x in self._logits(backward.runner, backward.input, piece))
        else:
            logits = load(stored[:, span])
            z = logits if stored_z is None else load(stored_z[:, span])
        loads = [row(vector) for vector in self.per_row]
        scores, shares = self._scores(logits, loads), []
        if d.logsumexp is not None or d.negentropy is not None:
            log_p = scores - row(statistics.logsumexp)
            factors = [] if d.logsumexp is None else [row(d.logsumexp)]
            factors += [] if d.negentropy is None else [(log_p - row(statistics.negentropy)) * row(d.negentropy)]
            shares.append(call("exp", log_p) * total(factors))
        else:  # some operand must give the launch its width
            shares.append(call("where", call("lt", logits, logits), logits, 0.0))
        if d.picked is not None and self.labels is not None:
            shares.append(call("where", self._is_label(span.start), row(d.picked), 0.0))
        if d.total is not None:
            shares.append(row(d.total))
        dy, *d_loads = derive(scores, total(shares), [logits, *loads])
        if d_logits is not None:
            dy = _where_read(d, dy) + tile(d_logits[:, span])
        if self.logits_formula and not self._scaling:
            (dz,) = derive(apply(self.logits_formula, [z]), dy, [z])
        else:
            dz = dy * (self._scaling or Scaling(1.0)).slope(logits)
        own = [(vector, row_sum(_where_read(d, share))) for vector, share in zip(self.per_row, d_loads, strict=True)]
        return Slope(piece, _where_read(d, dz) if d_logits is None else dz, None), own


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

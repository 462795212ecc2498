"""Attention under a classified mask: one main call, a second one for right padding, and the queries with no key."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from coda_inductor.attention.form import Form
from coda_inductor.attention.kernels import blockwise, choice, flash4, tokens
from coda_inductor.attention.kernels.problem import Problem, Result, flat, is_capturing
from coda_inductor.attention.masks import Mask
from coda_inductor.attention.structure import Keyless, Route

served: Counter[str] = Counter()
"""How many forward calls each route has served in this process."""

STATE = 6
"""Two numbers for the dropout of each call: the main one, the padded queries', and that of the queries with no key."""
_SILENT = 1e30
"""As a query's log-sum-exp, this makes all its weights zero, so that it adds nothing to any gradient."""


def _forward(problem: Problem) -> Result | None:
    return choice.run(problem, lambda kernel: kernel.forward(problem))


def _backward(problem: Problem, *results: Tensor) -> Sequence[Tensor] | None:
    return choice.run(problem, lambda kernel: kernel.backward(problem, *results))


def _on_its_way(value: Tensor) -> Callable[[], Tensor]:
    """Starts to copy `value` to the host. The GPU stays busy with what is launched before the result is asked for."""
    copy, arrival = value.to("cpu", non_blocking=True), torch.cuda.Event() if value.is_cuda else None
    if arrival is not None:
        arrival.record(torch.cuda.current_stream(value.device))

    def arrived() -> Tensor:
        if arrival is not None:
            arrival.synchronize()
        return copy

    return arrived


def _rows(chosen: Tensor, device: torch.device) -> blockwise.Rows:
    return [(batch, row.nonzero()[:, 0].to(device)) for batch, row in enumerate(chosen) if row.any()]


class Attention:
    """One call. Its forward and its backward each make one of these, and come to the same route."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, form: Form, state: Tensor) -> None:
        header, keyless = mask.header, mask.keyless(form.fill)
        self.mask, self.state = mask, state
        self.whole = Problem(q, k, v, form, state[:2], header.scores, bool(header.cudnn))
        self.mended = keyless if form.spelled and not form.sinks else Keyless.NONE
        """The queries with no key, if they give more than the zero that kernels give them."""
        self._as_given = not form.spelled and (keyless > Keyless.VOID or bool(header.sunk))
        self._exact = form.spelled and bool(header.sunk or (self.mended and is_capturing(q)))
        self._biased = bool(header.real or form.learned)
        self._structured = header.route is not Route.DENSE and not (self._biased or self._as_given or self._exact)

    def forward(self) -> Result:
        header, (q, _, v, form) = self.mask.header, self.whole[:4]
        if (result := self._structured_forward() if self._structured else None) is None:
            served["bias" if self._biased else "dense"] += 1
            dense = self.dense()
            result = _forward(dense)
            assert result is not None
            if self._is_whole(dense):
                return result
            if header.keyless:
                keyless = self.mask.keyless_queries(q)
                result[0].masked_fill_(keyless[:, :, None, None], 0)
                result[1].masked_fill_(keyless, _SILENT)
        out = result[0]
        if self.mended is Keyless.LEVEL and not form.dropout:
            mean = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], 2)
            torch.where(self.mask.keyless_queries(q)[:, :, None, None], mean, out, out=out)
        elif self.mended:
            problem, rows = self.dense()._replace(state=self.state[4:]), self.mask.keyless_queries(q).cpu()
            blockwise.forward(problem, blockwise.generator(problem, fresh=True), _rows(rows, q.device), out)
        return result

    def backward(self, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
        """Padded queries and those with no key seldom reach the loss, and are skipped if their gradient is zero."""
        q, _, _, form = self.whole[:4]
        if self.mended and not is_capturing(q):  # NaN spreads from a void one, and dropout draws for all.
            skipped = self.mended is not Keyless.VOID and not form.dropout
            keyless = _on_its_way(self.mask.keyless_queries(q) & (grad.flatten(2).any(-1) if skipped else True))
        gradients = self._structured_backward(grad, out, lse) if self._structured else None
        if gradients is None:
            dense = self.dense()
            gradients = _backward(dense, grad, out, lse)
            assert gradients is not None
            if self._is_whole(dense):
                return gradients
        if self.mended and (rows := _rows(keyless(), q.device)):
            problem = self.dense()._replace(state=self.state[4:])
            more = blockwise.backward(problem, grad, out, None, blockwise.generator(problem, fresh=False), rows)
            return [x.add_(y) for x, y in zip(gradients, more, strict=True)]
        return gradients

    def dense(self) -> Problem:
        dense, form = self.mask.dense(self.whole.q, self.whole.k, self.whole.form)
        return self.whole._replace(form=form, dense=dense._replace(as_given=self._as_given, exact=self._exact))

    def _is_whole(self, dense: Problem) -> bool:
        """Whether its kernel has dealt with the queries that have no key."""
        return self._as_given or next(choice.takers(dense)) is blockwise.KERNEL

    def main(self) -> Problem:
        """A batch that is mostly real is plain causal, unless a kernel is as fast on segments."""
        header = self.mask.header
        problem = self.whole._replace(causal=header.route in (Route.CAUSAL, Route.SEGMENTS))
        if not header.main.bounds:
            return problem
        segmented = problem._replace(segments=self.mask.main(), scores=header.scores - header.in_place.scores)
        plain = header.route is Route.CAUSAL and next(choice.takers(segmented), None) is not flash4.KERNEL
        return problem if plain else segmented

    def _padding(self, flag: Tensor | None = None) -> Problem:
        q, segments = self.mask.gather(self.whole.q, flag), self.mask.padding(flag)
        return self.whole._replace(
            q=q, state=self.state[2:4], scores=self.mask.header.padding.scores, segments=segments
        )

    def _structured_forward(self) -> Result | None:
        mask, header, main = self.mask, self.mask.header, self.main()
        if (result := _forward(main)) is None:
            return None
        if header.padded:
            own = mask.padding_in_place() if header.in_place.bounds else None
            if not (own and _forward(self.whole._replace(scores=header.in_place.scores, segments=own, into=result))):
                if (part := _forward(self._padding())) is None:
                    return None
                mask.scatter(part[0], result[0])
                mask.scatter_lse(part[1], result[1])
        route = Route.SEGMENTS if main.segments and main.causal else header.route
        served[route.name.lower() + "+padding" * bool(header.padded)] += 1
        return result

    def _structured_backward(self, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor] | None:
        mask, main = self.mask, self.main()
        if mask.header.trailing and main.segments and (grad.is_cuda or not main.form.dropout):
            # Only FlashAttention draws a score's dropout from its place alone.
            main = main._replace(segments=main.segments._replace(query_bounds=mask.reached(grad)))
        silenced = mask.header.padded and main.segments is None
        main_lse = lse.flatten(1).index_fill(1, mask.padded, _SILENT).view(lse.shape) if silenced else lse
        gradients = _backward(main, grad, out, main_lse)
        if gradients is None or not mask.header.padded:
            return gradients
        reached = tokens.any_nonzero(flat(grad), mask.padded)
        results = mask.gather(grad, reached), mask.gather(out, reached), mask.gather_lse(lse)
        if (part := _backward(self._padding(reached), *results)) is None:
            return None
        mask.scatter(part[0], gradients[0], reached)
        for more, gradient in zip(part[1:], gradients[1:], strict=True):
            tokens.move(flat(more), None, flat(gradient), None, reached)
        return gradients

"""Attention by its definition, for a block of queries at a time. It takes anything, in memory linear in the length."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.attention.form import HIDDEN
from coda_inductor.attention.kernels.dense import Dense
from coda_inductor.attention.kernels.problem import Kernel, Problem, Result
from coda_inductor.operands import precise

_BLOCK_SCORES = 2**26

Rows = Iterable[tuple[int, Tensor]]
"""Sequences of the batch, each with some of its queries."""


class _Block(NamedTuple):
    """Its matrices are [heads, queries, keys]."""

    batch: int
    rows: Tensor
    mask: Dense
    weights: Tensor
    lse: Tensor
    kept: Any
    """What dropout multiplies by."""
    slope: Any
    """Of the scores that the softmax sees, by q @ k.T."""


def generator(problem: Problem, *, fresh: bool) -> torch.Generator | None:
    """For its dropout. A `fresh` one draws its seed, and leaves it in the problem's state."""
    if not problem.form.dropout:
        return None
    if fresh:
        problem.state.random_()
    return torch.Generator(problem.q.device).manual_seed(int(problem.state[0]))


def _blocks(problem: Problem, rows: Rows | None, random: torch.Generator | None) -> Iterator[_Block]:
    q, k, form, dense = problem.q, problem.k, problem.form, problem.dense
    assert dense is not None
    rows = ((batch, torch.arange(q.shape[1], device=q.device)) for batch in range(q.shape[0])) if rows is None else rows
    for batch, queries in rows:
        for some in queries.split(max(1, _BLOCK_SCORES // (q.shape[2] * k.shape[1]))):
            scores = _grouped(_by_head(q[batch, some]), _by_head(k[batch]).mT) * form.scale
            slope: Any = form.scale
            if form.cap:
                curve = torch.tanh(scores / form.cap)
                scores, slope = curve * form.cap, (1 - curve * curve) * form.scale
            mask = dense.of(batch, some)
            keep = mask.keep(k.shape[1])
            if mask.fill.replaces:
                scores = scores.where(keep[0], 0.0)
            scores = scores + mask.fill.added(keep, mask.biases, scores.dtype)[0]
            sunk = scores.amax(-1, keepdim=True) <= HIDDEN / 2  # There the model's rounding decides the weights.
            scores = scores.to(getattr(torch, form.rounding)).to(scores.dtype).where(sunk, scores)
            lse, weights = scores.logsumexp(-1, keepdim=True), scores.softmax(-1)
            weights = weights.masked_fill(lse == -torch.inf, 0.0) if form.zero_without_keys else weights
            kept = torch.empty_like(weights).bernoulli_(1 - form.dropout, generator=random) if form.dropout else 1.0
            yield _Block(batch, some, mask, weights, lse, kept / (1 - form.dropout), slope)


def _by_head(x: Tensor) -> Tensor:
    return precise(x).transpose(0, 1)


def _grouped(x: Tensor, shared: Tensor) -> Tensor:
    """``x @ shared``, where each head of `shared` serves a group of those of `x`."""
    return (x.reshape(len(shared), -1, x.shape[2]) @ shared).view(*x.shape[:2], -1)


def _summed(x: Tensor, y: Tensor, groups: int) -> Tensor:
    """``x.T @ y`` over each group of heads, as [keys, groups, head size]."""
    return (x.reshape(groups, -1, x.shape[2]).mT @ y.reshape(groups, -1, y.shape[2])).transpose(0, 1)


def forward(problem: Problem, random: torch.Generator | None, rows: Rows | None = None, out: Any = None) -> Result:
    """With `rows`, it writes only those into `out`."""
    q, v = problem.q, problem.v
    out = q.new_empty(*q.shape[:3], v.shape[3]) if out is None else out
    lse = precise(q.new_empty(q.shape[2], *q.shape[:2]))
    with private.without_autocast():
        for batch, some, _, weights, own, kept, _ in _blocks(problem, rows, random):
            out[batch, some] = _grouped(weights * kept, _by_head(v[batch])).transpose(0, 1).to(out.dtype)
            lse[:, batch, some] = own[..., 0]
    return out, lse


def backward(
    problem: Problem,
    grad: Tensor,
    out: Tensor,
    lse: Tensor | None,
    random: torch.Generator | None,
    rows: Rows | None = None,
) -> Sequence[Tensor]:
    """An `lse` above the queries' own, as a sink makes it, scales their weights down."""
    q, k, v, form = problem[:4]
    assert problem.dense is not None
    operands = [q, k, v, *(problem.dense.biases[i] for i in form.learned)]
    dq, dk, dv, *d_biases = gradients = [precise(x.new_zeros(x.shape)) for x in operands]
    with private.without_autocast():
        for batch, some, mask, weights, own, kept, slope in _blocks(problem, rows, random):
            if lse is not None:
                weights = weights * (own - lse[:, batch, some, None]).exp().nan_to_num(1.0)
            dy, y = _by_head(grad[batch, some]), _by_head(out[batch, some])
            d_scores = weights * (_grouped(dy, _by_head(v[batch]).mT) * kept - (dy * y).sum(-1, keepdim=True))
            d_products = (d_scores.where(mask.keep(k.shape[1])[0], 0.0) if mask.fill.replaces else d_scores) * slope
            dq[batch, some] = _grouped(d_products, _by_head(k[batch])).transpose(0, 1)
            dk[batch] += _summed(d_products, _by_head(q[batch, some]), k.shape[2])
            dv[batch] += _summed(weights * kept, dy, k.shape[2])
            for whole, share in zip(d_biases, mask.bias_gradients(d_scores[None], form.learned), strict=True):
                places = some if whole.shape[2] > 1 else some.new_zeros(1)
                whole[min(batch, len(whole) - 1)].index_add_(1, places, share[0].to(whole.dtype))
    return [gradient.to(x.dtype) for gradient, x in zip(gradients, operands, strict=True)]


KERNEL = Kernel(
    "blockwise",
    lambda problem: problem.dense is not None,
    lambda problem: forward(problem, generator(problem, fresh=True)),
    lambda problem, grad, out, lse: backward(problem, grad, out, lse, generator(problem, fresh=False)),
)

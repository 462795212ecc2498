"""Attention as models spell it out, on [batch, length, heads, head size] and a boolean mask for all heads."""

import math

import torch
import torch.nn.functional as F
from mask_cases import repeat

SCALE, CAP = 0.7, 2.0


def lowest(x):
    return torch.finfo(x.dtype).min


def additive(mask, like, fill=None):
    return torch.where(
        mask, torch.zeros((), dtype=like.dtype, device=like.device), lowest(like) if fill is None else fill
    )


def heads(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return q, repeat(k, q.shape[1] // k.shape[1]), repeat(v, q.shape[1] // k.shape[1])


def around(steps):
    """An attention that takes these `steps` from its products to its weights."""

    def attention(q, k, v, mask, *more):
        q, k, v = heads(q, k, v)
        weights = steps(torch.matmul(q, k.transpose(2, 3)), mask, *more)
        return torch.matmul(weights.to(v.dtype), v).transpose(1, 2).contiguous()

    return attention


def wide(x):
    return torch.promote_types(x.dtype, torch.float32)


def sunk(scores, sinks, first=False):
    column = sinks.reshape(1, -1, 1, 1).expand(scores.shape[0], -1, scores.shape[2], -1)
    both = torch.cat([column, scores] if first else [scores, column], dim=-1)
    weights = F.softmax(both - both.max(dim=-1, keepdim=True).values, dim=-1, dtype=both.dtype)
    return weights[..., 1:] if first else weights[..., :-1]


def capped(scores):
    return torch.tanh(scores * SCALE / CAP) * CAP


def slopes(scores):
    """ALiBi, as a bias for each head and key."""
    slope = torch.arange(1, scores.shape[1] + 1, device=scores.device)[:, None, None] / 8
    return (slope * torch.arange(-scores.shape[3], 0, device=scores.device)).to(scores.dtype)


def in_place(scores, mask):
    scores *= SCALE
    return scores.masked_fill_(~mask, lowest(scores)).softmax(-1)


def batched(q, k, v, mask):
    batch, queries, count, _ = q.shape
    q, k, v = (x.reshape(batch * count, -1, x.shape[3]) for x in heads(q, k, v))
    scores = torch.bmm(q * SCALE, k.transpose(1, 2)).view(batch, count, queries, -1) + additive(mask, q)
    out = torch.bmm(scores.view(batch * count, queries, -1).softmax(-1), v)
    return out.view(batch, count, queries, -1).permute(0, 2, 1, 3).reshape(batch, queries, count, -1)


def with_an_addend(q, k, v, mask):
    batch, queries, count, _ = q.shape
    q, k, v = (x.reshape(batch * count, -1, x.shape[3]) for x in heads(q, k, v))
    bias = slopes(q.new_empty(0, count, 1, k.shape[1])).repeat(batch, 1, 1)
    scores = bias.baddbmm(batch1=q, batch2=k.mT, beta=0.5, alpha=SCALE).view(batch, count, queries, -1)
    weights = F.softmax(scores + additive(mask, q), dim=-1, dtype=wide(q)).to(q.dtype)
    return torch.bmm(weights.view(batch * count, queries, -1), v).view(batch, count, queries, -1).transpose(1, 2)


def by_einsum(q, k, v, mask):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k * SCALE) + additive(mask, q)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def by_groups(q, k, v, mask):
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (k.shape[2], -1)), k) / math.sqrt(q.shape[3])
    weights = torch.softmax(scores.masked_fill(~mask[:, None], lowest(q)), dim=-1)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, v).flatten(2, 3)


def by_broadcast(q, k, v, mask):
    q, k, v = q.transpose(1, 2).unflatten(1, (k.shape[2], -1)), *(x.transpose(1, 2)[:, :, None] for x in (k, v))
    return ((q @ k.mT + additive(mask, q)[:, None]).softmax(-1) @ v).flatten(1, 2).transpose(1, 2)


def keys_first(q, k, v, mask):
    q, k, v = heads(q, k, v)
    return (v.mT @ (k @ q.mT + additive(mask, q).mT).softmax(-2)).permute(0, 3, 1, 2)


def with_an_ellipsis(q, k, v, mask):
    q, k, v = heads(q, k, v)
    weights = torch.where(mask, torch.einsum("...id,...jd->...ij", q, k), -1e30).softmax(3)
    return torch.einsum("...ij,...jd->...id", weights, v).transpose(1, 2)


SPELLINGS = {
    "added": around(lambda s, m: F.softmax(s * SCALE + additive(m, s), dim=-1, dtype=wide(s))),
    "added-first": around(lambda s, m: torch.softmax(additive(m, s) + s / 2, -1)),
    "added-then-scaled": around(lambda s, m: ((s + additive(m, s)) / 4).softmax(-1)),
    "added-by-value": around(lambda s, m: (s + (1.0 - m.to(s.dtype)) * lowest(s)).softmax(-1)),
    "subtracted": around(lambda s, m: (s - (~m).to(s.dtype) * 1e4).softmax(-1)),
    "added-mildly": around(lambda s, m: (s + additive(m, s, -1e4)).softmax(-1)),
    "filled": around(lambda s, m: (SCALE * s).masked_fill(m == 0, lowest(s)).to(wide(s)).softmax(-1)),
    "filled-in-place": around(in_place),
    "filled-twice": around(lambda s, m: s.masked_fill(~m, -3e4).masked_fill(~m[:, :, -1:], -3e4).softmax(-1)),
    "filled-then-added": around(
        lambda s, m: (s.where(m | m.mT.all(), lowest(s)) + additive(m[:, :, -1:], s)).softmax(-1)
    ),
    "selected": around(lambda s, m: torch.where(~m, torch.full((), lowest(s), dtype=s.dtype), s).softmax(-1)),
    "shifted": around(lambda s, m: ((t := s + additive(m, s)) - t.amax(-1, keepdim=True).detach()).softmax(-1)),
    "capped": around(lambda s, m: (capped(s) + additive(m, s)).softmax(-1)),
    "capped-and-filled": around(lambda s, m: capped(s).masked_fill(~m, lowest(s)).softmax(-1)),
    "alibi": around(lambda s, m: (s + slopes(s)).masked_fill(~m, lowest(s)).softmax(-1)),
    "alibi-in-the-mask": around(lambda s, m: (s + (slopes(s) + additive(m, s))).softmax(-1)),
    "bmm": batched,
    "baddbmm": with_an_addend,
    "einsum": by_einsum,
    "einsum-by-groups": by_groups,
    "einsum-with-an-ellipsis": with_an_ellipsis,
    "broadcast-groups": by_broadcast,
    "keys-first": keys_first,
}
"""A query with no key gives a finite result in each."""

WITH_SINKS = {
    "last": around(lambda s, m, sinks: sunk(s * SCALE + additive(m, s), sinks)),
    "first": around(lambda s, m, sinks: sunk(s.masked_fill(~m, -math.inf), sinks, first=True)),
    "capped": around(lambda s, m, sinks: sunk(capped(s) + additive(m, s), sinks)),
    "alibi": around(lambda s, m, sinks: sunk(s + slopes(s) + additive(m, s), sinks)),
}

WITH_A_LEARNED_BIAS = {
    "before-the-mask": around(lambda s, m, bias: (s + bias + additive(m, s)).softmax(-1)),
    "before-a-fill": around(lambda s, m, bias: (s + bias * 2).masked_fill(~m, lowest(s)).softmax(-1)),
    "inside-the-mask": around(lambda s, m, bias: (s + torch.where(m, bias, lowest(s))).softmax(-1)),
    "after-a-cap": around(lambda s, m, bias: (capped(s) + (bias + additive(m, s))).softmax(-1)),
}


def differentiated(function, tensors, *, mask, grad=None):
    """The result, and the gradients of q, k, v and whatever follows them."""
    out = function(*tensors[:3], mask, *tensors[3:])
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16() if grad is None else grad
    return out, *torch.autograd.grad(out, tensors, grad.to(out))

"""The functions that the rewrite puts into a graph. Heads are [batch, heads, length, head size] tensors.

A mask arrives as its terms, each a tuple of `terms.Term`'s fields, and a `Fill`.
"""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from coda_inductor import torch_private as private
from coda_inductor.attention import ops as ops  # Importing it defines the ops.
from coda_inductor.attention.axes import in_heads
from coda_inductor.attention.form import Fill, Form
from coda_inductor.attention.kernels.cuda import cudnn_gives_nan
from coda_inductor.attention.masks import PARTS
from coda_inductor.attention.structure import measures
from coda_inductor.operands import precise

_OTHERS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_OWN: Any = ("", [], [])
"""In place of the recipe, sizes and inputs by which layers share a classification."""


def term(x: Tensor, axes: Any, factor: float, dtype: torch.dtype) -> Tensor:
    """As [batch, heads, queries, keys]. A boolean one is then true where a key is seen."""
    x = in_heads(x, *axes)
    x = x[:, :1] if not x.requires_grad and isinstance(x.stride(1), int) and not x.stride(1) else x
    return (~x if factor < 0 else x) if x.dtype == torch.bool else (x if factor == 1 else x * factor).to(dtype)


def _keep(keeps: Sequence[Any], biases: Sequence[Tensor]) -> Tensor:
    """[batch, queries, keys]"""
    if not keeps:
        return biases[0].new_ones(1, 1, biases[0].shape[3], dtype=torch.bool)
    return functools.reduce(torch.logical_and, (term(*each)[:, 0] for each in keeps))


def _measured(masks: Sequence[Any], grids: Sequence[int]) -> tuple[list[Tensor], list[Tensor], list[int]]:
    keeps, measured, whole = [], [], []
    for i, (own_keeps, own_biases, fill, may_be_dense) in enumerate(masks):
        biases = [term(*each).detach() for each in own_biases]
        keep = _keep(own_keeps, biases)
        keeps.append(keep if may_be_dense else keep.new_empty(1, 1, 0))
        measured.append(measures(keep, biases, Fill(*fill)))
        whole += [*grids[2 * i : 2 * i + 2], keep.shape[2]]
    return keeps, measured, whole


def _parts(buffers: Sequence[Tensor], *lasts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    count, ends = PARTS - 1, enumerate(zip(*lasts, strict=True))
    return tuple(part for i, last in ends for part in (*buffers[i * count : (i + 1) * count], *last))


def classify(
    masks: Sequence[Any], grids: Sequence[int], name: str, sizes: Sequence[int], advises: bool, source: Any = _OWN
) -> tuple[Tensor, ...]:
    """The `PARTS` of each mask, which is its keeps, its biases, its fill and whether it may be dense. See `ops`."""
    keeps, measured, whole = _measured(masks, grids)
    return _parts(torch.ops.coda.classify(keeps, measured, whole, name, sizes, advises, *source), measured)


def classify_live(
    masks: Sequence[Any], read: Tensor, keyless_read: Sequence[bool], source: Any = _OWN
) -> tuple[Tensor, ...]:
    """One more part of each mask, and then the two lists of rows. `read` is [batch, length]."""
    keeps, measured, whole = _measured(masks, [*read.shape] * len(masks))
    *buffers, index, place = torch.ops.coda.classify_live(keeps, measured, whole, read, list(keyless_read), *source)
    return *_parts(buffers, measured, buffers[-len(masks) :]), index, place


def copy_heads(x: Tensor) -> Tensor:
    """Keys or values that no later write can reach, laid out as the kernels read them."""
    return torch.ops.coda.copy(x.transpose(1, 2).contiguous()).transpose(1, 2)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Sequence[Tensor],
    name: str,
    sizes: Sequence[int],
    index: int,
    *,
    form: str,
    dtype: torch.dtype,
    biases: Sequence[Any] = (),
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention under a classified mask, by the route that its values allow. `sinks` are further columns of scores."""
    q, k, v = (x.transpose(1, 2).to(dtype).contiguous() for x in (q, k, v))
    added = [term(*each) for each in biases]
    sink = None if sinks is None else precise(sinks).transpose(0, 1)
    sink = sink if sink is None else sink[..., 0] if sink.shape[3] == 1 else sink.logsumexp(3)
    learned = tuple(i for i, bias in enumerate(added) if _trains(bias))
    known = Form.loads(form)._replace(trains=_trains(q, k, v, sink, *added), learned=learned)
    call = (name, list(sizes), index, known.dumps())
    return _Attention.apply(call, len(mask), q, k, v, sink, *mask, *added).transpose(1, 2)


def attend_unmasked(q: Tensor, k: Tensor, v: Tensor, causal: bool, *, form: str, dtype: torch.dtype) -> Tensor:
    """Attention with grouped heads and no mask but the causal one."""
    scale, _, dropout, *_ = Form.loads(form)
    return _by_pytorch(
        *(x.to(dtype) for x in (q, k, v)), is_causal=causal, scale=scale, dropout_p=dropout, enable_gqa=True
    )


def attend_one_query(
    q: Tensor, k: Tensor, v: Tensor, keeps: Any, *, form: str, dtype: torch.dtype, biases: Any, sinks: Tensor | None
) -> Tensor:
    """Decoding. The heads of a group share their keys, so they can stand as the queries of one head."""
    known, added, (q, k, v) = Form.loads(form), [term(*each) for each in biases], (x.to(dtype) for x in (q, k, v))
    keep = _keep(keeps, added)[:, None] if keeps or added else None

    def grouped(x: Tensor) -> Tensor:
        return x if x.shape[1] == 1 else x.squeeze(2).unflatten(1, (k.shape[1], -1))

    if known.spelled:
        with private.without_autocast():
            scores = precise(grouped(q) @ k.mT).flatten(1, 2).unsqueeze(2) * known.scale
            weights = _weights(scores, keep, added, sinks, known).to(dtype)
            return (grouped(F.dropout(weights, known.dropout)) @ v).flatten(1, 2).unsqueeze(2)
    assert keep is not None
    mask = keep if not added and known.fill.value == -torch.inf else known.fill.added(keep, added, dtype)
    if not _trains(q, k, v, mask) and not known.dropout and _cudnn_decodes(q, k, v, mask):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, mask, scale=known.scale, enable_gqa=True)
    out = _by_pytorch(grouped(q), k, v, attn_mask=grouped(mask), scale=known.scale, dropout_p=known.dropout)
    return out.flatten(1, 2).unsqueeze(2)


def _weights(scores: Tensor, keep: Tensor | None, biases: Sequence[Tensor], sinks: Tensor | None, form: Form) -> Tensor:
    scores = torch.tanh(scores / form.cap) * form.cap if form.cap else scores
    if keep is not None:
        scores = (scores.where(keep, 0.0) if form.fill.replaces else scores) + form.fill.added(
            keep, biases, scores.dtype
        )
        scores = scores.to(getattr(torch, form.rounding)).to(scores.dtype)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat((scores, sinks.to(scores.dtype)), -1).softmax(-1)[..., : scores.shape[-1]]


def _trains(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)


def _by_pytorch(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """On the kernel that PyTorch picks while tracing, unless that is known to fail."""
    unsafe = q.is_cuda and _trains(q, k, v) and cudnn_gives_nan(q.shape[2], k.shape[2])
    with sdpa_kernel(_OTHERS) if unsafe else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, **options)


def _cudnn_decodes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> bool:
    """On Hopper, cuDNN has a kernel for one query that groups the heads itself, and also splits the keys."""
    if not q.is_cuda or torch.cuda.get_device_capability(q.device)[0] != 9:
        return False
    return torch.backends.cuda.can_use_cudnn_attention(torch.backends.cuda.SDPAParams(q, k, v, mask, 0.0, False, True))


class _Attention(torch.autograd.Function):
    """A sink is one more term of the softmax's sum, so it scales a query's output, and raises its log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, call: Any, parts: int, q: Tensor, k: Tensor, v: Tensor, sink: Any, *rest: Tensor) -> Tensor:
        arguments = rest[:parts], rest[parts:], *call
        if Form.loads(call[-1]).dropout:
            out, lse, state = torch.ops.coda.attention_with_dropout(
                q, k, v, torch.rand((), device=q.device), *arguments
            )
        else:
            out, lse, state = torch.ops.coda.attention(q, k, v, *arguments)
        if sink is not None:
            share = torch.sigmoid(lse - sink).permute(1, 2, 0)[..., None]
            out, lse = (out * share).to(out.dtype).contiguous(), torch.logaddexp(lse, sink).contiguous()
        ctx.save_for_backward(q, k, v, out, lse, state, sink, *rest)
        ctx.call, ctx.parts = call, parts
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, state, sink, *rest = ctx.saved_tensors
        mask, biases, learned = rest[: ctx.parts], rest[ctx.parts :], Form.loads(ctx.call[-1]).learned
        found = torch.ops.coda.attention_backward(grad.contiguous(), q, k, v, out, lse, state, mask, biases, *ctx.call)
        d_biases, d_sink = dict(zip(learned, found[3:], strict=True)), None
        if sink is not None:
            d_sink = -torch.exp(sink - lse) * (precise(grad) * precise(out)).sum(-1).permute(2, 0, 1)
        return None, None, *found[:3], d_sink, *(None for _ in mask), *map(d_biases.get, range(len(biases)))

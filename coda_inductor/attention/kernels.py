"""PyTorch's attention kernels, behind one calling convention.

Queries, keys, values and their gradients are contiguous [batch, length, heads, head size], or [tokens, heads, head
size] for segments, and keys may have fewer heads than queries. Every kernel's log-sum-exp is the natural logarithm
over the scaled scores, so one kernel's backward can follow another's forward.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from coda_inductor import torch_private as private
from coda_inductor.attention.bits import bias
from coda_inductor.graph.values import equal

Gradients = tuple[Tensor, Tensor, Tensor]

_CUDNN = SDPBackend.CUDNN_ATTENTION.value
_CUDNN_HIDDEN = -65504.0  # cuDNN can make NaN of a tile whose bias is all -inf.
_CUDNN_MENDED = 92600
_EFFICIENT_LSE_MULTIPLE = 32


class Segments(NamedTuple):
    """Causality and the window count from a segment's end, where its last query stands at its last key."""

    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    causal: bool
    window: int


def forward(
    q: Tensor, k: Tensor, v: Tensor, bits: Tensor | None, causal: bool, scale: float, cudnn: bool, trains: bool
) -> tuple[Tensor, Tensor]:
    """The output and the [batch, heads, queries] log-sum-exp. `cudnn` says whether that is to be tried first."""
    qh, kh, vh = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if not q.is_cuda:
        mask = _bias(bits, k, -math.inf)
        out, lse = private.cpu_attention(qh, kh, vh, 0.0, causal, attn_mask=mask, scale=scale)
    elif cudnn and _cudnn_takes(qh, kh, vh, bits, causal, trains):
        mask = _bias(bits, k, _CUDNN_HIDDEN)
        out, lse = private.cudnn_attention(qh, kh, vh, mask, True, 0.0, causal, False, scale=scale)[:2]
        lse = lse.view(qh.shape[:3])
    elif bits is None:
        sizes = q.shape[1], k.shape[1]
        out, lse = private.flash_attention(q, k, v, None, None, *sizes, 0.0, causal, False, scale=scale)[:2]
        out = out.transpose(1, 2)
    else:
        out, lse = private.efficient_attention(qh, *_ungrouped(q, k, v, bits), True, 0.0, False, scale=scale)[:2]
        lse = lse[..., : q.shape[1]]
    return out.transpose(1, 2).contiguous(), lse.contiguous()


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bits: Tensor | None,
    causal: bool,
    scale: float,
    cudnn: bool,
) -> Gradients:
    gh, qh, kh, vh, oh = (x.transpose(1, 2) for x in (grad, q, k, v, out))
    sizes = q.shape[1], k.shape[1]
    if not q.is_cuda:
        mask = _bias(bits, k, -math.inf)
        grads = private.cpu_attention_backward(gh, qh, kh, vh, oh, lse, 0.0, causal, attn_mask=mask, scale=scale)
    elif cudnn and _cudnn_takes(qh, kh, vh, bits, causal, trains=True):
        seed, mask = q.new_empty((), dtype=torch.int64), _bias(bits, k, _CUDNN_HIDDEN)
        packed = lse.reshape(-1).view(*lse.shape, 1)  # cuDNN reads the stride of an axis of size one too.
        grads = private.cudnn_attention_backward(
            gh, qh, kh, vh, oh, packed, seed, seed, mask, None, None, *sizes, 0.0, causal, scale=scale
        )
    elif bits is None:
        seed = q.new_empty(2, dtype=torch.uint64)
        return private.flash_attention_backward(
            grad, q, k, v, out, lse, None, None, *sizes, 0.0, causal, seed, seed, scale=scale
        )
    else:
        seed, wanted = torch.empty((), dtype=torch.int64, device="cpu"), [True, True, True, False]
        lse = F.pad(lse, (0, -sizes[0] % _EFFICIENT_LSE_MULTIPLE), value=math.inf)
        dq, dk, dv, _ = private.efficient_attention_backward(
            gh, qh, *_ungrouped(q, k, v, bits), oh, lse, seed, seed, 0.0, wanted, False, scale=scale
        )
        grads = dq, *(x.unflatten(1, (k.shape[2], -1)).sum(2) for x in (dk, dv))
    dq, dk, dv = (x.transpose(1, 2).contiguous() for x in grads)
    return dq, dk, dv


def _bias(bits: Tensor | None, k: Tensor, hidden: float) -> Tensor | None:
    return None if bits is None else bias(bits, k.shape[1], k.dtype, hidden)


def _ungrouped(q: Tensor, k: Tensor, v: Tensor, bits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keys, values and bias with a head for each query head, as the memory-efficient kernel needs them."""
    batch, queries, heads, _ = q.shape
    mask = bias(bits, k.shape[1], k.dtype, -math.inf).expand(batch, heads, queries, -1)
    if heads != k.shape[2]:
        k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    return k.transpose(1, 2), v.transpose(1, 2), mask


def prefers_cudnn(device: torch.device) -> bool:
    """Whether PyTorch would now pick cuDNN for a call that every kernel takes."""
    if device.type != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled():
        return False
    x = torch.empty(1, 1, 128, 64, dtype=torch.bfloat16, device=device)
    return _cudnn_takes(x, x, x, None, False, False) and private.attention_choice(x, x, x) == _CUDNN


def cudnn_gives_nan(queries: int, keys: int) -> bool:
    """Whether its backward can, where the scores are far below zero (pytorch#196678, cudnn-frontend#1072)."""
    return equal(queries, 1) or (equal(keys % 128, 64) and (torch.backends.cudnn.version() or 0) < _CUDNN_MENDED)


def _cudnn_takes(qh: Tensor, kh: Tensor, vh: Tensor, bits: Tensor | None, causal: bool, trains: bool) -> bool:
    if trains and cudnn_gives_nan(qh.shape[2], kh.shape[2]):
        return False
    mask = None if bits is None else qh.new_empty(bits.shape[0], 1, bits.shape[1], kh.shape[2])
    with torch.set_grad_enabled(trains):  # Some of its kernels have a forward alone.
        parameters = torch.backends.cuda.SDPAParams(qh.detach().requires_grad_(trains), kh, vh, mask, 0.0, causal, True)
        return torch.backends.cuda.can_use_cudnn_attention(parameters)


def segments_forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the [heads, tokens] log-sum-exp. A query with no key gives zero."""
    if q.is_cuda:
        arguments, options = _flash_arguments(segments, scale)
        return private.flash_attention(q, k, v, *arguments, False, **options)[:2]
    out = torch.zeros_like(q)
    lse = q.new_full((q.shape[1], q.shape[0]), math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    for rows, columns, mask in _each(segments, q.dtype):
        operands = _one(q[rows]), _one(k[columns]), _one(v[columns])
        part, part_lse = private.cpu_attention(*operands, attn_mask=mask, scale=scale)
        out[rows], lse[:, rows] = part[0].transpose(0, 1), part_lse[0]
    return out, lse


def segments_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments, scale: float
) -> Gradients:
    """The gradient of a query past the last bound is left unwritten."""
    if q.is_cuda:
        arguments, options = _flash_arguments(segments, scale)
        seed = q.new_empty(2, dtype=torch.uint64)
        return private.flash_attention_backward(grad, q, k, v, out, lse, *arguments, seed, seed, **options)
    dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    dq[int(segments.query_bounds[-1]) :] = math.nan
    for rows, columns, mask in _each(segments, q.dtype):
        operands = (_one(x) for x in (grad[rows], q[rows], k[columns], v[columns], out[rows]))
        parts = private.cpu_attention_backward(*operands, lse[None, :, rows], 0.0, False, attn_mask=mask, scale=scale)
        dq[rows], dk[columns], dv[columns] = (part[0].transpose(0, 1) for part in parts)
    return dq, dk, dv


def _flash_arguments(segments: Segments, scale: float) -> tuple[tuple[object, ...], dict[str, float]]:
    # Told that no segment has more than one query, the kernel assumes that each has exactly one, which a gap has not.
    most_queries = max(segments.most_queries, 2)
    most_keys, options = segments.most_keys, {"scale": scale}
    if segments.window:
        # The kernel drops a side of the window that is not below the most keys, so claim enough of them.
        ahead = 0 if segments.causal else most_queries
        most_keys = max(most_keys, ahead + 1)
        options |= {"window_size_left": segments.window - 1, "window_size_right": ahead}
    return (segments.query_bounds, segments.key_bounds, most_queries, most_keys, 0.0, segments.causal), options


def _one(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1)[None]


def _each(segments: Segments, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """The CPU has no variable-length kernel: each segment's queries, keys and additive mask, for a call of its own."""
    bounds = zip(pairwise(segments.query_bounds.tolist()), pairwise(segments.key_bounds.tolist()), strict=True)
    for (query, query_end), (key, key_end) in bounds:
        if query == query_end or key == key_end:
            continue
        mask = None
        if segments.causal or segments.window:
            behind = torch.arange(query - query_end, 0, device="cpu")[:, None] - torch.arange(
                key - key_end, 0, device="cpu"
            )
            hidden = ((behind < 0) & segments.causal) | (behind >= (segments.window or math.inf))
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
        yield slice(query, query_end), slice(key, key_end), mask

"""PyTorch's own kernels for NVIDIA GPUs: cuDNN, FlashAttention-2 and the memory-efficient one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from coda_inductor import torch_private as private
from coda_inductor.attention.kernels.problem import (
    Kernel,
    Problem,
    Result,
    flat,
    from_heads_first,
    heads_first,
    is_capturing,
    swapped,
)
from coda_inductor.graph.values import equal

_CUDNN_HIDDEN = -65504.0  # cuDNN can make NaN of a tile whose bias is all -inf.
_CUDNN_MENDED = 92600
_EFFICIENT_LSE_MULTIPLE = 32


def _is_usual(problem: Problem) -> bool:
    dense = problem.dense
    rounded = dense is None or (not dense.exact and all(bias.dtype == problem.q.dtype for bias in dense.biases))
    return problem.q.is_cuda and not problem.form.cap and problem.into is None and rounded


def _contiguous(gradients: Sequence[Tensor]) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous() for x in gradients]


def prefers_cudnn(device: torch.device) -> bool:
    """Whether PyTorch would now pick cuDNN for a call that every kernel takes."""
    if device.type != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled():
        return False
    x = torch.empty(1, 1, 128, 64, dtype=torch.bfloat16, device=device)
    return private.attention_choice(x, x, x) == SDPBackend.CUDNN_ATTENTION.value


def cudnn_gives_nan(queries: int, keys: int) -> bool:
    """Whether its backward can, where the scores are far below zero (pytorch#196678, cudnn-frontend#1072)."""
    return equal(queries, 1) or (equal(keys % 128, 64) and (torch.backends.cudnn.version() or 0) < _CUDNN_MENDED)


def _cudnn_takes(problem: Problem) -> bool:
    """Never with dropout: the backward may be denied cuDNN, and no other kernel would drop the same weights."""
    form, (qh, kh, vh) = problem.form, heads_first(*problem[:3])
    if not (problem.cudnn and _is_usual(problem)) or problem.segments or form.dropout or form.learned:
        return False
    if form.trains and cudnn_gives_nan(qh.shape[2], kh.shape[2]):
        return False
    mask = problem.dense and qh.new_empty(1, 1, 1, kh.shape[2])
    with torch.set_grad_enabled(form.trains):  # Some of its kernels have a forward alone.
        q = qh.detach().requires_grad_(form.trains)
        parameters = torch.backends.cuda.SDPAParams(q, kh, vh, mask, 0.0, problem.causal, True)
        return torch.backends.cuda.can_use_cudnn_attention(parameters)


def _cudnn_forward(problem: Problem) -> Result:
    (qh, kh, vh), mask = heads_first(*problem[:3]), problem.dense and problem.dense.additive(problem.k, _CUDNN_HIDDEN)
    out, lse = private.cudnn_attention(qh, kh, vh, mask, True, 0.0, problem.causal, False, scale=problem.form.scale)[:2]
    return from_heads_first(out, lse.view(qh.shape[:3]))


def _cudnn_backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    q, k, v, form = problem[:4]
    seed, mask = problem.state[0], problem.dense and problem.dense.additive(k, _CUDNN_HIDDEN)
    packed = swapped(lse).view(-1).view(q.shape[0], q.shape[2], -1, 1)  # cuDNN reads the stride of an axis of one too.
    rest = seed, seed, mask, None, None, q.shape[1], k.shape[1], 0.0, problem.causal
    return _contiguous(
        private.cudnn_attention_backward(*heads_first(grad, q, k, v, out), packed, *rest, scale=form.scale)
    )


def _cudnn_takes_segments(problem: Problem) -> bool:
    """Only where PyTorch's `varlen_attn` would run it, which older releases never do."""
    form, segments = problem.form, problem.segments
    if not (problem.cudnn and _is_usual(problem) and segments and segments.square) or segments.window or form.dropout:
        return False
    sound = (torch.backends.cudnn.version() or 0) >= _CUDNN_MENDED and segments.most_queries > 1
    (q, k, v), (bounds, _, most, *_) = map(flat, problem[:3]), segments
    return sound and private.cudnn_takes_segments(q, k, v, bounds, most, problem.causal, form.trains)


def _cudnn_segments(problem: Problem) -> tuple[Any, ...]:
    assert problem.segments is not None
    bounds, _, most, *_ = problem.segments
    return bounds, bounds, most, most


def _cudnn_segments_forward(problem: Problem) -> Result:
    q, operands = problem.q, (*map(flat, problem[:3]), None, *_cudnn_segments(problem))
    out, lse = private.cudnn_segments(*operands, True, 0.0, problem.causal, False, scale=problem.form.scale)[:2]
    if lse.shape != (q.shape[2], q.shape[0] * q.shape[1]):
        raise RuntimeError(f"its log-sum-exp has the shape {tuple(lse.shape)}")
    return out.contiguous().view(*q.shape[:3], -1), lse.contiguous().view(-1, *q.shape[:2])


def _cudnn_segments_backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    seed = torch.zeros(2, dtype=torch.uint64, device=grad.device)
    operands = (*map(flat, (grad, *problem[:3], out)), lse.flatten(1), seed, seed, None, *_cudnn_segments(problem))
    found = private.cudnn_segments_backward(*operands, 0.0, problem.causal, scale=problem.form.scale)
    return [gradient.contiguous().view(x.shape) for gradient, x in zip(found, problem[:3], strict=True)]


def _flash_arguments(problem: Problem, *tensors: Tensor) -> tuple[list[Tensor], tuple[Any, ...], dict[str, float]]:
    """The kernel has one head size, so narrower `tensors` get zeros."""
    q, k, v, form = problem[:4]
    size, options = max(q.shape[3], v.shape[3]), {"scale": form.scale}
    wide = [F.pad(x, (0, size - x.shape[3])) if x.shape[3] < size else x for x in tensors]
    if (segments := problem.segments) is None:
        return wide, (None, None, q.shape[1], k.shape[1], form.dropout, problem.causal), options
    # Told that no segment has more than one query, the kernel assumes that each has exactly one, which a gap has not.
    most_queries, most_keys = max(segments.most_queries, 2), segments.most_keys
    if segments.window:
        # The kernel drops a side of the window that is not below the most keys, so claim enough of them.
        ahead = 0 if problem.causal else most_queries
        most_keys = max(most_keys, ahead + 1)
        options |= {"window_size_left": segments.window - 1, "window_size_right": ahead}
    return list(map(flat, wide)), (*segments[:2], most_queries, most_keys, form.dropout, problem.causal), options


def _narrowed(wide: Tensor, like: Tensor, size: int) -> Tensor:
    return (wide if wide.shape[-1] == size else wide[..., :size]).contiguous().view(*like.shape[:3], size)


def _flash_forward(problem: Problem) -> Result:
    q, (operands, arguments, options) = problem.q, _flash_arguments(problem, *problem[:3])
    out, lse, drawn = private.flash_attention(*operands, *arguments, False, **options)[:3]
    if problem.form.dropout:
        problem.state.copy_(drawn.view(torch.int64))
    return _narrowed(out, q, problem.v.shape[3]), lse.view(-1, *q.shape[:2]) if problem.segments else swapped(lse)


def _flash_backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    operands, arguments, options = _flash_arguments(problem, grad, *problem[:3], out)
    lse, drawn = lse.flatten(1) if problem.segments else swapped(lse), problem.state.view(torch.uint64)
    found = private.flash_attention_backward(*operands, lse, *arguments, drawn, drawn, **options)
    return [_narrowed(gradient, x, x.shape[3]) for gradient, x in zip(found, problem[:3], strict=True)]


def _ungrouped(problem: Problem) -> list[Tensor]:
    """q, k, v and the mask with a head for each query head, as the memory-efficient kernel needs them."""
    q, k, v = problem[:3]
    assert problem.dense is not None
    mask = problem.dense.additive(k).expand(q.shape[0], q.shape[2], q.shape[1], -1)
    if q.shape[2] != k.shape[2]:
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    return [*heads_first(q, k, v), mask]


def _efficient_forward(problem: Problem) -> Result:
    form = problem.form
    out, lse, *drawn = private.efficient_attention(*_ungrouped(problem), True, form.dropout, False, scale=form.scale)
    if form.dropout:
        problem.state.copy_(torch.stack(drawn), non_blocking=True)
    return from_heads_first(out, lse[..., : problem.q.shape[1]])


def _efficient_backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    q, k, _, form = problem[:4]
    assert problem.dense is not None
    # The kernel reads what it drew from the host, unless a CUDA graph is being captured.
    drawn = problem.state.cpu() if form.dropout and not is_capturing(q) else problem.state
    lse = F.pad(swapped(lse), (0, -q.shape[1] % _EFFICIENT_LSE_MULTIPLE), value=math.inf)
    operands = (grad.transpose(1, 2), *_ungrouped(problem), out.transpose(1, 2), lse, *drawn, form.dropout)
    wanted = [True, True, True, bool(form.learned)]
    dq, dk, dv, d_scores = private.efficient_attention_backward(*operands, wanted, False, scale=form.scale)
    grouped = (x if x.shape[1] == k.shape[2] else x.unflatten(1, (k.shape[2], -1)).sum(2) for x in (dk, dv))
    d_biases = problem.dense.bias_gradients(d_scores, form.learned) if form.learned else ()
    return [*_contiguous([dq, *grouped]), *(x.contiguous() for x in d_biases)]


CUDNN = Kernel("cudnn", _cudnn_takes, _cudnn_forward, _cudnn_backward)
CUDNN_SEGMENTS = Kernel("cudnn-varlen", _cudnn_takes_segments, _cudnn_segments_forward, _cudnn_segments_backward, True)
FLASH = Kernel("flash-attn-2", lambda x: _is_usual(x) and x.dense is None, _flash_forward, _flash_backward)
EFFICIENT = Kernel("efficient", lambda x: _is_usual(x) and x.dense is not None, _efficient_forward, _efficient_backward)

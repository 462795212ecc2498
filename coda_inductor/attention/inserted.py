"""The functions that the rewrite puts into a graph. They take and give [batch, heads, length, head size] tensors."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from coda_inductor.attention import ops as ops  # Importing it defines the ops.
from coda_inductor.attention.kernels import cudnn_gives_nan
from coda_inductor.attention.structure import spans

_OTHERS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def classify(masks: Sequence[Tensor], grids: Sequence[int], name: str, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """The parts of each mask that `attend` reads. See `ops` for the arguments."""
    masks = [as_rows(mask) for mask in masks]
    return tuple(torch.ops.coda.classify(masks, [spans(mask) for mask in masks], grids, name, sizes))


def as_rows(mask: Tensor) -> Tensor:
    """A mask that all heads share, as [batch or 1, queries or 1, keys]."""
    return mask[(None,) * (4 - mask.dim())][:, 0]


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
    scale: float,
    dtype: torch.dtype,
    order: Sequence[int],
) -> Tensor:
    """Attention under a classified mask, by the route that its values allow."""
    q, k, v = (x.transpose(1, 2).to(dtype).contiguous() for x in (q, k, v))
    out = _Attention.apply(q, k, v, (name, list(sizes), index, scale), _trains(q, k, v), *mask)
    return _laid_out(out.transpose(1, 2), order)


def attend_unmasked(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float, order: Sequence[int]) -> Tensor:
    """Attention with grouped heads and no mask but the causal one."""
    return _laid_out(_by_pytorch(q, k, v, is_causal=causal, scale=scale, enable_gqa=True), order)


def attend_one_query(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *, scale: float, order: Sequence[int]) -> Tensor:
    """Decoding. The heads of a group share keys and mask, so they can stand as the queries of one head."""
    if not _trains(q, k, v) and _cudnn_decodes(q, k, v, mask):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return _laid_out(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True), order)
    grouped = q.squeeze(2).unflatten(1, (k.shape[1], -1))
    out = _by_pytorch(grouped, k, v, attn_mask=as_rows(mask)[:, None], scale=scale)
    return _laid_out(out.flatten(1, 2).unsqueeze(2), order)


def _trains(*operands: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in operands)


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


def _laid_out(out: Tensor, order: Sequence[int]) -> Tensor:
    """`out` with its dimensions in this `order` in memory: that of the replaced call, on which a `view` may rely."""
    return out.permute(*order).contiguous().permute([order.index(dim) for dim in range(4)])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[Any, ...], trains: bool, *mask: Tensor
    ) -> Tensor:
        out, lse = torch.ops.coda.attention(q, k, v, mask, *rest, trains)
        ctx.save_for_backward(q, k, v, out, lse, *mask)
        ctx.rest = rest
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *mask = ctx.saved_tensors
        grads = torch.ops.coda.attention_backward(grad.contiguous(), q, k, v, out, lse, mask, *ctx.rest)
        return *grads, None, None, *(None for _ in mask)

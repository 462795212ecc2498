"""FlexAttention, for soft caps and biases. It skips hidden blocks, and never writes a mask out.

It is compiled at its first use, since only then is a mask's route known. It has no public backward that takes a
log-sum-exp, so the backward runs the forward again.

Unless it knows that the lengths are whole blocks, its kernels wrap every index and load a bias one number at a time. So
the operands are padded, and it is told so.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from coda_inductor import torch_private as private
from coda_inductor.attention.kernels.problem import Kernel, Problem, Result, from_heads_first, heads_first

_BLOCK = 128
_NARROWEST = 16
_OPTIONS: Any = {"BACKEND": "TRITON", "IS_DIVISIBLE": True}
"""The kernel for decoding, which few queries would get, does not compile at every length."""
_NARROWER_TILE = _OPTIONS | {"fwd_BLOCK_N": 64}
"""For heads of 64. Hopper's own tile is twice as wide, and with ALiBi its forward takes over 40 times as long."""


def _takes(problem: Problem) -> bool:
    dense, (q, _, v, form) = problem.dense, problem[:4]
    if dense is None or dense.exact or dense.as_given or form.dropout:
        return False
    return q.is_cuda and min(q.shape[3], v.shape[3]) >= _NARROWEST and bool(form.cap or dense.biases)


def block_mask(spans: Tensor, bits: Tensor | None, queries: int, keys: int) -> BlockMask:
    """For the padded lengths. `spans` and `bits` have every sequence and real query."""
    more_queries, more_keys = -queries % _BLOCK, -keys % _BLOCK
    first, last = (F.pad(side, (0, more_queries), value=none) for side, none in zip(spans, (keys, -1), strict=True))
    if bits is not None and (more_queries or more_keys):
        bits = F.pad(bits, (0, more_keys // 8, 0, more_queries))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        inside = (first[batch, query] <= key) & (key <= last[batch, query])
        return inside if bits is None else inside & ((bits[batch, query, key // 8].int() >> (key % 8)) & 1 == 1)

    start = torch.arange(0, keys, _BLOCK, device=spans.device)
    lows, highs = (side.unflatten(1, (-1, _BLOCK))[..., None].aminmax(dim=2) for side in (first, last))
    some = (lows.min < start + _BLOCK) & (highs.max >= start)
    whole = (lows.max <= start) & (highs.min >= start + _BLOCK - 1) & (bits is None)
    edge = some & ~whole
    lists: Any = [x for blocks in (edge, whole, edge.mT, whole.mT) for x in _listed(blocks)]
    lengths = queries + more_queries, keys + more_keys
    return BlockMask(lengths, *lists, (_BLOCK, _BLOCK), sees)  # type: ignore[call-arg]


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel finds a sequence's lists by the stride of the heads' axis, even though that has the size one."""
    blocks = blocks.int().contiguous()
    counts, places = blocks.sum(-1, dtype=torch.int32), blocks.argsort(dim=-1, descending=True, stable=True).int()
    return counts.view(len(counts), 1, -1), places.view(len(places), 1, *places.shape[1:])


def _unexpanded(bias: Tensor) -> Tensor:
    return bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:3])]


def _padded(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    more = [-size % _BLOCK if axis in axes else 0 for axis, size in enumerate(x.shape)]
    x = F.pad(x, [side for own in reversed(more) for side in (0, own)]) if any(more) else x
    return x.contiguous()


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, biases: Sequence[Tensor], varying: Any, form: tuple[float, float]
) -> Any:
    """The operands are padded. Each bias has only its `varying` axes, and the keys'."""
    scale, cap = form

    def modified(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = torch.tanh(score / cap) * cap if cap else score
        for bias, axes in zip(biases, varying, strict=True):
            score = score + bias[(*((batch, head, query)[axis] for axis in axes), key)]
        return score

    (qh, kh, vh), options = heads_first(q, k, v), _NARROWER_TILE if q.shape[3] == 64 else _OPTIONS
    found: Any = flex_attention(
        qh, kh, vh, modified, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True), kernel_options=options
    )
    return from_heads_first(found[0], found[1].lse)


@functools.cache
def _compiled() -> Callable[..., Result]:
    return torch.compile(attend, fullgraph=True)


def _run(problem: Problem, operands: Sequence[Tensor]) -> Result:
    """The block mask is made outside the compiled function, in which Inductor would choose its strides."""
    assert problem.dense is not None
    (q, k, v, *biases), (spans, bits, *_), form = operands, problem.dense, problem.form
    grid = q.shape[:2]
    mask = block_mask(spans.expand(2, *grid), None if bits is None else bits.expand(*grid, -1), grid[1], k.shape[1])
    biases = [bias if bias.requires_grad else _unexpanded(bias) for bias in biases]
    varying = [tuple(axis for axis in range(3) if bias.shape[axis] > 1) for bias in biases]
    biases = [_padded(bias, (2, 3) if bias.shape[2] > 1 else (3,)).squeeze((0, 1, 2)) for bias in biases]
    q, k, v = (_padded(x, (1,)) for x in (q, k, v))
    with private.compiling_many_variants():
        out, lse = _compiled()(q, k, v, mask, biases, varying, (form.scale, form.cap))
    return out[:, : grid[1]].contiguous(), lse[..., : grid[1]].contiguous()


def _operands(problem: Problem) -> list[Tensor]:
    assert problem.dense is not None
    return [x.detach() for x in (*problem[:3], *problem.dense.biases)]


def _forward(problem: Problem) -> Result:
    with private.outside_the_dispatcher(grad=False):
        return _run(problem, _operands(problem))


def _backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    with private.outside_the_dispatcher(grad=True):
        operands = _operands(problem)
        wanted = [operands[i].requires_grad_() for i in (0, 1, 2, *(3 + i for i in problem.form.learned))]
        again, own = _run(problem, operands)
        if not problem.form.sinks:
            return [x.contiguous() for x in torch.autograd.grad(again, wanted, grad)]
        share = (own.detach() - lse).exp().nan_to_num(0.0)  # The output is `again` times this.
        d_lse = (grad.float() * out.float()).sum(-1).permute(2, 0, 1) * (1 - share)
        d_again = (grad * share.permute(1, 2, 0)[..., None]).to(grad.dtype)
        return [x.contiguous() for x in torch.autograd.grad((again, own), wanted, (d_again, d_lse))]


KERNEL = Kernel("flex-attention", _takes, _forward, _backward, optional=True)

"""A mask that is read score by score. Of its boolean part the backward keeps two numbers a query, or a bit a score."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_inductor.attention.form import Fill

_ALIGNMENT = 8


def row_bytes(keys: int) -> int:
    return (keys + 7) // 8


def _weights(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def pack(mask: Tensor, into: Tensor) -> None:
    """Write the boolean [batch, queries, keys] `mask` into the flat uint8 tensor `into`."""
    octets = F.pad(mask, (0, -mask.shape[-1] % 8)).reshape(-1, 8)
    torch.sum(octets * _weights(mask.device), -1, dtype=torch.uint8, out=into)


class Dense(NamedTuple):
    """Any axis of these tensors but the keys' may have the size one."""

    spans: Tensor
    """[2, batch, queries]: the first and the last key that is not hidden."""
    bits: Tensor | None
    """[batch, queries, bytes]: the boolean part, unless the spans tell it."""
    biases: Sequence[Tensor]
    """[batch, heads, queries, keys]"""
    fill: Fill
    as_given: bool = False
    """Whether a kernel must get the values that PyTorch would give it, to treat hidden queries as it does there."""
    exact: bool = False
    """Whether some query's scores lie so far down that their log-sum-exp no longer tells its weights."""

    def keep(self, keys: int) -> Tensor:
        """[batch, 1, queries, keys]"""
        if self.bits is not None:
            return ((self.bits[..., None] & _weights(self.bits.device)) != 0).flatten(2)[:, None, :, :keys]
        key, (first, last) = torch.arange(keys, device=self.spans.device), self.spans[:, :, None, :, None]
        return (first <= key) & (key <= last)

    def additive(self, k: Tensor, lowest: float | None = None) -> Tensor:
        """All of it as one tensor in the dtype of `k`, whose rows are 16-byte aligned."""
        keys = k.shape[1]
        added = self.fill.added(self.keep(keys), self.biases, k.dtype)
        added = added if lowest is None or self.as_given else added.clamp_(min=lowest)
        if not keys % _ALIGNMENT:
            return added.contiguous()
        # Padding it would keep the layout of a bias whose heads come last in memory, as T5's do.
        return added.new_zeros(*added.shape[:-1], keys + -keys % _ALIGNMENT)[..., :keys].copy_(added)

    def of(self, batch: int, rows: Any) -> Dense:
        """For some queries of one sequence."""
        bits = None if self.bits is None else part(self.bits[:, None], batch, rows)[:, 0]
        spans = part(self.spans.transpose(0, 1), batch, rows).transpose(0, 1)
        return self._replace(spans=spans, bits=bits, biases=[part(bias, batch, rows) for bias in self.biases])

    def bias_gradients(self, d_scores: Tensor, learned: Sequence[int]) -> list[Tensor]:
        """From the gradient of the scores as the softmax sees them."""
        early = d_scores.where(self.keep(d_scores.shape[-1]), 0.0) if self.fill.early and learned else d_scores
        return [(early if i < self.fill.early else d_scores).sum_to_size(self.biases[i].shape) for i in learned]


def part(x: Tensor, batch: int, rows: Any) -> Tensor:
    """Of a [batch, anything, queries, ...] tensor, which may be broadcast along the first and the third."""
    x = x if x.shape[0] == 1 else x[batch : batch + 1]
    return x if x.shape[2] == 1 else x[:, :, rows]


def band(queries: int, keys: int, causal: bool, window: int, device: torch.device) -> Dense:
    """The last query stands at the last key."""
    place = torch.arange(keys - queries, keys, device=device)
    first, last = place - (window or queries + keys) + 1, place if causal else torch.full_like(place, keys - 1)
    return Dense(torch.stack((first.clamp_min(0), last))[:, None], None, (), Fill())

"""A classified mask as the kernels read it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.attention.form import Fill, Form
from coda_inductor.attention.kernels.dense import Dense, band, row_bytes
from coda_inductor.attention.kernels.problem import Segments
from coda_inductor.attention.structure import Extent, Header, Keyless, Route

PARTS = 5
"""The tensors of a classified mask: its header, and those of a `Mask` but for its biases."""


class Mask(NamedTuple):
    """A `Structure` whose tables are on the device, at the start of buffers of their greatest size.

    One that is causal or full whatever the values has only a header.
    """

    header: Header
    biases: Sequence[Tensor]
    tables: Sequence[Tensor] = ()
    """`Structure.bounds`, `Structure.padded`, the bits, and the `measures`."""

    def _segments(self, start: int, extent: Extent, window: int) -> Segments:
        queries, keys = self.tables[0][start : start + 2 * extent.bounds].chunk(2)
        return Segments(queries, keys, extent.most_queries, extent.most_keys, window, bool(extent.square))

    def main(self) -> Segments:
        return self._segments(0, self.header.main, self.header.window)

    def padding(self) -> Segments:
        """For the gathered queries. The last slot stands after the last key, and so has less of its window left."""
        extent = self.header.padding
        return self._segments(2 * self.header.main.bounds, extent, max(self.header.window - extent.most_queries, 0))

    def padding_in_place(self) -> Segments:
        start, count = 2 * (self.header.main.bounds + self.header.padding.bounds), self.header.in_place.bounds
        used = self.tables[0][start + 2 * count : start + 3 * count - 1]
        return self._segments(start, self.header.in_place, 0)._replace(used=used)

    @property
    def padded(self) -> Tensor:
        """The padded queries, among all tokens."""
        return self.tables[1][: self.header.padded]

    def gather(self, tokens: Tensor, dim: int = 0) -> Tensor:
        """The padded queries' part of `tokens`, laid out for their call. Blanks are zero, and add to no gradient."""
        padded, slots = self.header.padded, self.header.slots
        part = tokens.index_select(dim, self.padded)
        if slots == padded:
            return part
        blank = part.new_zeros(*part.shape[:dim], slots, *part.shape[dim + 1 :])
        return blank.index_copy_(dim, self.tables[1][padded : 2 * padded], part)

    def scatter(self, part: Tensor, tokens: Tensor, dim: int = 0) -> None:
        """Undo `gather`, into `tokens`."""
        padded = self.header.padded
        if self.header.slots > padded:
            part = part.index_select(dim, self.tables[1][padded : 2 * padded])
        if not dim and part.shape[-1] * part.element_size() % 8 == 0:  # The copy's time goes by its elements.
            part, tokens = part.view(torch.int64), tokens.view(torch.int64)
        tokens.index_copy_(dim, self.padded, part)

    def keyless(self, fill: Fill) -> Keyless:
        if self.biases or not self.header.keyless:
            return Keyless(self.header.keyless)
        return Keyless.LEVEL if fill.levels else Keyless.VOID if fill.value == -math.inf else Keyless.OTHER

    def keyless_queries(self, q: Tensor) -> Tensor:
        return (self.tables[3][2] == 0).expand(q.shape[:2])

    def dense(self, q: Tensor, k: Tensor, form: Form) -> tuple[Dense, Form]:
        """Without the biases that the spans stand for, so `form` may number the learned ones anew."""
        header = self.header
        if not self.tables:
            return band(q.shape[1], k.shape[1], header.route is Route.CAUSAL, 0, q.device), form
        spans = self.tables[3][:2]
        if header.mask_batch:
            bits = self.tables[2].view(header.mask_batch, header.mask_queries, row_bytes(k.shape[1]))
            return Dense(spans, bits, self.biases, form.fill), form
        kept = [i for i in range(len(self.biases)) if header.real >> i & 1 or i in form.learned]
        dense = Dense(spans, None, [self.biases[i] for i in kept], form.fill._replace(early=0))
        return dense, form._replace(learned=tuple(map(kept.index, form.learned)))

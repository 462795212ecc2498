"""A classified mask as the kernels read it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from coda_inductor.attention.form import Fill, Form
from coda_inductor.attention.kernels import tokens
from coda_inductor.attention.kernels.dense import Dense, band, row_bytes
from coda_inductor.attention.kernels.problem import Segments, flat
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

    def reached(self, grad: Tensor) -> Tensor:
        """The main call's query bounds, without the trailing queries unless `grad` reaches one. It needs no sync."""
        whole, _, trimmed = self.tables[0][: 3 * self.header.main.bounds].chunk(3)
        flag = tokens.any_nonzero(flat(grad), self.tables[1][: self.header.trailing])
        return trimmed.maximum(whole * flag)

    def padding(self, flag: Tensor | None) -> Segments:
        """For the gathered queries. The last slot stands after the last key, and so has less of its window left.

        A `flag` of zero empties them all.
        """
        extent = self.header.padding
        own = self._segments(2 * self.header.main.bounds, extent, max(self.header.window - extent.most_queries, 0))
        return own if flag is None else Segments(own.query_bounds * flag, own.key_bounds * flag, *own[2:5])

    def padding_in_place(self) -> Segments:
        start, count = 2 * (self.header.main.bounds + self.header.padding.bounds), self.header.in_place.bounds
        used = self.tables[0][start + 2 * count : start + 3 * count - 1]
        return self._segments(start, self.header.in_place, 0)._replace(used=used)

    @property
    def padded(self) -> Tensor:
        """The padded queries, among all tokens."""
        return self.tables[1][: self.header.padded]

    @property
    def _slots(self) -> Tensor | None:
        """Their places in their call, if that has blanks."""
        padded = self.header.padded
        return self.tables[1][padded : 2 * padded] if self.header.slots > padded else None

    def gather(self, x: Tensor, flag: Tensor | None = None) -> Tensor:
        """The padded queries' part of `x`, laid out for their call. Blanks are zero, and add to no gradient."""
        part = (x.new_empty if self._slots is None else x.new_zeros)(1, self.header.slots, *x.shape[2:])
        tokens.move(flat(x), self.padded, part[0], self._slots, flag)
        return part

    def scatter(self, part: Tensor, x: Tensor, flag: Tensor | None = None) -> None:
        """Undo `gather`, into `x`."""
        tokens.move(part[0], self._slots, flat(x), self.padded, flag)

    def gather_lse(self, lse: Tensor) -> Tensor:
        part = lse.flatten(1).index_select(1, self.padded)[:, None]
        slots = self._slots
        return part if slots is None else part.new_zeros(len(lse), 1, self.header.slots).index_copy_(2, slots, part)

    def scatter_lse(self, part: Tensor, lse: Tensor) -> None:
        lse.flatten(1).index_copy_(1, self.padded, part[:, 0] if self._slots is None else part[:, 0, self._slots])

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

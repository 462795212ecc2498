"""Attention under a recovered structure: one main call, and for right padding a second one."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from coda_inductor.attention import kernels
from coda_inductor.attention.bits import row_bytes
from coda_inductor.attention.kernels import Gradients, Segments
from coda_inductor.attention.structure import Header, Route

served: Counter[str] = Counter()
"""How many forward calls each route has served in this process. Those with padded queries count as `route+padding`."""

# As a query's log-sum-exp, this makes all its weights zero, so that it adds nothing to any gradient.
_SILENT = 1e30


class Mask(NamedTuple):
    """A `Structure` whose tables are on the device, at the start of buffers of their greatest size."""

    header: Header
    bounds: Tensor
    padded: Tensor
    bits: Tensor

    def main(self) -> Segments:
        count, most_queries, most_keys = self.header.main
        causal = self.header.route is Route.SEGMENTS
        queries, keys = self.bounds[:count], self.bounds[count : 2 * count]
        return Segments(queries, keys, most_queries, most_keys, causal, self.header.window)

    def padding(self) -> Segments:
        count, most_queries, most_keys = self.header.padding
        start = 2 * self.header.main.bounds
        queries, keys = self.bounds[start : start + count], self.bounds[start + count : start + 2 * count]
        # The last slot stands `most_queries` tokens after the last key, and so has that much less of its window left.
        return Segments(queries, keys, most_queries, most_keys, False, max(self.header.window - most_queries, 0))

    def gather(self, tokens: Tensor, dim: int = 0) -> Tensor:
        """The padded queries' part of `tokens`, laid out for their call. Blanks are zero, and add to no gradient."""
        padded, slots = self.header.padded, self.header.slots
        part = tokens.index_select(dim, self.padded[:padded])
        if slots == padded:
            return part
        blank = part.new_zeros(*part.shape[:dim], slots, *part.shape[dim + 1 :])
        return blank.index_copy_(dim, self.padded[padded : 2 * padded], part)

    def scatter(self, part: Tensor, tokens: Tensor, dim: int = 0) -> None:
        """Undo `gather`, into `tokens`."""
        padded = self.header.padded
        if self.header.slots > padded:
            part = part.index_select(dim, self.padded[padded : 2 * padded])
        tokens.index_copy_(dim, self.padded[:padded], part)

    def dense(self, keys: int) -> Tensor | None:
        if self.header.route is not Route.DENSE:
            return None
        return self.bits.view(self.header.mask_batch, self.header.mask_queries, row_bytes(keys))


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, trains: bool) -> tuple[Tensor, Tensor]:
    """The output and the flat log-sum-exp: [heads, tokens] where segments are involved, else [batch, heads, length]."""
    header = mask.header
    served[header.route.name.lower() + "+padding" * bool(header.padded)] += 1
    if header.main.bounds:
        out, lse = kernels.segments_forward(_flat(q), _flat(k), _flat(v), mask.main(), scale)
        out = out.view(q.shape)
    else:
        bits = mask.dense(k.shape[1])
        out, lse = kernels.forward(q, k, v, bits, header.route is Route.CAUSAL, scale, bool(header.cudnn), trains)
        if bits is not None and header.keyless:
            keyless = bits.amax(-1) == 0
            out.masked_fill_(keyless[:, :, None, None], 0)
            lse.masked_fill_(keyless[:, None], _SILENT)
        if header.padded:
            lse = lse.transpose(0, 1).reshape(q.shape[2], -1)
    if header.padded:
        part, part_lse = kernels.segments_forward(mask.gather(_flat(q)), _flat(k), _flat(v), mask.padding(), scale)
        mask.scatter(part, _flat(out))
        mask.scatter(part_lse, lse, dim=1)
    return out, lse.view(-1)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> Gradients:
    header = mask.header
    batch, queries, heads, _ = q.shape
    if header.main.bounds:
        tokens = _flat(grad), _flat(q), _flat(k), _flat(v), _flat(out)
        dq, dk, dv = kernels.segments_backward(*tokens, lse.view(heads, -1), mask.main(), scale)
        dq, dk, dv = dq.view(q.shape), dk.view(k.shape), dv.view(v.shape)
    else:
        if not header.padded:
            main_lse = lse.view(batch, heads, queries)
        else:
            silenced = lse.view(heads, -1).index_fill(1, mask.padded[: header.padded], _SILENT)
            main_lse = silenced.view(heads, batch, queries).transpose(0, 1).contiguous()
        causal = header.route is Route.CAUSAL
        dq, dk, dv = kernels.backward(
            grad, q, k, v, out, main_lse, mask.dense(k.shape[1]), causal, scale, bool(header.cudnn)
        )
    if header.padded:
        grad, q, out = (mask.gather(_flat(x)) for x in (grad, q, out))
        # Padded positions seldom reach the loss. When their gradient is all zero, the device empties the segments, and
        # the kernel only writes zeros: the host never has to know.
        needed = grad.any()
        segments = mask.padding()
        segments = segments._replace(query_bounds=segments.query_bounds * needed)
        part_lse = mask.gather(lse.view(heads, -1), dim=1)
        keys, values = _flat(k), _flat(v)
        part_dq, part_dk, part_dv = kernels.segments_backward(grad, q, keys, values, out, part_lse, segments, scale)
        mask.scatter(part_dq.masked_fill_(~needed, 0), _flat(dq))
        dk += part_dk.view(k.shape)
        dv += part_dv.view(v.shape)
    return dq, dk, dv


def _flat(x: Tensor) -> Tensor:
    return x.flatten(0, 1)

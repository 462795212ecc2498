"""The custom ops that hide a mask's route from the compiler, so that one graph serves every mask.

``coda::classify`` turns each mask into `PARTS` tensors whose shapes do not depend on its values: a header, two tables
and the mask's bits. Only what the route needs is written. The header is on the host, so reading it is no sync.

Masks that depend on shapes alone are classified once for each `name` and `sizes`, which then stand in for the header.
That keeps host tensors and syncs out of CUDA graphs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from coda_inductor.attention import bits, routes
from coda_inductor.attention.structure import HEADER_LENGTH, Header, Route, Structure, most_bounds, recover

PARTS = 4

_MASK = "Tensor[] mask, str name, SymInt[] sizes, int index, float scale"
_library = torch.library.Library("coda", "FRAGMENT")
for _schema in (
    "classify(Tensor[] masks, Tensor[] spans, SymInt[] grids, str name, SymInt[] sizes) -> Tensor[]",
    f"attention(Tensor q, Tensor k, Tensor v, {_MASK}) -> (Tensor, Tensor)",
    f"attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_MASK})"
    " -> (Tensor, Tensor, Tensor)",
):
    _library.define(_schema, tags=(torch.Tag.needs_exact_strides,))

_remembered: dict[tuple[str | int, ...], list[Structure]] = {}


def _buffers(masks: Sequence[Tensor], spans: object, grids: Sequence[int], name: str, sizes: object) -> list[Tensor]:
    """`grids` holds the batch size and the number of queries to which each mask is broadcast."""
    buffers = []
    for mask, batch, queries in zip(masks, grids[::2], grids[1::2], strict=True):
        buffers += [
            torch.empty(HEADER_LENGTH, dtype=torch.int64, device=mask.device if name else "cpu"),
            mask.new_empty(most_bounds(batch, queries), dtype=torch.int32),
            mask.new_empty(2 * batch * queries, dtype=torch.int64),
            mask.new_empty(mask.shape[0] * mask.shape[1] * bits.row_bytes(mask.shape[2]), dtype=torch.uint8),
        ]
    return buffers


def _fetch(spans: Sequence[Tensor]) -> list[Tensor]:
    """Bring every mask's spans to the host, in the forward's one sync."""
    if len(spans) == 1:
        return [spans[0].cpu()]
    parts = torch.cat([each.flatten() for each in spans]).cpu().split([each.numel() for each in spans])
    return [part.view(each.shape) for part, each in zip(parts, spans, strict=True)]


def _structures(masks: Sequence[Tensor], spans: Sequence[Tensor], grids: Sequence[int]) -> list[Structure]:
    found = []
    for mask, fetched, batch, queries in zip(masks, _fetch(spans), grids[::2], grids[1::2], strict=True):
        header, *tables = recover(fetched, batch, queries, mask.shape[2])
        found.append(Structure(header, *(x.pin_memory() if x is not None and mask.is_cuda else x for x in tables)))
    return found


def _classify(
    masks: Sequence[Tensor], spans: Sequence[Tensor], grids: Sequence[int], name: str, sizes: Sequence[int]
) -> list[Tensor]:
    buffers = _buffers(masks, spans, grids, name, sizes)
    structures = _remembered.get((name, *sizes)) or _structures(masks, spans, grids)
    if name:
        _remembered[(name, *sizes)] = structures
    for index, (mask, structure) in enumerate(zip(masks, structures, strict=True)):
        header, bounds, padded, packed = buffers[index * PARTS : (index + 1) * PARTS]
        if not name:
            header.copy_(torch.tensor(structure.header.flat()))
        for table, buffer in ((structure.bounds, bounds), (structure.padded, padded)):
            if table is not None:
                buffer[: len(table)].copy_(table, non_blocking=True)
        if structure.header.route is Route.DENSE:
            bits.pack(mask, packed)
    return buffers


def _mask(parts: Sequence[Tensor], name: str, sizes: Sequence[int], index: int) -> routes.Mask:
    header = _remembered[(name, *sizes)][index].header if name else Header.of(parts[0].tolist())
    return routes.Mask(header, *parts[1:])


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Sequence[Tensor], name: str, sizes: Sequence[int], index: int, scale: float
) -> tuple[Tensor, Tensor]:
    return routes.forward(q.contiguous(), k.contiguous(), v.contiguous(), _mask(mask, name, sizes, index), scale)


def _attention_fake(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _size = q.shape
    return q.new_empty(q.shape), q.new_empty(batch * queries * heads, dtype=torch.promote_types(q.dtype, torch.float32))


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Sequence[Tensor],
    name: str,
    sizes: Sequence[int],
    index: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad, q, k, v, out = (x.contiguous() for x in (grad, q, k, v, out))
    return routes.backward(grad, q, k, v, out, lse, _mask(mask, name, sizes, index), scale)


def _backward_fake(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


for _name, _real, _fake in (
    ("classify", _classify, _buffers),
    ("attention", _attention, _attention_fake),
    ("attention_backward", _backward, _backward_fake),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"coda::{_name}", _fake, lib=_library)

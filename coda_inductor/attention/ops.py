"""The custom ops that hide a mask's route from the compiler, so that one graph serves every mask.

``coda::classify`` turns each mask into `PARTS` tensors whose shapes do not depend on its values: a header, two tables
and the mask's bits. Only what the route needs is written. The header is on the host, so reading it is no sync.

Masks that depend on shapes alone are classified once for each `name` and `sizes`, which then stand in for the header.
That keeps host tensors and syncs out of CUDA graphs.
"""

import functools
import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from coda_inductor.attention import bits, kernels, routes
from coda_inductor.attention.structure import HEADER_LENGTH, Header, Route, Structure, most_bounds, recover
from coda_inductor.operators import define

PARTS = 4

_MASK = "Tensor[] mask, str name, SymInt[] sizes, int index, float scale"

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


@functools.cache
def _say_that_capture_is_dense() -> None:
    logging.getLogger(__name__).warning(
        "A CUDA graph is being captured, and cannot choose a kernel by a mask's values. It gets the dense one."
    )


def _structures(masks: Sequence[Tensor], spans: Sequence[Tensor], grids: Sequence[int]) -> list[Structure]:
    if masks[0].is_cuda and torch.cuda.is_current_stream_capturing():  # A replay may bring any other values.
        _say_that_capture_is_dense()
        return [Structure(Header(Route.DENSE, mask.shape[0], mask.shape[1], keyless=1)) for mask in masks]
    found = []
    for mask, fetched, batch, queries in zip(masks, _fetch(spans), grids[::2], grids[1::2], strict=True):
        header, *tables = recover(fetched, batch, queries, mask.shape[2])
        found.append(Structure(header, *(x.pin_memory() if x is not None and mask.is_cuda else x for x in tables)))
    return found


@define("(Tensor[] masks, Tensor[] spans, SymInt[] grids, str name, SymInt[] sizes) -> Tensor[]", _buffers)
def classify(
    masks: Sequence[Tensor], spans: Sequence[Tensor], grids: Sequence[int], name: str, sizes: Sequence[int]
) -> list[Tensor]:
    buffers = _buffers(masks, spans, grids, name, sizes)
    structures = _remembered.get((name, *sizes)) or _structures(masks, spans, grids)
    cudnn = int(kernels.prefers_cudnn(masks[0].device))
    structures = [structure._replace(header=structure.header._replace(cudnn=cudnn)) for structure in structures]
    if name:
        _remembered[(name, *sizes)] = structures
    for index, (mask, structure) in enumerate(zip(masks, structures, strict=True)):
        header, bounds, padded, packed = buffers[index * PARTS : (index + 1) * PARTS]
        if not name:
            header.copy_(header.new_tensor(structure.header.flat()))
        for table, buffer in ((structure.bounds, bounds), (structure.padded, padded)):
            if table is not None:
                buffer[: len(table)].copy_(table, non_blocking=True)
        if structure.header.route is Route.DENSE:
            bits.pack(mask, packed)
    return buffers


def _mask(parts: Sequence[Tensor], name: str, sizes: Sequence[int], index: int) -> routes.Mask:
    header = _remembered[(name, *sizes)][index].header if name else Header.of(parts[0].tolist())
    return routes.Mask(header, *parts[1:])


def _attention_fake(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _size = q.shape
    return q.new_empty(q.shape), q.new_empty(batch * queries * heads, dtype=torch.promote_types(q.dtype, torch.float32))


def _products(q: Tensor, k: Tensor) -> int:
    """The FLOPs of one of attention's products. As PyTorch's counter does, it counts the hidden scores too."""
    return 2 * q.numel() * k.shape[1]


@define(
    f"(Tensor q, Tensor k, Tensor v, {_MASK}, bool trains) -> (Tensor, Tensor)",
    _attention_fake,
    flops=lambda q, k, *_: 2 * _products(q, k),
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Sequence[Tensor],
    name: str,
    sizes: Sequence[int],
    index: int,
    scale: float,
    trains: bool,
) -> tuple[Tensor, Tensor]:
    return routes.forward(
        q.contiguous(), k.contiguous(), v.contiguous(), _mask(mask, name, sizes, index), scale, trains
    )


@define(
    f"(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_MASK}) -> (Tensor, Tensor, Tensor)",
    lambda grad, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)),
    flops=lambda grad, q, k, *_: 5 * _products(q, k),
)
def attention_backward(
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

"""The custom ops that hide a mask's route from the compiler, so that one graph serves every mask.

``coda::classify`` turns each mask into tensors whose shapes do not depend on its values: a header, two tables and the
mask's bits. Only what the route needs is written. The header is on the host, so reading it is no sync.

Masks that depend on shapes alone are classified once for each `name` and `sizes`, which then stand in for the header.
That keeps host tensors and syncs out of CUDA graphs. The names ``causal`` and ``full`` need no classification.

``coda::classify_live`` also picks the rows that a forward computes. Attention then gets those as one row of tokens.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.attention import live, routes, shared
from coda_inductor.attention.form import Form
from coda_inductor.attention.kernels import cuda, dense
from coda_inductor.attention.kernels.problem import is_capturing
from coda_inductor.attention.masks import PARTS, Mask
from coda_inductor.attention.structure import HEADER_LENGTH, Header, Keyless, Route, Structure, most_bounds, recover
from coda_inductor.operators import define

_CALL = "Tensor[] mask, Tensor[] biases, str name, SymInt[] sizes, int index, str form"
_SOURCE = "str recipe, SymInt[] recipe_sizes, Tensor[] sources"
_BUFFERS = PARTS - 1

_remembered: dict[tuple[str | int, ...], list[Structure]] = {}


def _buffers(masks: Sequence[Tensor], spans: object, grids: Sequence[int], name: str, *_: object) -> list[Tensor]:
    """`grids` holds the batch size and the numbers of queries and keys of each mask. One with no keys needs no bits."""
    buffers = []
    for mask, batch, queries in zip(masks, grids[::3], grids[1::3], strict=True):
        buffers += [
            torch.empty(HEADER_LENGTH, dtype=torch.int64, device=mask.device if name else "cpu"),
            mask.new_empty(most_bounds(batch, queries), dtype=torch.int32),
            mask.new_empty(2 * batch * queries, dtype=torch.int64),
            mask.new_empty(mask.shape[0] * mask.shape[1] * dense.row_bytes(mask.shape[2]), dtype=torch.uint8),
        ]
    return buffers


def _fetch(spans: Sequence[Tensor]) -> list[Tensor]:
    """Bring every mask's spans to the host, in the forward's one sync, unless a CUDA graph is being captured."""
    if is_capturing(spans[0]):
        return list(spans)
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
    """`spans` are on the host, unless a CUDA graph is being captured. Its replay may bring any other values."""
    if is_capturing(masks[0]):
        _say_that_capture_is_dense()
        found = [
            Structure(Header(Route.DENSE, keyless=Keyless.OTHER, sunk=len(x) > 3, real=-(len(x) > 3))) for x in spans
        ]
    else:
        found = [recover(fetched, *grids[3 * i : 3 * i + 3]) for i, fetched in enumerate(spans)]
    for i, (mask, (header, *tables)) in enumerate(zip(masks, found, strict=True)):
        if header.route is Route.DENSE or (len(spans[i]) > 3 and (header.keyless or header.sunk)):
            header = header._replace(mask_batch=mask.shape[0], mask_queries=mask.shape[1])
        found[i] = Structure(header._replace(batch=grids[3 * i]), *tables)
    return found


def _pinned(table: Tensor, like: Tensor) -> Tensor:
    return table.pin_memory() if like.is_cuda and table.is_cpu else table


def _send(table: Tensor, buffer: Tensor) -> Tensor:
    """Into the start of `buffer`, with no wait."""
    buffer[: len(table)].copy_(_pinned(table, buffer), non_blocking=True)
    return buffer


def _fill(buffers: list[Tensor], masks: Sequence[Tensor], structures: list[Structure]) -> list[Structure]:
    cudnn = int(cuda.prefers_cudnn(masks[0].device))
    structures = [  # Pinned, so that no copy waits, and a CUDA graph can copy remembered tables again.
        Structure(header._replace(cudnn=cudnn), *(_pinned(x, masks[0]) if x is not None else x for x in tables))
        for header, *tables in structures
    ]
    for index, (mask, structure) in enumerate(zip(masks, structures, strict=True)):
        header, bounds, padded, packed = buffers[index * _BUFFERS : (index + 1) * _BUFFERS]
        if header.is_cpu:
            header.copy_(header.new_tensor(structure.header.flat()))
        for table, buffer in ((structure.bounds, bounds), (structure.padded, padded)):
            if table is not None:
                _send(table, buffer)
        if structure.header.mask_batch:
            dense.pack(mask, packed)
    return structures


@define(
    f"(Tensor[] masks, Tensor[] spans, SymInt[] grids, str name, SymInt[] sizes, bool advises, {_SOURCE}) -> Tensor[]",
    _buffers,
)
def classify(
    masks: Sequence[Tensor],
    spans: Sequence[Tensor],
    grids: Sequence[int],
    name: str,
    sizes: Sequence[int],
    advises: bool,
    *source: Any,
) -> list[Tensor]:
    def find() -> list[Structure]:
        fetched = _fetch(spans)
        found = _structures(masks, fetched, grids)
        whole = found[0].header.route is Route.FULL or is_capturing(masks[0])
        if advises and not (name or live.advised or whole) and grids[1] == grids[2]:
            live.advise(fetched[0], *grids[:2])
        return found

    buffers = _buffers(masks, spans, grids, name)
    structures = _fill(buffers, masks, _remembered.get((name, *sizes)) or shared.recall(find, *source))
    if name:
        _remembered[(name, *sizes)] = structures
    return buffers


def _live_buffers(
    masks: Sequence[Tensor], spans: object, grids: Sequence[int], read: Tensor, *rest: Any
) -> list[Tensor]:
    """With real tensors, the last of `rest` is how many rows are computed."""
    count = rest[-1] if private.has_data(read) else private.size_from_data(read, live.FEWEST)
    own = [read.new_empty(3 * read.numel(), dtype=torch.int32) for _ in masks]
    rows = (read.new_empty(size, dtype=torch.int64) for size in (count, read.numel()))
    return [*_buffers(masks, spans, grids, ""), *own, *rows]


def _live_rows(
    masks: Sequence[Tensor], spans: Sequence[Tensor], grids: Sequence[int], read: Tensor, keyless_read: Sequence[bool]
) -> tuple[list[Structure], list[Tensor], Tensor, Tensor]:
    *spans, wanted = _fetch([*spans, read.int()])
    needed = None if is_capturing(read) else live.needed(spans, wanted.bool(), keyless_read)
    compacted = None if needed is None else live.compacted(spans, needed)
    index = place = torch.arange(read.numel(), device=wanted.device)
    if needed is not None and compacted is not None:
        index, place = needed.flatten().nonzero()[:, 0], needed.flatten().cumsum(0) - 1
    structures = [each.structure for each in compacted] if compacted else _structures(masks, spans, grids)
    place = place if needed is None else place.where(needed.flatten(), -1)
    tables = [_pinned(each.spans.flatten(), read) for each in compacted or ()]
    return structures, tables, _pinned(index, read), _pinned(place, read)


@define(
    f"(Tensor[] masks, Tensor[] spans, SymInt[] grids, Tensor read, bool[] keyless_read, {_SOURCE}) -> Tensor[]",
    _live_buffers,
)
def classify_live(
    masks: Sequence[Tensor],
    spans: Sequence[Tensor],
    grids: Sequence[int],
    read: Tensor,
    keyless_read: Sequence[bool],
    *source: Any,
) -> list[Tensor]:
    """For attention on the rows that are computed: as `classify`, and then each mask's spans over them.

    Last come those rows' positions, and each position's place among them, which is -1 unless it is live.
    """
    find = functools.partial(_live_rows, masks, spans, grids, read, keyless_read)
    structures, tables, index, place = shared.recall(find, *source)
    *buffers, sent_index, sent_place = _live_buffers(masks, spans, grids, read, len(index))
    _fill(buffers, masks, structures)
    for table, buffer in zip(tables, buffers[-len(masks) :], strict=False):
        _send(table, buffer)
    return [*buffers, _send(index, sent_index), _send(place, sent_place)]


def constant_header(name: str, cudnn: bool, batch: int, queries: int, keys: int) -> Header:
    route = Route[name.upper()]
    return Header(
        route, batch * queries * (keys + 1) // 2 if route is Route.CAUSAL else batch * queries * keys, cudnn=cudnn
    )


def attention_of(q: Tensor, k: Tensor, v: Tensor, state: Tensor, *call: Any) -> routes.Attention:
    """For a constant mask, `index` tells whether PyTorch preferred cuDNN while the graph was compiled."""
    parts, biases, name, sizes, index, form = call
    if not parts:
        header = constant_header(name, index, q.shape[0], q.shape[1], k.shape[1])
    else:
        header = _remembered[(name, *sizes)][index].header if name else Header.of(parts[0].tolist())
    mask, (q, k, v) = Mask(header, biases, parts[1:PARTS]), (x.contiguous() for x in (q, k, v))
    if len(parts) > PARTS and header.batch:
        q, k, v = (x.view(header.batch, -1, *x.shape[2:]) for x in (q, k, v))
    elif len(parts) > PARTS:
        mask = Mask(header, (), (*parts[1 : PARTS - 1], parts[PARTS][: 3 * q.shape[1]].view(3, 1, -1)))
    return routes.Attention(q, k, v, mask, Form.loads(form), state)


def _forward(q: Tensor, k: Tensor, v: Tensor, state: Tensor, *call: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse = attention_of(q, k, v, state, *call).forward()
    return out.view(*q.shape[:3], -1), lse.view(-1, *q.shape[:2]), state


def _results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[2], *q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(*q.shape[:3], v.shape[3]), lse, q.new_empty(routes.STATE, dtype=torch.int64)


def _gradients(*arguments: Any) -> list[Tensor]:
    biases, learned = arguments[8], Form.loads(arguments[-1]).learned
    return [x.new_empty(x.shape) for x in (*arguments[1:4], *(biases[i] for i in learned))]


def _flops(q: Tensor, k: Tensor, v: Tensor, *_: object, with_keys: int = 1, with_values: int = 1) -> int:
    """Of so many products of either head size. As PyTorch's counter does, it counts the hidden scores too."""
    return 2 * q.shape[0] * q.shape[1] * q.shape[2] * k.shape[1] * (with_keys * q.shape[3] + with_values * v.shape[3])


@define(f"(Tensor q, Tensor k, Tensor v, {_CALL}) -> (Tensor, Tensor, Tensor)", _results, flops=_flops)
def attention(q: Tensor, k: Tensor, v: Tensor, *call: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its log-sum-exp, and what dropout drew."""
    return _forward(q, k, v, q.new_empty(routes.STATE, dtype=torch.int64), *call)


@define(
    f"(Tensor q, Tensor k, Tensor v, Tensor nonce, {_CALL}) -> (Tensor, Tensor, Tensor)",
    _results,
    flops=_flops,
    random=True,
)
def attention_with_dropout(q: Tensor, k: Tensor, v: Tensor, nonce: Tensor, *call: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A random `nonce` keeps the compiler from merging two calls on the same operands."""
    return _forward(q, k, v, q.new_zeros(routes.STATE, dtype=torch.int64), *call)


@define(
    f"(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor state, {_CALL}) -> Tensor[]",
    _gradients,
    flops=lambda grad, q, k, v, *_: _flops(q, k, v, with_keys=3, with_values=2),
)
def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any
) -> list[Tensor]:
    """The gradients of q, k, v and the learned biases."""
    call = attention_of(q, k, v, *rest)
    grid = call.whole.q.shape[:2]
    grad, out = (x.contiguous().view(*grid, *x.shape[2:]) for x in (grad, out))
    found = call.backward(grad, out, lse.contiguous().view(-1, *grid))
    return [*(gradient.view(x.shape) for gradient, x in zip(found, (q, k, v), strict=False)), *found[3:]]

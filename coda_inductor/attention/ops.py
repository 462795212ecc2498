"""The custom ops that hide a mask's route from the compiler, so that one graph serves every mask.

``coda::classify`` turns each mask into tensors whose shapes do not depend on its values: a header, two tables and the
mask's bits. Only what the route needs is written. The header is on the host, so reading it is no sync.

Masks that depend on shapes alone are classified once for each `name` and `sizes`, which then stand in for the header.
That keeps host tensors and syncs out of CUDA graphs. The names ``causal`` and ``full`` need no classification.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_inductor.attention import routes
from coda_inductor.attention.form import Form
from coda_inductor.attention.kernels import cuda, dense
from coda_inductor.attention.masks import PARTS, Mask
from coda_inductor.attention.structure import HEADER_LENGTH, Header, Keyless, Route, Structure, most_bounds, recover
from coda_inductor.operators import define

_CALL = "Tensor[] mask, Tensor[] biases, str name, SymInt[] sizes, int index, str form"
_BUFFERS = PARTS - 1

_remembered: dict[tuple[str | int, ...], list[Structure]] = {}


def _buffers(masks: Sequence[Tensor], spans: object, grids: Sequence[int], name: str, sizes: object) -> list[Tensor]:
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
        found = [
            Structure(Header(Route.DENSE, keyless=Keyless.OTHER, sunk=len(x) > 3, real=-(len(x) > 3))) for x in spans
        ]
    else:
        found = [recover(fetched, *grids[3 * i : 3 * i + 3]) for i, fetched in enumerate(_fetch(spans))]
    for i, (mask, (header, *tables)) in enumerate(zip(masks, found, strict=True)):
        if header.route is Route.DENSE or (len(spans[i]) > 3 and (header.keyless or header.sunk)):
            header = header._replace(mask_batch=mask.shape[0], mask_queries=mask.shape[1])
        found[i] = Structure(header, *(x.pin_memory() if x is not None and mask.is_cuda else x for x in tables))
    return found


@define("(Tensor[] masks, Tensor[] spans, SymInt[] grids, str name, SymInt[] sizes) -> Tensor[]", _buffers)
def classify(
    masks: Sequence[Tensor], spans: Sequence[Tensor], grids: Sequence[int], name: str, sizes: Sequence[int]
) -> list[Tensor]:
    buffers = _buffers(masks, spans, grids, name, sizes)
    structures = _remembered.get((name, *sizes)) or _structures(masks, spans, grids)
    cudnn = int(cuda.prefers_cudnn(masks[0].device))
    structures = [structure._replace(header=structure.header._replace(cudnn=cudnn)) for structure in structures]
    if name:
        _remembered[(name, *sizes)] = structures
    for index, (mask, structure) in enumerate(zip(masks, structures, strict=True)):
        header, bounds, padded, packed = buffers[index * _BUFFERS : (index + 1) * _BUFFERS]
        if not name:
            header.copy_(header.new_tensor(structure.header.flat()))
        for table, buffer in ((structure.bounds, bounds), (structure.padded, padded)):
            if table is not None:
                buffer[: len(table)].copy_(table, non_blocking=True)
        if structure.header.mask_batch:
            dense.pack(mask, packed)
    return buffers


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
    mask = Mask(header, biases, parts[1:])
    return routes.Attention(q.contiguous(), k.contiguous(), v.contiguous(), mask, Form.loads(form), state)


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
    state = q.new_empty(routes.STATE, dtype=torch.int64)
    return *attention_of(q, k, v, state, *call).forward(), state


@define(
    f"(Tensor q, Tensor k, Tensor v, Tensor nonce, {_CALL}) -> (Tensor, Tensor, Tensor)",
    _results,
    flops=_flops,
    random=True,
)
def attention_with_dropout(q: Tensor, k: Tensor, v: Tensor, nonce: Tensor, *call: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A random `nonce` keeps the compiler from merging two calls on the same operands."""
    state = q.new_zeros(routes.STATE, dtype=torch.int64)
    return *attention_of(q, k, v, state, *call).forward(), state


@define(
    f"(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor state, {_CALL}) -> Tensor[]",
    _gradients,
    flops=lambda grad, q, k, v, *_: _flops(q, k, v, with_keys=3, with_values=2),
)
def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any
) -> list[Tensor]:
    """The gradients of q, k, v and the learned biases."""
    return list(attention_of(q, k, v, *rest).backward(grad.contiguous(), out.contiguous(), lse.contiguous()))

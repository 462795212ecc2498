"""The functions that the rewrite puts into a graph.

`index` holds the positions that are computed, and `place` each position's row among those, or -1 unless it is live.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_inductor import tree
from coda_inductor.attention.inserted import attend
from coda_inductor.reparam.runtime import skipped


def read_rows(like: Tensor, grid: Sequence[int], losses: Sequence[Any], cuts: Sequence[Any]) -> Tensor:
    """The positions that a loss or an index in the graph reads, as [batch, length]."""
    found = [like.new_zeros(grid, dtype=torch.bool)]
    for terms, labels, is_flat in map(tree.decode, losses):
        found.append(terms.counted(labels, (math.prod(grid),) if is_flat else grid, like.device).view(grid))
    for own in cuts:
        picked = found[0].clone()
        picked[tuple(slice(*bounds) for bounds in own)] = True
        found.append(picked)
    return functools.reduce(torch.logical_or, found)


def is_live(place: Tensor) -> Tensor:
    return place >= 0


def _spread(rows: Tensor, place: Tensor) -> Tensor:
    return rows[place.clamp_min(0)].masked_fill(_beside(place, rows) < 0, 0)


def _beside(vector: Tensor, rows: Tensor) -> Tensor:
    return vector if rows.dim() == 1 else vector[:, None]


class _Move(torch.autograd.Function):
    """Both directions are gathers, so that no sum is atomic."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, place: Tensor, spreads: bool) -> Tensor:
        ctx.save_for_backward(index, place)
        ctx.spreads = spreads
        return _spread(rows, place) if spreads else rows[index]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        index, place = ctx.saved_tensors
        if not ctx.spreads:
            return _spread(gradient, place), None, None, None
        live = torch.ops.coda.unreached(gradient, _beside(place, gradient) >= 0)
        return gradient[index].masked_fill(~live[index], 0), None, None, None


def take(x: Tensor, axes: Sequence[int], index: Tensor, place: Tensor) -> Tensor:
    """The computed rows of `x`, whose tokens lie along `axes`, or else come first. A vector stays one."""
    x = x.movedim(tuple(axes), tuple(range(len(axes))))
    return _Move.apply(x if x.dim() == 1 else x.reshape(place.shape[0], -1), index, place, False)


def spread(rows: Tensor, layout: Any, index: Tensor, place: Tensor) -> Tensor:
    """All rows again, as the model holds them."""
    whole = _Move.apply(rows, index, place, True)
    return whole if layout is None else tree.decode(layout).restore(whole)


def zeroed(x: Tensor, axes: Sequence[int], place: Tensor) -> Tensor:
    live = is_live(place).view([x.shape[axis] for axis in axes] + [1] * (x.dim() - len(axes)))
    return skipped.zeroed(x, live.movedim(tuple(range(len(axes))), tuple(axes)))


def attend_rows(
    q: Tensor, k: Tensor, v: Tensor, heads: Sequence[int], mask: Any, rows: Any, *, sinks: Any, **options: Any
) -> Tensor:
    """Attention from matrices of the computed rows to another. `rows` are the grid, `index` and `place`."""
    q, k, v = (_in_heads(x, count) for x, count in zip((q, k, v), heads, strict=True))
    if sinks is not None:
        (batch, length), index, place = rows
        sinks = _in_heads(take(sinks.expand(batch, heads[0], length, -1), (0, 2), index, place), heads[0])
    return attend(q, k, v, mask, "", [], 0, sinks=sinks, **options).squeeze(0).transpose(0, 1).flatten(1)


def _in_heads(rows: Tensor, heads: int) -> Tensor:
    return rows.unflatten(1, (heads, -1)).transpose(0, 1)[None]

"""Matrices in e4m3, with a scale for each row of the GEMM's operand."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_inductor.epilogue.language import column, column_peak, row, row_peak, store, tile
from coda_inductor.lowering.plan import Side
from coda_inductor.reparam.runtime.runner import Results, Runner

E4M3 = torch.float8_e4m3fn
_OUTLIERS = (32, 16)
"""Either is one more step along K."""
_SMALLEST_GROUP = 16
_SAMPLED_ROWS = 32


class Cast(NamedTuple):
    """Matrices side by side along K, so that they share the `scale` of each row."""

    matrices: tuple[Tensor, ...]
    scale: Tensor


class Outliers(NamedTuple):
    """Columns that are multiplied in bf16."""

    columns: Tensor
    others: Tensor
    """For each column: zero if it is one of those, and else one."""


def outliers_of(x: Tensor) -> Outliers | None:
    """A few channels of a trained layer's input are far larger than the rest, and so cause half of FP8's error.

    They are the same in most rows, so a sample finds them. Taking the largest of each group of columns needs no sort.
    """
    rows, width = x.shape[0], int(x.shape[1])
    count = next((count for count in _OUTLIERS if width % count == 0 and width >= count * _SMALLEST_GROUP), 0)
    if not count or not statically_known_true(rows > 0):
        return None
    sample = x[torch.arange(1, 2 * _SAMPLED_ROWS, 2, device=x.device) * rows // (2 * _SAMPLED_ROWS)]
    places = torch.arange(width, device=x.device).view(-1, count)
    columns = sample.abs().amax(0).view(-1, count).argmax(0) * count + places[0]
    return Outliers(columns, (places != columns).flatten().float())


def scale_of(*peaks: Tensor) -> Tensor:
    """Takes the largest of `peaks` to e4m3's largest number. Unlike a power of two, it keeps a massive value exact.

    It is NaN for a peak that is not finite, which then shows in all that the scale multiplies.
    """
    peak = functools.reduce(torch.maximum, peaks).float()
    scale = (peak / torch.finfo(E4M3).max).clamp_min(torch.finfo(torch.float32).tiny)
    return scale.where(peak != 0, 1.0).where(peak < torch.inf, torch.nan)


def _steady(scale: Tensor) -> Tensor:
    """The next power of two, under which a weight rounds the same way until it changes itself."""
    fraction = 2**23 - 1
    return ((scale.view(torch.int32) + fraction) & ~fraction).view(torch.float32).where(scale == scale, scale)


def of_rows(
    runner: Runner, matrices: Sequence[Tensor], by_rows: bool, by_columns: Sequence[bool], apart: Outliers | None = None
) -> tuple[Cast | None, list[Side | None]]:
    """For a product along their columns if `by_rows`, and for a sum over each one's rows, from one pass.

    Its peaks are asked for in passes of their own, which a peephole moves into the epilogues that made the matrices.
    For the product, the columns that are set `apart` are zero.
    """
    runner, peaks = runner._replace(segments=None), []
    for x, summed in zip(matrices, by_columns, strict=True):
        results: Results = {"rows": row_peak(tile(x))} if by_rows else {}
        peaks += runner.launch(results | ({"columns": column_peak(tile(x))} if summed else {}))
    shared = scale_of(*(own["rows"] for own in peaks)) if by_rows else None
    inverse = None if shared is None else shared.reciprocal()
    scales = [scale_of(own["columns"]) if "columns" in own else None for own in peaks]
    parts: list[Results] = [{} for _ in matrices]
    for part, x, scale in zip(parts, matrices, scales, strict=True):
        if inverse is not None:
            part["rows"] = store(tile(x) * row(inverse) * (column(apart.others) if apart else 1), E4M3, scratch=True)
        if scale is not None:
            part["columns"] = store(tile(x) * column(scale.reciprocal()), E4M3, scratch=True, transposed=True)
    stored = runner.launch(*parts)
    cast = None if shared is None else Cast(tuple(own["rows"] for own in stored), shared)
    triples = zip(matrices, stored, scales, strict=True)
    return cast, [None if scale is None else Side(own["columns"].t(), x.dtype, scale) for x, own, scale in triples]


def of_weights(runner: Runner, weights: Sequence[Tensor]) -> Cast:
    """B operands, or stacks of them. Inductor finds a row's peak and casts it in one kernel, but transposes slowly."""
    if all(weight.dim() == 2 and weight.stride(0) == 1 for weight in weights):
        runner, stored = Runner(runner.target), [weight.t() for weight in weights]
        scale = _steady(scale_of(*(runner.one(column_peak(tile(x))) for x in stored)))
        casts = (runner.one(store(tile(x) * column(scale.reciprocal()), E4M3, transposed=True)) for x in stored)
        return Cast(tuple(cast[:, : x.shape[0]] for cast, x in zip(casts, stored, strict=True)), scale)
    scale = _steady(scale_of(*(weight.abs().amax(-1) for weight in weights)))
    inverse = scale.reciprocal()[..., None]
    return Cast(tuple((x * inverse).to(E4M3, memory_format=torch.contiguous_format) for x in weights), scale)

"""Matrices in e4m3, with a scale for each row of the GEMM's operand."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_inductor.epilogue.language import column, column_peak, row, row_peak, store, tile
from coda_inductor.lowering.plan import Side, in_rows
from coda_inductor.reparam.runtime.runner import Results, Runner

E4M3 = torch.float8_e4m3fn
_OUTLIERS = (32, 16)
"""Either is one more step along K."""
_SMALLEST_GROUP = 16
_SAMPLED_ROWS = 32
_WIDEST_ROW = 2**15
"""That one block of threads can hold."""


class Cast(NamedTuple):
    """Matrices side by side along K, so that they share the `scale` of each row."""

    matrices: tuple[Tensor, ...]
    scale: Tensor
    apart: Tensor | None = None
    """The first one's outlying columns, over that scale."""


def outliers_of(x: Tensor) -> Tensor | None:
    """The columns to multiply in bf16. A few channels of a trained layer's input cause half of FP8's error.

    They are the largest in most rows, so a sample finds them. Taking the largest of each group needs no sort.
    """
    rows, width = x.shape[0], int(x.shape[1])
    count = next((count for count in _OUTLIERS if width % count == 0 and width >= count * _SMALLEST_GROUP), 0)
    if not count or not statically_known_true(rows > 0):
        return None
    sample = x[torch.arange(1, 2 * _SAMPLED_ROWS, 2, device=x.device) * rows // (2 * _SAMPLED_ROWS)]
    return sample.abs().amax(0).view(-1, count).argmax(0) * count + torch.arange(count, device=x.device)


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
    runner: Runner, matrices: Sequence[Tensor], by_rows: bool, by_columns: Sequence[bool]
) -> tuple[Cast | None, list[Side | None]]:
    """For a product along their columns if `by_rows`, and for a sum over each one's rows, from one pass.

    Its peaks are asked for in passes of their own, which a peephole moves into the epilogues that made the matrices.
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
            part["rows"] = store(tile(x) * row(inverse), E4M3, scratch=True)
        if scale is not None:
            part["columns"] = store(tile(x) * column(scale.reciprocal()), E4M3, scratch=True, transposed=True)
    stored = runner.launch(*parts)
    cast = None if shared is None else Cast(tuple(own["rows"] for own in stored), shared)
    triples = zip(matrices, stored, scales, strict=True)
    return cast, [None if scale is None else Side(own["columns"].t(), x.dtype, scale) for x, own, scale in triples]


def of_input(runner: Runner, x: Tensor, columns: Tensor | None) -> Cast:
    """For a product alone. The outlying `columns` are zero in e4m3."""
    return _of_whole_rows(runner, [x], columns, is_weight=False)


def of_weights(runner: Runner, weights: Sequence[Tensor], columns: Tensor | None = None) -> Cast:
    """B operands, or stacks of them."""
    if not all(weight.dim() == 2 and weight.stride(0) == 1 for weight in weights):
        return _of_whole_rows(runner, weights, columns, is_weight=True)
    runner, stored = Runner(runner.target), [weight.t() for weight in weights]
    scale = _steady(scale_of(*(runner.one(column_peak(tile(x))) for x in stored)))
    casts = (runner.one(store(tile(x) * column(scale.reciprocal()), E4M3, transposed=True)) for x in stored)
    apart = None if columns is None else divided(weights[0][:, columns], scale)
    return Cast(tuple(cast[:, : x.shape[0]] for cast, x in zip(casts, stored, strict=True)), scale, apart)


def _of_whole_rows(runner: Runner, matrices: Sequence[Tensor], columns: Tensor | None, *, is_weight: bool) -> Cast:
    """One kernel finds a row's peak and casts it: ours, which takes the outliers along, or else Inductor's."""
    x = matrices[0]
    if runner.target.has_kernels and len(matrices) == 1 and x.dim() == 2 and int(x.shape[1]) <= _WIDEST_ROW:
        matrix, scale, apart = torch.ops.coda.cast_rows(in_rows(x), columns, is_weight)
        return Cast((matrix,), scale, None if columns is None else apart)
    scale = scale_of(*(matrix.abs().amax(-1) for matrix in matrices))
    scale = _steady(scale) if is_weight else scale
    values = [matrix * scale.reciprocal()[..., None] for matrix in matrices]
    if columns is not None and not is_weight:
        values = [values[0].index_fill(1, columns, 0)]
    apart = None if columns is None else divided(x[:, columns], scale)
    return Cast(tuple(value.to(E4M3, memory_format=torch.contiguous_format) for value in values), scale, apart)


def divided(matrix: Tensor, scale: Tensor) -> Tensor:
    """A term beside those in e4m3, since the epilogue scales the whole accumulator. In bf16: fp16 lacks the range."""
    return (matrix / scale[:, None]).to(torch.bfloat16).contiguous()

"""The ops of the kernels that are no epilogue programs."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coda_inductor.epilogue import blocks
from coda_inductor.lowering.plan import DRAW_LEVELS
from coda_inductor.operators import define, dequantise


@define(
    "(Tensor[] tensors, bool by_kernel, Tensor? known) -> Tensor",
    lambda tensors, *_: tensors[0].new_empty(1 + blocks.count(tensors[0].shape[0]), dtype=torch.int32),
)
def nonzero_blocks(tensors: Sequence[Tensor], by_kernel: bool, known: Tensor | None) -> Tensor:
    """`blocks.nonzero` of tensors whose rows are contiguous. Only the kernel takes a list of `known` live blocks."""
    return _triton("blocks").nonzero(tensors, known) if by_kernel else blocks.nonzero(tensors)


@define(
    "(Tensor[] partials, str dtype) -> Tensor[]",
    lambda partials, dtype: [x.new_empty(x.shape[1:], dtype=getattr(torch, dtype)) for x in partials],
    checked=False,
)
def sums(partials: Sequence[Tensor], dtype: str) -> list[Tensor]:
    """Of each of some launches' `partials` along its first axis."""
    return _triton("sums").summed(partials, getattr(torch, dtype))


@define(
    "(Tensor seed, SymInt rows, int width, float p) -> Tensor",
    lambda seed, rows, width, p: seed.new_empty(rows, width, dtype=torch.bool),
)
def draws(seed: Tensor, rows: int, width: int, p: float) -> Tensor:
    """Truth values that follow from an int64 `seed`, and of which the share `p` is false."""
    if seed.is_cuda and not torch.version.hip:
        return _triton("draws").drawn(seed, rows * width, p).view(rows, width)
    levels = np.random.default_rng(int(seed)).integers(DRAW_LEVELS, size=(rows, width), dtype=np.int32)
    return torch.from_numpy(levels >= round(p * DRAW_LEVELS)).to(seed.device)


@define(
    "(Tensor packed, int[] shape, Tensor scales, int block, str kind, Tensor[] nested, ScalarType dtype) -> Tensor",
    lambda packed, shape, scales, block, kind, nested, dtype: packed.new_empty(shape, dtype=dtype),
)
def unpack(
    packed: Tensor, shape: Sequence[int], scales: Tensor, block: int, kind: str, nested: Sequence[Tensor], dtype: Any
) -> Tensor:
    """``coda::dequantise`` in one launch."""
    if packed.data_ptr() % torch.int32.itemsize:
        return dequantise(packed, shape, scales, block, kind, nested, dtype)
    _triton("unpack").unpack(packed, scales, block, kind, nested, out := packed.new_empty(shape, dtype=dtype))
    return out


def _cast(x: Tensor, columns: Tensor | None, is_weight: bool) -> tuple[Tensor, Tensor, Tensor]:
    apart = x.new_empty(x.shape[0], 0 if columns is None else columns.shape[0], dtype=torch.bfloat16)
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(x.shape[0], dtype=torch.float32), apart


@define("(Tensor x, Tensor? columns, bool is_weight) -> (Tensor, Tensor, Tensor)", _cast)
def cast_rows(x: Tensor, columns: Tensor | None, is_weight: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`x` over its rows' scales in e4m3, those scales, and the same of its `columns` in bf16.

    Each row is contiguous. A weight's scales are powers of two, and an input's `columns` are zero in e4m3.
    """
    _triton("casts").cast(x, columns, is_weight, results := _cast(x, columns, is_weight))
    return results


@functools.cache
def _triton(module: str) -> Any:
    return importlib.import_module(f"coda_inductor.lowering.triton.{module}")

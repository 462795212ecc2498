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
from coda_inductor.operators import define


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


@functools.cache
def _triton(module: str) -> Any:
    return importlib.import_module(f"coda_inductor.lowering.triton.{module}")

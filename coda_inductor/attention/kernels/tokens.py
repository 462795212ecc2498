"""Copies between all tokens and some of them. On a GPU, a flag that stays there can call a copy off."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

_BLOCKS, _LANES = 2048, 1024


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("coda_inductor.attention.kernels.tokens_triton")


def _by_kernel(x: Tensor) -> bool:
    return x.is_cuda


def any_nonzero(x: Tensor, rows: Tensor) -> Tensor:
    """An int32 flag: whether anything in these `rows` of the contiguous `x` is not zero."""
    if not _by_kernel(x):
        return x[rows].any().int()
    flag = x.new_zeros((), dtype=torch.int32)
    with torch.cuda.device_of(x):
        _kernels().any_nonzero[(_BLOCKS,)](x, rows, flag, len(rows), x[0].numel(), _LANES)
    return flag


def move(source: Tensor, read: Tensor | None, target: Tensor, written: Tensor | None, flag: Tensor | None) -> None:
    """``target[written] = source[read]``, where None stands for all rows. With neither list, it adds."""
    count = len(next(x for x in (read, written, source) if x is not None))
    if _by_kernel(source):
        with torch.cuda.device_of(source):
            _kernels().move[(_BLOCKS,)](source, read, target, written, flag, count, source[0].numel(), _LANES)
    elif flag is None or flag:
        rows = source if read is None else source[read]
        target[... if written is None else written] = target + rows if read is None and written is None else rows

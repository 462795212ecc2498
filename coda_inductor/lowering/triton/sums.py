"""Finishes several sums in one launch. Each block takes some columns of one of them, and adds in a fixed order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.epilogue.language import dtype_name
from coda_inductor.lowering.plan import MOST_SUMS
from coda_inductor.lowering.triton import compiler
from coda_inductor.lowering.triton.plain import Plain, pointer

_FEW = 16
_FLAT, _TALL = (1, 2048), (128, 32)
"""The addends and the columns that a block reads at a time: for `_FEW` addends, and for more."""
_UNUSED = 2**31 - 1


def summed(partials: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Each of the contiguous fp32 `partials` along its first axis. An addend is a multiple of 16 elements."""
    index = partials[0].get_device()
    if not private.is_current(index):
        with torch.cuda.device(index):
            return summed(partials, dtype)
    empty, results, blocks = private.allocator(index), [], 0
    arguments: list[Any] = []
    for x in partials:
        shape, strides = tuple(x.shape), x.stride()
        results.append(result := empty(shape[1:], strides[1:], dtype))
        arguments += (pointer(x), pointer(result), width := result.numel(), shape[0], blocks)
        blocks += -(-width // (_FLAT if shape[0] <= _FEW else _TALL)[1])
    _launcher(dtype, index)(blocks, *arguments, *[*arguments[:4], _UNUSED] * (MOST_SUMS - len(partials)))
    return results


def kernel(dtype: torch.dtype) -> Plain:
    own = {"x": "*fp32", "out": "*" + compiler.TYPES[dtype_name(dtype)], "width": "i32", "count": "i32", "first": "i32"}
    types = {f"{name}{i}": kind for i in range(MOST_SUMS) for name, kind in own.items()}
    lines = [f"{name} = {name}0" for name in own]
    for i in range(1, MOST_SUMS):
        lines += [f"{name} = tl.where(tl.program_id(0) >= first{i}, {name}{i}, {name})" for name in own]
    for branch, (rows, lanes) in ((f"if count <= {_FEW}:", _FLAT), ("else:", _TALL)):
        lines += [branch, f"    sum_columns(x, out, width, count, tl.program_id(0) - first, {rows}, {lanes})"]
    return Plain.of("coda_pass_sums", types, lines, tuple(i for i in range(len(types)) if i % len(own) < 3))


@functools.cache
def _launcher(dtype: torch.dtype, index: int) -> Callable[..., None]:
    return kernel(dtype).launcher(index)

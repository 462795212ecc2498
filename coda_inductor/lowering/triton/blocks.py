"""Finds the live blocks of some tensors: one kernel flags slices of rows, and a second one lists the blocks."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from coda_inductor import torch_private as private
from coda_inductor.epilogue import blocks
from coda_inductor.epilogue.language import dtype_name
from coda_inductor.epilogue.program import BLOCK
from coda_inductor.lowering.triton import compiler, device, kernel
from coda_inductor.lowering.triton.tiling import VECTOR_BYTES

_SLICE = 16
"""The rows that one block of threads reads. Dead ones must be read to their end, by many at once."""

Scanned = tuple[torch.dtype, int, bool]
"""A tensor's dtype, its width, and whether it is aligned."""


def nonzero(tensors: Sequence[Tensor], known: Tensor | None = None) -> Tensor:
    """The blocks that a `known` list has as live are so, unread."""
    like = tensors[0]
    rows, index = like.shape[0], like.get_device()
    if not rows:
        return like.new_zeros(1, dtype=torch.int32)
    if index >= 0 and index != private.current_device():
        with torch.cuda.device(index):
            return nonzero(tensors, known)
    count = blocks.count(rows)
    flags, listed = (like.new_empty(size, dtype=torch.int32) for size in (count * BLOCK // _SLICE, 1 + count))
    scanned = tuple((x.dtype, x.numel() // rows, not x.data_ptr() % VECTOR_BYTES) for x in tensors)
    flag, order = _launchers(scanned, known is not None, index)
    flag(len(flags), *tensors, flags, flags if known is None else known, rows)
    order(1, flags, listed, count)
    return listed


def kernels(tensors: Sequence[Scanned], known: bool = False) -> list[tuple[kernel.Source, dict[str, str], list[int]]]:
    """Each with its parameters' types, and the positions of the aligned ones."""
    each, lines = BLOCK // _SLICE, ["own, found = tl.program_id(0), tl.full((), 0, tl.int32)"]
    if known:
        lines.append(f"own, found = listed(known, own, {each}), (own < tl.load(known) * {each}).to(tl.int32)")
    lines += [f"start = own.to(tl.int64) * {_SLICE}", f"stop = tl.minimum(start + {_SLICE}, M)"]
    for i, (_, width, _) in enumerate(tensors):
        lines += ["if found == 0:", f"    found = holds_nonzero(x{i}, start * {width}, stop * {width})"]
    lines.append("tl.store(flags + own, found)")
    read = {f"x{i}": "*" + compiler.TYPES[dtype_name(dtype)] for i, (dtype, _, _) in enumerate(tensors)}
    read |= {"flags": "*i32", "known": "*i32", "M": "i32"}
    name = f"coda_pass_nonzero_{hashlib.sha256(repr((tensors, known)).encode()).hexdigest()[:8]}"
    listing = {"flags": "*i32", "blocks": "*i32", "M": "i32"}
    return [
        (kernel.module(name, list(read), lines), read, [i for i, (_, _, aligned) in enumerate(tensors) if aligned]),
        (kernel.module("coda_pass_list", list(listing), [f"list_blocks(flags, blocks, M, {each})"]), listing, []),
    ]


def build(source: kernel.Source, types: dict[str, str], aligned: list[int], capability: int) -> Any:
    hints = {(i,): [["tt.divisibility", VECTOR_BYTES]] for i in aligned}
    typed = ASTSource(compiler.load(source), types, attrs=hints)
    return triton.compile(typed, target=GPUTarget("cuda", capability, 32), options={"num_warps": 4})


@functools.cache
def _launchers(tensors: tuple[Scanned, ...], known: bool, index: int) -> list[Callable[..., None]]:
    def launcher(source: kernel.Source, types: dict[str, str], aligned: list[int]) -> Callable[..., None]:
        if device.INTERPRETED:
            return lambda grid, *arguments: compiler.load(source)[grid,](*arguments)
        major, minor = torch.cuda.get_device_capability(index)
        compiled = build(source, types, aligned, 10 * major + minor)
        return lambda grid, *arguments: compiled[grid, 1, 1](*arguments, stream=private.current_raw_stream(index))

    return [launcher(*each) for each in kernels(tensors, known)]

"""Finds the live blocks of some tensors: one kernel flags slices of rows, and a second one lists the blocks."""

import functools
import hashlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.epilogue import blocks
from coda_inductor.epilogue.language import dtype_name
from coda_inductor.epilogue.program import BLOCK
from coda_inductor.lowering.plan import extents
from coda_inductor.lowering.triton import compiler
from coda_inductor.lowering.triton.plain import Plain, pointer
from coda_inductor.lowering.triton.tiling import VECTOR_BYTES

_SLICE = 16
"""The rows that one block of threads reads. Dead ones must be read to their end, by many at once."""

Scanned = tuple[torch.dtype, int, int, bool]
"""A tensor's dtype, its `extents`, and whether it is aligned."""


def nonzero(tensors: Sequence[Tensor], known: Tensor | None = None) -> Tensor:
    """The blocks that a `known` list has as live are so, unread."""
    like = tensors[0]
    rows, index = like.shape[0], like.get_device()
    if not rows:
        return like.new_zeros(1, dtype=torch.int32)
    if not private.is_current(index):
        with torch.cuda.device(index):
            return nonzero(tensors, known)
    count, empty = blocks.count(rows), private.allocator(index)
    slices = count * BLOCK // _SLICE
    flags, listed = empty((slices,), (1,), torch.int32), empty((1 + count,), (1,), torch.int32)
    scanned = tuple((x.dtype, *extents(x), not x.data_ptr() % VECTOR_BYTES) for x in tensors)
    flag, order = _launchers(scanned, known is not None, index)
    flag(slices, *map(pointer, (*tensors, flags, flags if known is None else known)), rows)
    order(1, pointer(flags), pointer(listed), count)
    return listed


def kernels(tensors: Sequence[Scanned], known: bool = False) -> list[Plain]:
    each, lines = BLOCK // _SLICE, ["own, found = tl.program_id(0), tl.full((), 0, tl.int32)"]
    if known:
        lines.append(f"own, found = listed(known, own, {each}), (own < tl.load(known) * {each}).to(tl.int32)")
    lines += [f"start = own.to(tl.int64) * {_SLICE}", f"stop = tl.minimum(start + {_SLICE}, M)"]
    for i, (_, width, pitch, _) in enumerate(tensors):
        if pitch == width:
            lines += ["if found == 0:", f"    found = holds_nonzero(x{i}, start * {width}, stop * {width})"]
            continue
        lines += ["for row in range(start, stop):", "    if found == 0:"]
        lines.append(f"        found = holds_nonzero(x{i}, row * {pitch}, row * {pitch} + {width})")
    lines.append("tl.store(flags + own, found)")
    read = {f"x{i}": "*" + compiler.TYPES[dtype_name(dtype)] for i, (dtype, *_) in enumerate(tensors)}
    read |= {"flags": "*i32", "known": "*i32", "M": "i32"}
    name = f"coda_pass_nonzero_{hashlib.sha256(repr((tensors, known)).encode()).hexdigest()[:8]}"
    listing = {"flags": "*i32", "blocks": "*i32", "M": "i32"}
    return [
        Plain.of(name, read, lines, tuple(i for i, (*_, aligned) in enumerate(tensors) if aligned)),
        Plain.of("coda_pass_list", listing, [f"list_blocks(flags, blocks, M, {each})"]),
    ]


@functools.cache
def _launchers(tensors: tuple[Scanned, ...], known: bool, index: int) -> list[Callable[..., None]]:
    return [each.launcher(index) for each in kernels(tensors, known)]

"""Unpacks a 4-bit weight in one launch, to the very bits that bitsandbytes gives in up to three."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.epilogue.language import dtype_name
from coda_inductor.lowering.triton import compiler
from coda_inductor.lowering.triton.plain import Plain, pointer
from coda_inductor.operators import NESTED_BLOCK, dequantise

_CODES = 16
_EACH, _WORDS = 8, 512
"""The codes in one word, and the words of one block of threads."""


def unpack(packed: Tensor, scales: Tensor, block: int, kind: str, nested: Sequence[Tensor], out: Tensor) -> None:
    """Fills `out`, whose size is a multiple of eight. `packed` starts with a whole word."""
    index, words = packed.get_device(), out.numel() // _EACH
    if not private.is_current(index):
        with torch.cuda.device(index):
            return unpack(packed, scales, block, kind, nested, out)
    tensors = (out, packed, scales, *nested)
    launch = _launcher(out.dtype, block, bool(nested), index)
    launch(-(-words // _WORDS), *map(pointer, tensors), words, *_levels(kind, packed.device))


def kernel(dtype: torch.dtype, block: int, nested: bool) -> Plain:
    own = f"(word // {block // _EACH})"
    quantised = f"tl.load(table + tl.load(nested + {own}, inside, 0).to(tl.int32))"
    lines = [
        f"word = tl.program_id(0).to(tl.int64) * {_WORDS} + tl.arange(0, {_WORDS})[:, None]",
        f"inside, place, code = word < words, tl.arange(0, {_EACH})[None, :], tl.arange(0, {_CODES})",
        "codes = tl.load(packed.to(tl.pointer_type(tl.int32)) + word, inside, 0) >> 4 * (place ^ 1) & 15",
        f"scale = tl.load(scales + {own}{f' // {NESTED_BLOCK}' * nested}, inside, 0.0)",
        *[f"scale = {quantised} * scale + tl.load(offset)"] * nested,
        f"levels = tl.full(({_CODES},), 0.0, tl.float32)",
        *(f"levels = tl.where(code == {i}, level{i}, levels)" for i in range(_CODES)),
        f"values = tl.reshape(tl.gather(levels, tl.reshape(codes, ({_WORDS * _EACH},)), 0), codes.shape) * scale",
        f"tl.store(out + word * {_EACH} + place, narrow(values, out.dtype.element_ty), inside)",
    ]
    types = {"out": "*" + compiler.TYPES[dtype_name(dtype)], "packed": "*u8", "scales": "*fp32"}
    types |= {"nested": "*u8", "table": "*fp32", "offset": "*fp32"} if nested else {}
    types |= {"words": "i64"} | {f"level{i}": "fp32" for i in range(_CODES)}
    return Plain.of(f"coda_pass_unpack_{block}{'_nested' * nested}", types, lines, (0,))._replace(contracts=False)


@functools.cache
def _levels(kind: str, device: torch.device) -> list[float]:
    """What each code stands for, as bitsandbytes has it on that device."""
    codes = torch.arange(4 * _CODES, device=device).remainder(_CODES).byte()
    packed, one = codes[::2] << 4 | codes[1::2], torch.ones(1, dtype=torch.float32, device=device)
    return dequantise(packed[:, None], (1, len(codes)), one, len(codes), kind, (), torch.float32)[0, :_CODES].tolist()


@functools.cache
def _launcher(dtype: torch.dtype, block: int, nested: bool, index: int) -> Callable[..., None]:
    return kernel(dtype, block, nested).launcher(index)

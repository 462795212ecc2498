"""Casts to e4m3 with a scale for each row. A block holds a whole row, so it finds the peak in the same read."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.epilogue.language import dtype_name
from coda_inductor.lowering.triton import compiler
from coda_inductor.lowering.triton.plain import Plain, pointer
from coda_inductor.lowering.triton.tiling import VECTOR_BYTES

_LANES_PER_WARP = 1024


class Variant(NamedTuple):
    dtype: torch.dtype
    width: int
    apart: int
    """How many columns leave in bf16."""
    is_weight: bool
    aligned: bool = True


def cast(x: Tensor, columns: Tensor | None, is_weight: bool, results: tuple[Tensor, Tensor, Tensor]) -> None:
    """Fills the `results` of ``coda::cast_rows``."""
    (rows, width), index, pitch = x.shape, x.get_device(), x.stride(0)
    if not private.is_current(index):
        with torch.cuda.device(index):
            return cast(x, columns, is_weight, results)
    aligned = not (x.data_ptr() | pitch) % VECTOR_BYTES
    launch = _launcher(Variant(x.dtype, width, results[2].shape[1], is_weight, aligned), index)
    if rows:
        launch(rows, *map(pointer, (x, *results, x if columns is None else columns)), pitch)


def kernel(variant: Variant) -> Plain:
    dtype, width, apart, is_weight, aligned = variant
    lanes = triton.next_power_of_2(width)
    lines = [
        f"row, place = tl.program_id(0).to(tl.int64), tl.arange(0, {lanes})",
        "x += row * pitch",
        f"values = widen(tl.load(x + place, place < {width}, 0))",
    ]
    if apart:
        lines += [f"within = tl.arange(0, {apart})", "chosen = tl.load(columns + within)"]
        lines += ["outliers = widen(tl.load(x + chosen))"]
    lines += [f"scale = scale_of(tl.max(magnitude(values)), {is_weight})", "tl.store(scales + row, scale)"]
    if apart:
        lines.append(f"tl.store(apart + row * {apart} + within, narrow(tl.div_rn(outliers, scale), tl.bfloat16))")
    value = "narrow(values * tl.div_rn(1.0, scale), tl.float8e4nv)"
    lines.append(f"tl.store(out + row * {width} + place, {value}, place < {width})")
    if apart and not is_weight:  # Comparing each place with them would take the registers of a second block.
        zeros = f"narrow(tl.full(({apart},), 0.0, tl.float32), tl.float8e4nv)"
        lines += ["tl.debug_barrier()", f"tl.store(out + row * {width} + chosen, {zeros})"]
    types = {"x": "*" + compiler.TYPES[dtype_name(dtype)], "out": "*fp8e4nv", "scales": "*fp32", "apart": "*bf16"}
    types |= {"columns": "*i64", "pitch": "i64"}
    name = f"coda_pass_cast_{'weight' if is_weight else 'input'}_{width}_{apart}"
    plain = Plain.of(name, types, lines, (0, 1, 3, 5) if aligned else (1, 3))
    return plain._replace(warps=max(plain.warps, lanes // _LANES_PER_WARP))


@functools.cache
def _launcher(variant: Variant, index: int) -> Callable[..., None]:
    return kernel(variant).launcher(index)

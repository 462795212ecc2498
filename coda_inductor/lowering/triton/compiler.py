"""Turns a kernel's source into a Triton function, and that into a binary."""

import functools
import linecache
from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from coda_inductor import torch_private as private
from coda_inductor.epilogue.program import FP8, ITEMSIZE, Program
from coda_inductor.lowering.triton import device, kernel
from coda_inductor.lowering.triton.signature import Aligned, Signature
from coda_inductor.lowering.triton.tiling import VECTOR_BYTES, Tiling, shared_bytes

TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64", "int32": "i32", "bool": "i1"}
TYPES[FP8] = "fp8e4nv"


@functools.cache
def load(source: kernel.Source) -> Any:
    """Triton reads a function's text through `linecache`, so no file is written, and processes cannot race."""
    filename = f"<{source.name}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"__name__": source.name}
    exec(compile(source.text, filename, "exec"), scope)
    return scope[source.name]


def build(program: Program, tiling: Tiling, aligned: Aligned, capability: int) -> CompiledKernel:
    """Compiles for exactly the stated alignments, with as many of the planned stages as fit.

    Only the compiler knows how much shared memory the epilogue's changes of layout take.
    """
    if device.INTERPRETED:
        raise RuntimeError("Triton cannot compile a kernel in a process that started with TRITON_INTERPRET=1")
    signature = Signature(program)
    names = signature.names(tiling)
    types = dict.fromkeys(names, "i64") | {"M": "i32"} | signature.extras(tiling)
    divisors = {"shares": VECTOR_BYTES} if tiling.splits > 1 else {}
    for buffer, is_aligned in zip(signature.buffers, aligned, strict=True):
        if tiling.tma and buffer.multiplied:
            types[buffer.name] = f"tensordesc<{TYPES[buffer.dtype]}{buffer.block(tiling)}>"
            continue
        types[buffer.name] = f"*{TYPES[buffer.dtype]}"
        if is_aligned:
            divisors[buffer.name] = VECTOR_BYTES
            # A bound that may fall inside a vector would break the mainloop's loads up into single elements.
            for name in (*buffer.strides, *filter(None, [buffer.length])):
                divisors[name] = max(divisors.get(name, 1), VECTOR_BYTES // ITEMSIZE[buffer.dtype])
    hints = {(names.index(name),): [["tt.divisibility", divisor]] for name, divisor in divisors.items()}
    source = ASTSource(load(kernel.write(program, tiling)), types, attrs=hints)
    options = {"num_warps": tiling.warps, "enable_fp_fusion": True, "launch_pdl": bool(tiling.overlap)}
    if tiling.slots:  # Assertions are compiled only in this mode.
        options |= {"debug": True, "sanitize_overflow": False}
    for stages in range(tiling.stages, 0, -1):
        options["num_stages"] = stages
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        if compiled.metadata.shared <= shared_bytes(capability):
            break
    return compiled


def runner(compiled: CompiledKernel, index: int) -> Callable[..., None]:
    """Takes the number of blocks, and then the parameters. It leaves out Triton's slow launch hooks."""
    run = compiled.run  # which loads it on the current device, and so must come first
    fixed, stream = (compiled.function, compiled.packed_metadata, None, None, None), private.current_raw_stream
    return lambda grid, *arguments: run(grid, 1, 1, stream(index), *fixed, *arguments)

"""What a worker does so that a kernel's first launch finds it in Triton's cache."""

from collections.abc import Callable
from typing import Any

import triton
from triton.backends.nvidia import driver

from coda_inductor.lowering.triton import blocks, casts, draws, family, sums, unpack
from coda_inductor.lowering.triton.plain import Plain

_PLAIN: dict[str, Callable[..., Plain]] = {
    "sums": sums.kernel,
    "draws": lambda: draws.KERNEL,
    "unpack": unpack.kernel,
    "cast": lambda *variant: casts.kernel(casts.Variant(*variant)),
}


def build(directory: str, capability: int, kind: str, *arguments: Any) -> None:
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = directory
        for compiled in _compiled(capability, kind, arguments):
            if hasattr(driver, "make_launcher"):  # Triton 3.6 compiles C for each signature, which is as slow.
                driver.CudaLauncher(compiled.src, compiled.metadata)


def _compiled(capability: int, kind: str, arguments: Any) -> list[Any]:
    if kind == "program":
        program, plan = arguments
        return [family.compiled(program, plan, capability)]
    if kind == "blocks":
        return [kernel.build(capability) for kernel in blocks.kernels(*arguments)]
    return [_PLAIN[kind](*arguments).build(capability)]

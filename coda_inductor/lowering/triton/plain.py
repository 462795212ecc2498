"""Kernels that are no epilogue programs: they have no tiling, and few variants."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from coda_inductor.lowering.plan import capability_of
from coda_inductor.lowering.triton import compiler, device, kernel
from coda_inductor.lowering.triton.tiling import VECTOR_BYTES


class Plain(NamedTuple):
    source: kernel.Source
    types: dict[str, str]
    """Of its parameters."""
    aligned: tuple[int, ...] = ()
    """The positions of those that are multiples of 16."""
    warps: int = 4
    contracts: bool = True
    """Whether a product and a sum may be rounded as one."""

    @staticmethod
    def of(name: str, types: dict[str, str], lines: list[str], aligned: tuple[int, ...] = ()) -> "Plain":
        return Plain(kernel.module(name, list(types), lines), types, aligned)

    def build(self, capability: int) -> Any:
        hints = {(i,): [["tt.divisibility", VECTOR_BYTES]] for i in self.aligned}
        typed = ASTSource(compiler.load(self.source), self.types, attrs=hints)
        options = {"num_warps": self.warps, "enable_fp_fusion": self.contracts}
        return triton.compile(typed, target=GPUTarget("cuda", capability, 32), options=options)

    def launcher(self, index: int) -> Callable[..., None]:
        """For the current device, of that `index`. It takes the number of blocks, and then the parameters."""
        if device.INTERPRETED:
            return lambda grid, *arguments: compiler.load(self.source)[grid,](*arguments)
        return compiler.runner(self.build(capability_of(index)), index)


def pointer(tensor: torch.Tensor) -> Any:
    """Given a tensor, Triton would ask the driver about its address."""
    return tensor if device.INTERPRETED else tensor.data_ptr()

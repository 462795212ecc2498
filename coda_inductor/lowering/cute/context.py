"""What every thread of the kernel knows: the launch's arguments, and its own place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Int32, Uint8, cute

from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.cute.copies import Copier
from coda_inductor.lowering.cute.dsl import ceil_div
from coda_inductor.lowering.cute.schedule import Schedule
from coda_inductor.lowering.cute.tiling import TILE_K, WARPS, Placement


class Arguments(NamedTuple):
    """A launch's sizes and addresses. The buffers are the operands, and then the outputs."""

    rows: Any
    multiprocessors: Any
    group: Any
    depths: Sequence[Any]
    """K, for each A operand."""
    widths: Sequence[Any]
    """N, for each part."""
    addresses: Sequence[Any]
    strides: Sequence[Any]

    @staticmethod
    def split(program: Program, sizes: Sequence[Any], buffers: Sequence[Any]) -> Arguments:
        rows, multiprocessors, group, *rest = sizes
        depths, widths = rest[: len(program.a)], rest[len(program.a) :]
        return Arguments(rows, multiprocessors, group, depths, widths, buffers[0::2], buffers[1::2])


class Context:
    def __init__(self, placement: Placement, arguments: Arguments, copiers: dict[int, Copier]) -> None:
        self.placement, self.arguments, self.copiers = placement, arguments, copiers
        self.program, self.tiling = placement.program, placement.tiling
        self.thread = cute.arch.thread_idx()[0] & 127
        self.lane = self.thread & 31
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.warpgroup, self.warp = warp >> 2, warp & (WARPS - 1)
        self.shared = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(Uint8, 1024).toint()))
        self.schedule = Schedule(placement, arguments.rows, arguments.widths, arguments.group)
        self.k_tiles = [ceil_div(depth, TILE_K) for depth in arguments.depths]

    def full(self, stage: Any) -> Any:
        return self.shared + self.placement.barrier_base + stage * 8

    def empty(self, stage: Any) -> Any:
        return self.full(stage + self.placement.stages)

    def step_barrier(self, index: Any) -> Any:
        return self.full(index + 2 * self.placement.stages)

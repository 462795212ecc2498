"""What every thread of the kernel knows: the launch's arguments, and its own place."""

from __future__ import annotations

from typing import Any

from cutlass import Int32, Uint8, cute

from coda_inductor.lowering.cute.copies import Copier
from coda_inductor.lowering.cute.schedule import Arguments, Schedule
from coda_inductor.lowering.cute.tiling import WARPS, Placement


class Context:
    def __init__(self, placement: Placement, arguments: Arguments, copiers: dict[int, Copier]) -> None:
        self.placement, self.arguments, self.copiers = placement, arguments, copiers
        self.program, self.tiling = placement.program, placement.tiling
        self.thread = cute.arch.thread_idx()[0] & 127
        self.lane = self.thread & 31
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.warpgroup, self.warp = warp >> 2, warp & (WARPS - 1)
        self.shared = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(Uint8, 1024).toint()))

    def read_schedule(self) -> None:
        """It may depend on a list that the kernel before this one writes."""
        self.schedule = Schedule(self.placement, self.arguments)

    def full(self, stage: Any) -> Any:
        return self.shared + self.placement.barrier_base + stage * 8

    def empty(self, stage: Any) -> Any:
        return self.full(stage + self.placement.stages)

    def step_barrier(self, index: Any) -> Any:
        return self.full(index + 2 * self.placement.stages)

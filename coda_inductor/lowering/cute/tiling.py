"""How a program is laid out on one multiprocessor: tile shapes and shared memory. This is arithmetic only."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from coda_inductor.epilogue.program import BLOCK, FP8, ITEMSIZE, Part, Program
from coda_inductor.findings import Refusal
from coda_inductor.lowering import codes
from coda_inductor.lowering.plan import Plan

SHARED_BYTES = 227 * 1024
K_BYTES = 128
"""A stage holds this much of each row of A and B, whatever their dtype."""
MMA_ROWS = 64
WARP_ROWS = 16
WARPS = 4
"""In a warpgroup."""
_MIN_STAGES, _MAX_STAGES = 3, 8


def is_ragged(part: Part) -> bool:
    """Whether its rows may start anywhere in memory, so that no bulk copy can store them."""
    return part.width % 8 != 0


def half_stages(program: Program) -> dict[int, int]:
    """The A operands beside those in FP8, with the depth of half a stage, if none of them is deeper than that."""
    beside = [a for a in program.a if program.is_fp8 and program.operands[a].dtype != FP8]
    depths = {a: K_BYTES // 2 // ITEMSIZE[program.operands[a].dtype] for a in beside}
    return depths if all(0 < program.operands[a].width <= depths[a] for a in beside) else {}


class Tiling(NamedTuple):
    rows: int
    width: int
    """The accumulator of one warpgroup. Several accumulators share the width."""
    pingpong: int = 1
    """Whether the two warpgroups take turns on tiles of their own, or work on one tile of twice the rows."""
    cluster_m: int = 1
    cluster_n: int = 1
    """Neighbouring tiles whose multiprocessors share their loads of B, or of A."""
    step: int = 32
    """The columns that a warp takes through the epilogue at a time."""
    load_slots: int = 2
    store_slots: int = 2
    """How many steps' tile loads and stores can be under way."""
    group: int = 8
    """How many rows of clusters walk along N together, so that their A stays in the L2 cache."""
    streaming: int = 0
    """Whether the epilogue's stores are the first to leave the L2 cache, which keeps A and B there for longer."""
    prefetch: int = 0
    """The stages between two bands of the epilogue's tiles that the mainloop brings into the L2 cache. 0 for none."""
    overlap: int = 0
    """Under ping-pong: whether each warpgroup has slots of its own, so that two epilogues can run at once."""

    @staticmethod
    def of(plan: Plan) -> Tiling:
        return Tiling(**dict(plan.options))


@dataclass(frozen=True)
class Placement:
    """Offsets are in bytes from the start of shared memory."""

    program: Program
    tiling: Tiling

    @property
    def rows(self) -> int:
        return self.tiling.rows * self.workers

    @property
    def columns(self) -> int:
        return self.tiling.width // len(self.program.parts[0].b)

    @property
    def workers(self) -> int:
        """The warpgroups that work on one tile."""
        return 1 if self.tiling.pingpong else 2

    @property
    def owners(self) -> int:
        """The warpgroups that have slots of their own."""
        return 2 if self.tiling.overlap else self.workers

    @property
    def cluster(self) -> int:
        return self.tiling.cluster_m * self.tiling.cluster_n

    @property
    def steps(self) -> int:
        return self.tiling.rows // MMA_ROWS * (self.columns // self.tiling.step)

    def depth(self, operand: int) -> int:
        """A stage's extent along K, for an A or B operand."""
        return K_BYTES // ITEMSIZE[self.program.operands[operand].dtype]

    def refusal(self) -> Refusal | None:
        """Why this tiling cannot run the program, if it cannot."""
        for part in self.program.parts:
            if self.columns % part.period:
                return Refusal(codes.PAIR_CROSSES_TILE, f"groups of {part.period} columns do not fill a tile")
            for operand in self.loads(part):
                width = self.program.operands[operand].width
                if width != part.width and width % self.tiling.step:
                    return Refusal(codes.PAIR_CROSSES_TILE, f"a table repeats every {width} columns")
        if self.program.skips == "rows" and self.rows != BLOCK:
            return Refusal(codes.PROGRAM, f"a tile of {self.rows} rows is no block")
        if self.program.skips == "rows" and self.program.segmented and self.tiling.cluster_m > 1:
            return Refusal(codes.PROGRAM, "two tiles that share B may lie in different segments")
        if self.columns % self.tiling.step or self.columns % 32:
            return Refusal(codes.PROGRAM, f"{len(self.program.parts[0].b)} accumulators do not share a tile evenly")
        if self.stages < _MIN_STAGES or self.tiling.step * max(self._itemsizes, default=0) > 128:
            return Refusal(codes.PROGRAM, "the epilogue's tiles leave the mainloop too little shared memory")
        return None

    def plan(self) -> Plan:
        if refusal := self.refusal():
            raise refusal
        return Plan("cute", self.rows, self.columns, WARPS * self.workers, tuple(self.tiling._asdict().items()))

    # The mainloop's ring: every stage of A, then every stage of B.

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.tiling.width) * K_BYTES

    @cached_property
    def stages(self) -> int:
        rest = self._warp_bytes * WARPS * self.owners + 2 * self.vector_bytes + self._barrier_bytes
        return min(_MAX_STAGES, (SHARED_BYTES - rest) // self.stage_bytes)

    @property
    def b_ring(self) -> int:
        return self.stages * self.rows * K_BYTES

    # Each warp's slots for tile loads and stores. Under ping-pong the two warpgroups may take turns on them.

    @staticmethod
    def loads(part: Part) -> list[int]:
        return [op.attrs[0] for op in part.ops if op.name == "tile"]

    def buffer_bytes(self, dtype: str) -> int:
        return WARP_ROWS * self.tiling.step * ITEMSIZE[dtype]

    def load_dtypes(self, part: Part) -> list[str]:
        return [self.program.operands[operand].dtype for operand in self.loads(part)]

    @staticmethod
    def store_dtypes(part: Part) -> list[str]:
        return [output.dtype for output in part.outputs if output.sink == "store"]

    def load_buffer(self, part: Part, step: int, index: int) -> int:
        """Where warp 0 receives the part's `index`-th tile load. The next warp's buffer follows at once."""
        slot = step % self.tiling.load_slots
        return self._buffer(slot * self._load_bytes, self.load_dtypes(part)[:index])

    def store_buffer(self, part: Part, step: int, index: int) -> int:
        slot = step % self.tiling.store_slots
        before = self.tiling.load_slots * self._load_bytes + slot * self._store_bytes
        return self._buffer(before, self.store_dtypes(part)[:index])

    def _buffer(self, before: int, dtypes: list[str]) -> int:
        return self.stages * self.stage_bytes + (before + sum(map(self.buffer_bytes, dtypes))) * WARPS * self.owners

    @cached_property
    def _load_bytes(self) -> int:
        return max(sum(map(self.buffer_bytes, self.load_dtypes(part))) for part in self.program.parts)

    @cached_property
    def _store_bytes(self) -> int:
        return max(sum(map(self.buffer_bytes, self.store_dtypes(part))) for part in self.program.parts)

    @property
    def _warp_bytes(self) -> int:
        return self.tiling.load_slots * self._load_bytes + self.tiling.store_slots * self._store_bytes

    @property
    def _itemsizes(self) -> list[int]:
        return [ITEMSIZE[d] for part in self.program.parts for d in self.load_dtypes(part) + self.store_dtypes(part)]

    # Each warpgroup's copy of the tile's row and column vectors.

    def vectors(self, part: Part) -> dict[int, int]:
        """The offset of each vector operand within a warpgroup's copy. The key -1 gives the end."""
        offsets, end = {}, 0
        for op in part.ops:
            if op.name in ("row", "column"):
                offsets[op.attrs[0]] = end
                length = self.tiling.rows if op.name == "row" else self.columns
                end += length * ITEMSIZE[self.program.operands[op.attrs[0]].dtype]
        return offsets | {-1: end}

    @cached_property
    def vector_bytes(self) -> int:
        return max(self.vectors(part)[-1] for part in self.program.parts)

    @property
    def vector_base(self) -> int:
        return self._buffer(self._warp_bytes, [])

    # Barriers: "full" and "empty" for each stage, then one for each step of each warp that has slots.

    @property
    def step_barriers(self) -> int:
        return self.steps * WARPS * self.owners if self._load_bytes else 0

    @property
    def barrier_base(self) -> int:
        return self.vector_base + 2 * self.vector_bytes

    @property
    def _barrier_bytes(self) -> int:
        return 8 * (2 * _MAX_STAGES + self.step_barriers)

    @property
    def shared_bytes(self) -> int:
        return self.barrier_base + self._barrier_bytes

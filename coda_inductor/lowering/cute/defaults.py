"""Which tiling a program gets: the one that the most similar measured work predicts to be fastest.

``python -m bench.tune`` writes the table of measurements.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from coda_inductor.epilogue.program import ITEMSIZE, Program
from coda_inductor.lowering.cute.tiling import Placement, Tiling
from coda_inductor.lowering.plan import Plan

TABLE = Path(__file__).with_name("timings.json")
_MULTIPROCESSORS = 132
_UNKNOWN_ROWS = 16384
_STREAMED_BYTES = 2**28
"""Of stores. The next kernel would find few of so many in the cache, and they would drive A out of it."""
_NARROW_TILES = 8
"""So few along N are all under way at once, and a tall group would only be cut in two by the end of a wave."""
_SLOTS = ("step", "load_slots", "store_slots")

# For programs that no measured tiling takes: groups of 80 or 256 columns, narrow tables, many tiles.
_FALLBACKS = (Tiling(128, 192, 1, 2), Tiling(128, 128, 1, 2), Tiling(128, 160, 1, 2), Tiling(64, 256, 1, 2))
_ALONG_ROWS = Tiling(64, 256, 0, 2, 1, group=8)
"""For a sum over rows. Its K is so long that the largest tile wins, though no mainloop hides its stores.

That group makes the tiles in flight a square, which reads the fewest bytes of A and B.
"""
_SHORT_SUMS, _MANY_SEGMENTS = Tiling(128, 192, 1, 2, 1, group=16), 64
"""So many experts each have few rows, and the stores need a mainloop to hide behind."""
_WIDE = Tiling(64, 256, 0, 1, 2)
"""For a long K, or for experts, if the epilogue loads no tiles."""
_GROUPED_SPARE = 1.03
"""How many more columns a preferred tile may compute than the one that fits best."""
_SQUARE = Tiling(128, 128, 1, 2)
"""It leaves the epilogue 64 more registers than the larger tiles do."""
_INSTRUCTIONS = {"ndtr": 11, "tanh": 9, "erf": 20, "sigmoid": 4, "exp": 2, "constant": 0, "accumulator": 0}
"""For each element, where that is not about one."""
_DEPTH_PER_INSTRUCTION = 45
"""A lone warpgroup's instruction for each element takes about as long as this much of K."""
_LONG_DEPTH = 6144


class Work(NamedTuple):
    """What a program's speed depends on."""

    rows: int
    widths: tuple[int, ...]
    depth: int
    """Twice as much of it in FP8 takes as long, and so counts the same."""
    accumulators: int
    transposed: bool
    loaded: int
    stored: int
    """The bytes that the epilogue moves for each element of the output."""

    @staticmethod
    def of(program: Program, rows: int) -> Work:
        placement, first = Placement(program, _FALLBACKS[0]), program.parts[0]
        return Work(
            rows,
            tuple(part.width for part in program.parts),
            sum(program.operands[a].width * ITEMSIZE[program.operands[a].dtype] for a in program.a) // 2,
            len(first.b),
            program.operands[first.b[0][0]].transposed,
            max(sum(ITEMSIZE[dtype] for dtype in placement.load_dtypes(part)) for part in program.parts),
            max(sum(ITEMSIZE[dtype] for dtype in placement.store_dtypes(part)) for part in program.parts),
        )

    def distance(self, other: Work) -> float:
        def doublings(x: float, y: float) -> float:
            return abs(math.log2(x / y))

        kind = 4 * (self.accumulators != other.accumulators) + 2 * (self.transposed != other.transposed)
        epilogue = abs(self.loaded - other.loaded) + abs(self.stored - other.stored)
        outer = doublings(self.rows, other.rows) + doublings(sum(self.widths), sum(other.widths))
        return kind + epilogue + doublings(self.depth, other.depth) + outer / 2

    def fitted(self, tiling: Tiling) -> Tiling:
        """The settings for the L2 cache follow from the bytes that they save, which is too little to time."""
        streaming = self.rows * sum(self.widths) * self.stored >= _STREAMED_BYTES
        narrow = sum(self.widths) * self.accumulators <= _NARROW_TILES * tiling.width * tiling.cluster_n
        group = 2 if narrow and not tiling.pingpong else tiling.group
        return tiling._replace(streaming=int(streaming), group=group)

    def waves(self, tiling: Tiling) -> float:
        """Tiles for each multiprocessor. A last, partial wave counts less: the power that idlers save speeds it up."""
        rows = tiling.rows * (1 if tiling.pingpong else 2) * tiling.cluster_m
        across = sum(math.ceil(width * self.accumulators / tiling.width) for width in self.widths)
        clusters = math.ceil(self.rows / rows) * math.ceil(across / tiling.cluster_n)
        exact = clusters * tiling.cluster_m * tiling.cluster_n / _MULTIPROCESSORS
        return math.ceil(exact) if exact < 2 else (exact + math.ceil(exact)) / 2


@functools.cache
def _measured() -> list[tuple[Work, dict[Tiling, float]]]:
    return [
        (
            Work(**{field: entry[field] for field in Work._fields}),
            {Tiling(*tiling): time for time, *tiling in entry["microseconds"]},
        )
        for entry in json.loads(TABLE.read_text())
    ]


def ranked(work: Work) -> Iterator[Tiling]:
    """Every tiling that is worth trying, the likeliest first."""
    similar, times = min(_measured(), key=lambda entry: work.distance(entry[0]))
    predicted = sorted(times, key=lambda tiling: times[tiling] * work.waves(tiling) / similar.waves(tiling))
    same_epilogue = (work.loaded, work.stored) == (similar.loaded, similar.stored)
    for tiling in map(work.fitted, predicted):
        if same_epilogue:  # Slots that suit one epilogue may take a stage from the mainloop of another.
            yield tiling
        yield tiling._replace(**{name: Tiling._field_defaults[name] for name in _SLOTS})
    for tiling in _FALLBACKS:
        yield from (tiling, tiling._replace(step=16))


def _by_rule(program: Program, work: Work) -> list[Tiling]:
    """For work of which the table has nothing similar."""
    if program.is_fp8:  # The mainloop is half as long, and a peephole adds the peaks to the epilogue.
        if work.depth >= _LONG_DEPTH:
            return [_WIDE]
        return [_FALLBACKS[0] if work.accumulators > 1 else _SQUARE]
    counts = (sum(_INSTRUCTIONS.get(op.name, 1) for op in part.ops) + len(part.outputs) for part in program.parts)
    outlasts_mainloop = max(counts) * _DEPTH_PER_INSTRUCTION > work.depth * work.accumulators
    overlaps = outlasts_mainloop and work.loaded > 0 and work.waves(_SQUARE) > 2
    return [_SQUARE._replace(overlap=1, load_slots=4)] if overlaps else []


def _grouped(work: Work) -> list[Tiling]:
    """Two tiles of a cluster share A, without which a third of the speed can be lost. So pairs must cover N closely."""

    def covered(tiling: Tiling) -> int:
        return math.ceil(sum(math.ceil(x * work.accumulators / tiling.width) for x in work.widths) / 2) * tiling.width

    pingpong = [Tiling(128, width, 1, 1, 2) for width in (192, 160, 128)]
    tilings = pingpong if work.loaded else [_WIDE, pingpong[0]]
    spare = _GROUPED_SPARE * min(map(covered, tilings))
    return sorted(tilings, key=lambda tiling: covered(tiling) > spare)


@functools.lru_cache(maxsize=1024)
def plan(program: Program, rows: int | None) -> Plan:
    if program.skips == "depth":
        step = 128 // ITEMSIZE[program.parts[0].outputs[0].dtype]
        step //= 1 + program.is_fp8  # Its vectors would else cost the ring a stage.
        short = program.segmented and program.shares >= _MANY_SEGMENTS and not program.is_fp8
        return Placement(program, (_SHORT_SUMS if short else _ALONG_ROWS)._replace(step=step, store_slots=2)).plan()
    work = Work.of(program, rows or _UNKNOWN_ROWS)
    if program.segmented:
        own = [work.fitted(tiling) for tiling in _grouped(work)]
        tilings = (*own, *(tiling._replace(step=16) for tiling in own))
    else:
        tilings = (*map(work.fitted, _by_rule(program, work)), *ranked(work))
    placements = [Placement(program, tiling) for tiling in tilings]
    return next((placement for placement in placements if placement.refusal() is None), placements[-1]).plan()

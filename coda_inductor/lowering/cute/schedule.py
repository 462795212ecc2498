"""Which tiles a multiprocessor takes, in what order, and which steps along K."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from coda_inductor.epilogue.program import BLOCK, Program
from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.dsl import ceil_div, divide
from coda_inductor.lowering.cute.tiling import Placement


class Arguments(NamedTuple):
    """A launch's sizes and addresses. The buffers are the operands, and then the outputs."""

    leg: Any
    legs: Any
    """Which of so many launches this is, each of which takes some of the waves of tiles."""
    rows: Any
    multiprocessors: Any
    group: Any
    shares: Any
    depths: Sequence[Any]
    """K, for each A operand."""
    widths: Sequence[Any]
    """N, for each part."""
    addresses: Sequence[Any]
    strides: Sequence[Any]
    stacks: dict[int, Any]
    """For each stacked buffer: its segments, and their stride."""

    @staticmethod
    def split(program: Program, sizes: Sequence[Any], buffers: Sequence[Any]) -> Arguments:
        rest = sizes[SIZES:]
        depths, widths = rest[: len(program.a)], rest[len(program.a) :]
        own, after = buffers[: 2 * program.buffers], buffers[2 * program.buffers :]
        stacks = {buffer: after[2 * i : 2 * i + 2] for i, buffer in enumerate(program.stacked)}
        return Arguments._make((*sizes[:SIZES], depths, widths, own[0::2], own[1::2], stacks))


SIZES = Arguments._fields.index("depths")
"""How many sizes every program has."""


class Tile(NamedTuple):
    turn: Any
    """How many tiles this multiprocessor has had before."""
    m: Any
    n: Any
    """Its place in the grid of tiles. `n` counts through all parts."""
    segment: Any
    """Or its share of a sum."""
    k_tiles: Sequence[Any]
    """Its steps, for each A operand."""
    listed: tuple[Any, Any] | None = None
    """Along the depth: its first step among those of the live blocks, and the place in the list at which they end."""
    start: Any = 0
    """How many steps this multiprocessor has had before."""

    @property
    def stop(self) -> Any:
        return self.start + sum(self.k_tiles)


def clusters(placement: Placement, rows: Any, widths: Sequence[Any]) -> tuple[Any, Any]:
    """How many clusters of tiles cover M, and N."""
    tiles = sum(ceil_div(width, placement.columns) for width in widths)
    return ceil_div(rows, placement.rows * placement.tiling.cluster_m), ceil_div(tiles, placement.tiling.cluster_n)


class Blocks:
    """A list of live blocks among so many positions."""

    def __init__(self, address: Any, size: Any) -> None:
        self._address, self.count = address, ceil_div(size, BLOCK)
        self.live = self.at(Int32(-1))

    def at(self, place: Any) -> Any:
        return _entry(self._address, place + 1)

    def live_at(self, place: Any, end: Any) -> Any:
        """From `end` on comes a block past the edge, which loads as zeros and stores nothing."""
        return dsl.select(place < end, self.at(dsl.smallest(place, self.count - 1)), self.count, Int32)


def _entry(address: Any, index: Any) -> Any:
    return cute.arch.make_warp_uniform(dsl.load_global(address + Int64(index) * 4))


class Schedule:
    def __init__(self, placement: Placement, arguments: Arguments) -> None:
        self.placement, self.tiling, self._skips = placement, placement.tiling, placement.program.skips
        rows, shares, self._widths, self._group = arguments.rows, 1, arguments.widths, arguments.group
        depths = [placement.depth(a) for a in placement.program.a]
        self.k_tiles = [ceil_div(whole, each) for whole, each in zip(arguments.depths, depths, strict=True)]
        self._steps = BLOCK // depths[0]
        """In one block."""
        if self._skips:
            size = rows if self._skips == "rows" else arguments.depths[0]
            self.blocks = Blocks(arguments.addresses[len(placement.program.operands) - 1], size)
        self._segments = (
            arguments.addresses[len(placement.program.operands) - 2] if placement.program.segmented else None
        )
        if self._skips == "rows":
            rows = self.blocks.live * BLOCK
        elif self._skips == "depth":
            shares, steps = arguments.shares, self.blocks.live * self._steps
            self.k_tiles = [_at_least_one(steps, ceil_div(steps, shares))]
        own, self.rank = divide(cute.arch.block_idx()[0], placement.cluster)
        self._clusters = divide(cute.arch.grid_dim()[0], placement.cluster)[0]
        self._down, self._across = clusters(placement, rows, self._widths)
        total = self._down * self._across * shares
        each = ceil_div(total, self._clusters * arguments.legs) * self._clusters
        begin = dsl.smallest(arguments.leg * each, total)
        self._first = begin + own
        self.turns = ceil_div(dsl.smallest(begin + each, total) - self._first, self._clusters)

    def tile(self, turn: Any) -> Tile:
        """Groups of rows sweep along N, every other one backwards, so that B's end is still in the cache."""
        group, share, index = self._group, 0, self._first + turn * self._clusters
        if self._skips == "depth":
            share, index = divide(index, self._down * self._across)
        sweep, place = divide(index, group * self._across)
        n, m = divide(place, dsl.smallest(group, self._down - sweep * group))
        m += sweep * group
        n = dsl.select((sweep & 1) == 1, self._across - 1 - n, n, Int32)
        if self.tiling.cluster_m > 1:
            m = m * self.tiling.cluster_m + self.rank
        if self.tiling.cluster_n > 1:
            n = n * self.tiling.cluster_n + self.rank
        if self._skips == "rows":
            segment = 0 if self._segments is None else _entry(self._segments, m)
            return Tile(turn, self.blocks.live_at(m, self.blocks.live), n, segment, self.k_tiles)
        if self._skips != "depth":
            return Tile(turn, m, n, 0, self.k_tiles)
        if self._segments is None:
            return Tile(turn, m, n, share, self.k_tiles, (share * self.k_tiles[0], self.blocks.live))
        begin, end = _entry(self._segments, share), _entry(self._segments, share + 1)
        steps = _at_least_one(end - begin, (end - begin) * self._steps)
        return Tile(turn, m, n, share, [steps], (begin * self._steps, end))

    def step(self, tile: Tile, k: Any) -> Any:
        """Where a tile's `k`-th step lies along K."""
        if tile.listed is None:
            return k
        place, within = divide(tile.listed[0] + k, self._steps)
        return self.blocks.live_at(place, tile.listed[1]) * self._steps + within

    def in_part(self, tile: Tile, body: Callable[[int, Any], None]) -> None:
        """Runs ``body(part, tile's index within it)``. A tile that only fills a cluster lies past the last part."""

        def branch(part: int, index: Any) -> None:
            if part == len(self._widths) - 1:
                return body(part, index)
            count = ceil_div(self._widths[part], self.placement.columns)
            dsl.either(index < count, lambda: body(part, index), lambda: branch(part + 1, index - count))

        branch(0, tile.n)


def _at_least_one(work: Any, steps: Any) -> Any:
    """An accumulator is cleared by its first step, so there always is one."""
    return dsl.select(work == 0, 1, steps, Int32)


class Walk:
    """A warp's way through its multiprocessor's tiles. It counts their steps, which place a tile in the ring."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._count = cute.make_rmem_tensor((1,), Int32) if schedule.placement.program.stacks_output else None
        """Only where the tiles differ in their steps."""

    @contextmanager
    def tiles(self, first: Any = 0, every: int = 1) -> Iterator[Tile]:
        """A loop over all of them, or over every second from the `first`, which is 0 or 1."""
        schedule, count = self._schedule, self._count
        if count is not None:
            count[0] = Int32(0)
        with dsl.loop(first, schedule.turns, every) as turn:
            tile = schedule.tile(turn)
            if count is None:
                yield tile._replace(start=turn * sum(tile.k_tiles))
                return
            passed = 0
            if every > 1:
                before = schedule.tile(dsl.select(turn > 0, turn - 1, 0, Int32))
                passed = dsl.select(turn > 0, sum(before.k_tiles), 0, Int32)
            tile = tile._replace(start=count[0] + passed)
            count[0] = tile.stop
            yield tile

    @property
    def stop(self) -> Any:
        """After a loop over all tiles: their steps."""
        return self._schedule.turns * sum(self._schedule.k_tiles) if self._count is None else self._count[0]

"""Which tiles a multiprocessor takes, in what order, and which steps along K."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from coda_inductor.epilogue.program import BLOCK, Program
from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.dsl import ceil_div, divide
from coda_inductor.lowering.cute.tiling import TILE_K, Placement

_STEPS = BLOCK // TILE_K


class Arguments(NamedTuple):
    """A launch's sizes and addresses. The buffers are the operands, and then the outputs."""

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

    @staticmethod
    def split(program: Program, sizes: Sequence[Any], buffers: Sequence[Any]) -> Arguments:
        rows, multiprocessors, group, shares, *rest = sizes
        depths, widths = rest[: len(program.a)], rest[len(program.a) :]
        return Arguments(rows, multiprocessors, group, shares, depths, widths, buffers[0::2], buffers[1::2])


class Tile(NamedTuple):
    turn: Any
    """How many tiles this multiprocessor has had before."""
    m: Any
    n: Any
    """Its place in the grid of tiles. `n` counts through all parts."""
    share: Any = 0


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
        return cute.arch.make_warp_uniform(dsl.load_global(self._address + Int64(place + 1) * 4))

    def live_at(self, place: Any) -> Any:
        """After the live ones comes a block past the edge, which loads as zeros and stores nothing."""
        return dsl.select(place < self.live, self.at(dsl.smallest(place, self.count - 1)), self.count, Int32)


class Schedule:
    def __init__(self, placement: Placement, arguments: Arguments) -> None:
        self.placement, self.tiling, self._skips = placement, placement.tiling, placement.program.skips
        rows, shares, self._widths, self._group = arguments.rows, 1, arguments.widths, arguments.group
        self.k_tiles = [ceil_div(depth, TILE_K) for depth in arguments.depths]
        if self._skips:
            size = rows if self._skips == "rows" else arguments.depths[0]
            self.blocks = Blocks(arguments.addresses[len(placement.program.operands) - 1], size)
        if self._skips == "rows":
            rows = self.blocks.live * BLOCK
        elif self._skips == "depth":  # An accumulator is cleared by its first step, so there always is one.
            shares, steps = arguments.shares, self.blocks.live * _STEPS
            self.k_tiles = [dsl.select(steps == 0, 1, ceil_div(steps, shares), Int32)]
        self._first, self.rank = divide(cute.arch.block_idx()[0], placement.cluster)
        self._clusters = divide(cute.arch.grid_dim()[0], placement.cluster)[0]
        self._down, self._across = clusters(placement, rows, self._widths)
        self.turns = ceil_div(self._down * self._across * shares - self._first, self._clusters)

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
        return Tile(turn, self.blocks.live_at(m) if self._skips == "rows" else m, n, share)

    def step(self, tile: Tile, k: Any) -> Any:
        """Where a tile's `k`-th step lies along K."""
        if self._skips != "depth":
            return k
        place, within = divide(tile.share * self.k_tiles[0] + k, _STEPS)
        return self.blocks.live_at(place) * _STEPS + within

    def in_part(self, tile: Tile, body: Callable[[int, Any], None]) -> None:
        """Runs ``body(part, tile's index within it)``. A tile that only fills a cluster lies past the last part."""

        def branch(part: int, index: Any) -> None:
            if part == len(self._widths) - 1:
                return body(part, index)
            count = ceil_div(self._widths[part], self.placement.columns)
            dsl.either(index < count, lambda: body(part, index), lambda: branch(part + 1, index - count))

        branch(0, tile.n)

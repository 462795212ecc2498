"""What every thread of the kernel knows: the launch's arguments, its own place, and the tile at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cutlass import Int32, Uint8, Uint32, cute

from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.copies import Copier
from coda_inductor.lowering.cute.tiling import TILE_K, WARPS, Layout


class Arguments(NamedTuple):
    """A launch's sizes and addresses. The buffers are the operands, the outputs, and last the word of `pace`."""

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

    def clusters(self, layout: Layout) -> tuple[Any, Any]:
        """How many clusters of tiles cover M, and N."""
        tiles = sum(ceil_div(width, layout.columns) for width in self.widths)
        return ceil_div(self.rows, layout.rows * layout.tiling.cluster_m), ceil_div(tiles, layout.tiling.cluster_n)


def ceil_div(x: Any, y: Any) -> Any:
    return divide(x + (y - 1), y)[0]


def divide(x: Any, y: Any) -> tuple[Any, Any]:
    """Quotient and remainder of numbers that are not negative."""
    if isinstance(y, int) and y == 1:
        return x, 0
    quotient = Int32(Int32(x).to(Uint32) // Int32(y).to(Uint32))
    return quotient, x - quotient * y


class Tile(NamedTuple):
    turn: Any
    """How many tiles this multiprocessor has had before."""
    m: Any
    n: Any
    """Its place in the grid of tiles. `n` counts through all parts."""


class Context:
    def __init__(self, layout: Layout, arguments: Arguments, copiers: dict[int, Copier]) -> None:
        self.layout, self.arguments, self.copiers = layout, arguments, copiers
        self.program, self.tiling = layout.program, layout.tiling
        self.thread = cute.arch.thread_idx()[0] & 127
        self.lane = self.thread & 31
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.warpgroup, self.warp = warp >> 2, warp & (WARPS - 1)
        self.shared = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(Uint8, 1024).toint()))
        self._first, self.rank = divide(cute.arch.block_idx()[0], layout.cluster)
        self.clusters = divide(cute.arch.grid_dim()[0], layout.cluster)[0]
        self._down, self._across = arguments.clusters(layout)
        self.turns = ceil_div(self._down * self._across - self._first, self.clusters)
        self.k_tiles = [ceil_div(depth, TILE_K) for depth in arguments.depths]

    def tile(self, turn: Any) -> Tile:
        """Groups of rows sweep along N, every other one backwards, so that B's end is still in the cache."""
        group = self.arguments.group
        sweep, place = divide(self._first + turn * self.clusters, group * self._across)
        n, m = divide(place, dsl.smallest(group, self._down - sweep * group))
        m += sweep * group
        n = dsl.select((sweep & 1) == 1, self._across - 1 - n, n, Int32)
        if self.tiling.cluster_m > 1:
            m = m * self.tiling.cluster_m + self.rank
        if self.tiling.cluster_n > 1:
            n = n * self.tiling.cluster_n + self.rank
        return Tile(turn, m, n)

    def in_part(self, tile: Tile, body: Callable[[int, Any], None]) -> None:
        """Runs ``body(part, tile's index within it)``. A tile that only fills a cluster lies past the last part."""

        def branch(part: int, index: Any) -> None:
            if part == len(self.program.parts) - 1:
                return body(part, index)
            count = ceil_div(self.arguments.widths[part], self.layout.columns)
            dsl.either(index < count, lambda: body(part, index), lambda: branch(part + 1, index - count))

        branch(0, tile.n)

    def full(self, stage: Any) -> Any:
        return self.shared + self.layout.barrier_base + stage * 8

    def empty(self, stage: Any) -> Any:
        return self.full(stage + self.layout.stages)

    def step_barrier(self, index: Any) -> Any:
        return self.full(index + 2 * self.layout.stages)

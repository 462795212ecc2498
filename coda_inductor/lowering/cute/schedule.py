"""Which tiles a multiprocessor takes, and in what order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cutlass import Int32, cute

from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.dsl import ceil_div, divide
from coda_inductor.lowering.cute.tiling import Placement


class Tile(NamedTuple):
    turn: Any
    """How many tiles this multiprocessor has had before."""
    m: Any
    n: Any
    """Its place in the grid of tiles. `n` counts through all parts."""


def clusters(placement: Placement, rows: Any, widths: Sequence[Any]) -> tuple[Any, Any]:
    """How many clusters of tiles cover M, and N."""
    tiles = sum(ceil_div(width, placement.columns) for width in widths)
    return ceil_div(rows, placement.rows * placement.tiling.cluster_m), ceil_div(tiles, placement.tiling.cluster_n)


class Schedule:
    def __init__(self, placement: Placement, rows: Any, widths: Sequence[Any], group: Any) -> None:
        self.placement, self.tiling, self._widths, self._group = placement, placement.tiling, widths, group
        self._first, self.rank = divide(cute.arch.block_idx()[0], placement.cluster)
        self._clusters = divide(cute.arch.grid_dim()[0], placement.cluster)[0]
        self._down, self._across = clusters(placement, rows, widths)
        self.turns = ceil_div(self._down * self._across - self._first, self._clusters)

    def tile(self, turn: Any) -> Tile:
        """Groups of rows sweep along N, every other one backwards, so that B's end is still in the cache."""
        group = self._group
        sweep, place = divide(self._first + turn * self._clusters, group * self._across)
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
            if part == len(self._widths) - 1:
                return body(part, index)
            count = ceil_div(self._widths[part], self.placement.columns)
            dsl.either(index < count, lambda: body(part, index), lambda: branch(part + 1, index - count))

        branch(0, tile.n)

"""A small array of anything, to follow each column of a head through slices, reshapes and concatenations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class Grid(Generic[Item]):
    shape: tuple[int, ...]
    items: tuple[Item, ...]
    """In row-major order."""

    def reshape(self, shape: Sequence[int]) -> Grid[Item]:
        return Grid(tuple(shape), self.items)

    def take(self, axis: int, positions: Sequence[int]) -> Grid[Item]:
        step = math.prod(self.shape[axis + 1 :])
        items = [item for block in self._blocks(axis) for i in positions for item in block[i * step : (i + 1) * step]]
        return Grid((*self.shape[:axis], len(positions), *self.shape[axis + 1 :]), tuple(items))

    def broadcast(self, shape: Sequence[int]) -> Grid[Item]:
        """`shape` has this grid's rank."""
        grid = self
        for axis, size in enumerate(shape):
            if grid.shape[axis] != size:
                grid = grid.take(axis, [0] * size)
        return grid

    def _blocks(self, axis: int) -> list[tuple[Item, ...]]:
        """The items for each index of the axes before `axis`."""
        size = math.prod(self.shape[axis:])
        return [self.items[i * size : (i + 1) * size] for i in range(math.prod(self.shape[:axis]))]


def concatenate(grids: Sequence[Grid[Item]], axis: int) -> Grid[Item]:
    blocks = zip(*(grid._blocks(axis) for grid in grids), strict=True)
    items = tuple(item for parts in blocks for part in parts for item in part)
    shape = list(grids[0].shape)
    shape[axis] = sum(grid.shape[axis] for grid in grids)
    return Grid(tuple(shape), items)

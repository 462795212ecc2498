"""A layer's result in whose columns several arguments of a map take turns, as gpt-oss's gate and up do."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, alternate_tiles, store, store_alternately, tile
from coda_inductor.reparam.runtime.runner import Results


class Turns(NamedTuple):
    """Two of 16 bits move as one element. Any others are copied apart before a launch, and together after it."""

    arguments: int
    """In each layer."""
    dtype: torch.dtype

    def loads(self, zs: Sequence[Tensor]) -> list[Expr]:
        if self._paired:
            return [load for z in zs for load in alternate_tiles(z)]
        return [tile(z[:, turn :: self.arguments]) for z in zs for turn in range(self.arguments)]

    def stores(self, values: Sequence[Expr]) -> Results:
        """Scratch, for `stored`."""
        if not self._paired:
            return {("dz", i): store(value, self.dtype, scratch=True) for i, value in enumerate(values)}
        pairs = enumerate(zip(values[::2], values[1::2], strict=True))
        return {("dz", i): store_alternately(*pair, self.dtype, scratch=True) for i, pair in pairs}

    def stored(self, computed: dict[Hashable, Tensor]) -> list[Tensor]:
        """A matrix for each layer."""
        matrices = named("dz", computed)
        return [x.view(self.dtype) for x in matrices] if self._paired else self.joined(matrices)

    def joined(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        """From a matrix for each argument."""
        runs = (matrices[i : i + self.arguments] for i in range(0, len(matrices), self.arguments))
        return [torch.stack(list(run), -1).flatten(1) if run[1:] else run[0] for run in runs]

    @property
    def _paired(self) -> bool:
        return self.arguments == self.dtype.itemsize == 2


def named(name: str, computed: dict[Hashable, Tensor]) -> list[Tensor]:
    """The results whose keys are `name` and a number."""
    return [x for key, x in computed.items() if isinstance(key, tuple) and key[0] == name]

"""Every product and pass of a region goes through here, so this alone decides on which rows and kernels they run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_inductor.epilogue.language import Result
from coda_inductor.lowering.choice import Target
from coda_inductor.lowering.run import run
from coda_inductor.reparam.runtime import ops as ops  # Importing it defines the ops.

Results = dict[Hashable, Result]


class Runner(NamedTuple):
    target: Target

    @property
    def unfused(self) -> Runner:
        """For expressions that Inductor should compile itself."""
        return self._replace(target=Target("reference", None))

    def launch(self, *parts: Mapping[Hashable, Result]) -> list[dict[Hashable, Tensor]]:
        """One kernel, with each part's results by name. A part that asks for nothing costs nothing."""
        busy = [list(part.values()) for part in parts if part]
        computed = iter(run(self.target, *busy) if busy else ())
        return [dict(zip(part, next(computed), strict=True)) if part else {} for part in parts]

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """For cuBLAS, as are the next two."""
        return F.linear(rows, weight, bias)

    def matmul(self, rows: Tensor, matrix: Tensor) -> Tensor:
        return rows @ matrix

    def sum_over_rows(self, dz: Tensor, x: Tensor, into: tuple[Tensor, int] | None = None) -> Any:
        """``dz.T @ x``, a weight's gradient. It may be written `into` a tensor, from the given row on."""
        return dz.t() @ x if into is None else torch.ops.coda.matmul_into(*into, dz.t(), x)

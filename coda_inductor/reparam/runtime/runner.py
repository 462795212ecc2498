"""Every product and pass of a region goes through here, so this alone decides on which rows and kernels they run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_inductor.epilogue import blocks
from coda_inductor.epilogue.language import Result, gemm, store, tile
from coda_inductor.findings import Refusal
from coda_inductor.lowering.choice import Target
from coda_inductor.lowering.plan import Side, Stretch
from coda_inductor.lowering.run import live_blocks, run, sum_over_blocks, sum_over_segments
from coda_inductor.reparam.runtime import ops as ops  # Importing it defines the ops.

Results = dict[Hashable, Result]


class Segments(NamedTuple):
    """Of a list of live blocks, as a program reads them along the rows and along the depth."""

    of_blocks: Tensor
    edges: Tensor


class Runner(NamedTuple):
    target: Target
    blocks: Tensor | None = None
    """The live blocks of rows. In the others nothing is read, and every result is zero."""
    segments: Segments | None = None

    @property
    def plain(self) -> Runner:
        """For expressions that Inductor should compile itself, on all rows."""
        return Runner(Target("reference", None))

    @property
    def unfused(self) -> Runner:
        """For expressions that Inductor should compile itself, unless rows are skipped."""
        return self if self.blocks is not None else self.plain

    def where_nonzero(self, tensors: Sequence[Tensor]) -> Runner:
        """One that skips the rows in which all of `tensors` are zero, if the target skips."""
        return self._replace(blocks=live_blocks(self.target, tensors)) if tensors and self.target.skips else self

    def launch(self, *parts: Mapping[Hashable, Result]) -> list[dict[Hashable, Tensor]]:
        """One kernel, with each part's results by name. A part that asks for nothing costs nothing."""
        busy = [list(part.values()) for part in parts if part]
        segments = self.segments and self.segments.of_blocks
        computed = iter(run(self.target, *busy, blocks=self.blocks, segments=segments) if busy else ())
        return [dict(zip(part, next(computed), strict=True)) if part else {} for part in parts]

    def one(self, result: Result) -> Tensor:
        return self.launch({0: result})[0][0]

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """For cuBLAS. So are the next two, unless a kernel of ours takes them and has rows to skip."""
        return F.linear(rows, weight, bias)

    def matmul(self, rows: Tensor, matrix: Tensor) -> Tensor:
        if self.blocks is not None:
            with suppress(Refusal):
                return self.one(store(gemm((rows, matrix.t())), rows.dtype))
        return self._cleared(rows) @ matrix

    def sum_over_rows(self, dz: Tensor, x: Tensor, into: tuple[Tensor, int] | None = None) -> Any:
        """``dz.T @ x``, a weight's gradient. It may be written `into` a tensor, from the given row on."""
        if self.blocks is not None:
            with suppress(Refusal):
                return sum_over_blocks(self.target, Side(dz, dz.dtype), Side(x, x.dtype), self.blocks, into)
        dz, x = self._cleared(dz), self._cleared(x)
        return dz.t() @ x if into is None else torch.ops.coda.matmul_into(*into, dz.t(), x)

    def sum_of_sides(self, a: Side, b: Side, into: Stretch | None = None) -> Any:
        """The same for sides in FP8 or with a mask. With segments it is a stack, which may go `into` a larger one."""
        if self.blocks is not None and self.segments is not None:
            return sum_over_segments(self.target, a, b, self.blocks, self.segments.edges, into)
        if a.scale is None and b.keep is None:
            return self.sum_over_rows(a.matrix, b.matrix)
        live = blocks.everything(a.matrix.shape[0], a.matrix.device) if self.blocks is None else self.blocks
        return sum_over_blocks(self.target, a, b, live, None)

    def _cleared(self, x: Tensor) -> Tensor:
        """For a reader of all rows, since `x` may be scratch."""
        return x if self.blocks is None else self.one(store(tile(x), x.dtype))

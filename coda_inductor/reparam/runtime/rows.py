"""A layer's input or the gradient of its result, as its GEMMs read it. Only this knows in what precision they run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.epilogue.language import Expr, column, gemm, row, store
from coda_inductor.lowering.plan import Side, Stretch
from coda_inductor.reparam.runtime import fp8
from coda_inductor.reparam.runtime.runner import Runner

Term = tuple[Tensor, Tensor]


class Rows:
    """Matrices with the same rows, side by side. `summed` tells which of them will enter a weight's gradient."""

    def __init__(self, runner: Runner, matrices: Sequence[Tensor], summed: Sequence[bool]) -> None:
        shared = [runner.target.has_kernels and runner.blocks is not None and each for each in summed]
        self._matrices = [_aligned(x) if twice else x for x, twice in zip(matrices, shared, strict=True)]
        self._runner, self._summed = runner, summed

    @staticmethod
    def of(runner: Runner, *matrices: Tensor, summed: Sequence[bool] = ()) -> Rows:
        return (_InFp8 if runner.target.fp8 else Rows)(runner, matrices, summed or [False] * len(matrices))

    @staticmethod
    def of_input(runner: Runner, x: Tensor) -> Rows:
        """For the forward of layers that have one weight for all rows."""
        return _InputInFp8(runner, x) if runner.target.fp8 else Rows.of(runner, x)

    def times(self, weights: Sequence[Tensor], *beside: Term) -> Expr:
        """``sum(x @ weight.T)``. The terms `beside` those are never cast to FP8."""
        return gemm(*zip(self._matrices, weights, strict=True), *beside)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A lone matrix's layer, in memory."""
        return self._runner.linear(self._matrices[0], weight, bias)

    def matmul(self, weight: Tensor) -> Tensor:
        """The gradient of that layer's input."""
        return self._runner.matmul(self._matrices[0], weight)

    def sum_with(self, index: int, other: Rows, *, swapped: bool, into: Stretch | None = None) -> Any:
        """``matrices[index].T @ other``, or its transpose if `swapped`."""
        a, b = (self._side(index), other._side(0))[:: -1 if swapped else 1]
        return self._runner.sum_of_sides(a, b, into)

    def _side(self, index: int) -> Side:
        return Side(self._matrices[index], self._matrices[index].dtype)


class _InFp8(Rows):
    def __init__(self, runner: Runner, matrices: Sequence[Tensor], summed: Sequence[bool]) -> None:
        super().__init__(runner, matrices, summed)
        self._outliers: Tensor | None = None
        self._sides: dict[int, Any] = {}
        self._divided: dict[int, Tensor] = {}
        """By the identity of a term's A, which all accumulators of a launch must share."""

    @functools.cached_property
    def _casts(self) -> Any:
        return fp8.of_rows(self._runner, self._matrices, True, self._summed)

    def times(self, weights: Sequence[Tensor], *beside: Term) -> Expr:
        a, b = self._casts[0], fp8.of_weights(self._runner, weights, self._outliers)
        terms = list(zip(a.matrices, b.matrices, strict=True))
        terms += [] if b.apart is None else [(a.apart, b.apart)]
        for low, weight in beside:
            terms.append((self._divided.setdefault(id(low), fp8.divided(low, a.scale)), fp8.divided(weight, b.scale)))
        return gemm(*terms) * row(a.scale) * column(b.scale)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self.times([weight])
        return self._runner.one(store(y if bias is None else y + column(bias), self._matrices[0].dtype))

    def matmul(self, weight: Tensor) -> Tensor:
        return self.linear(weight.t(), None)

    def _side(self, index: int) -> Side:
        if self._summed[index]:
            return self._casts[1][index]
        if index not in self._sides:
            self._sides[index] = fp8.of_rows(self._runner, [self._matrices[index]], False, [True])[1][0]
        return self._sides[index]


class _InputInFp8(_InFp8):
    def __init__(self, runner: Runner, x: Tensor) -> None:
        super().__init__(runner, [x], [False])
        self._outliers = fp8.outliers_of(x)

    @functools.cached_property
    def _casts(self) -> Any:
        return fp8.of_input(self._runner, self._matrices[0], self._outliers), [None]


def _aligned(x: Tensor) -> Tensor:
    """With rows that start at multiples of 16 bytes. Each kernel that reads it would else make such a copy."""
    width = int(x.shape[1])
    spare = -width % (16 // x.itemsize)
    return private.stride_order()(F.pad(x, (0, spare)), [width + spare, 1])[:, :width] if spare else x

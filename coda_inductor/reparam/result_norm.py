"""A norm of a GEMM's own result. No tile holds a whole row, so the epilogue only measures, and a pass scales."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, row_sum, store
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam import norm as norms
from coda_inductor.reparam.differentiable import Gradients
from coda_inductor.reparam.launch import Results, launch
from coda_inductor.reparam.operands import Hints, Input, Norm


def results(z: Expr, norm: Norm, dtype: torch.dtype) -> Results:
    """What the epilogue that makes `z` gives. A variance needs the mean first, so a layernorm measures in its pass."""
    rounded = z.round(dtype)
    return {"z": store(z, dtype)} | ({} if norm.centred else {"squares": row_sum(rounded * rounded)})


class Measured(NamedTuple):
    """The stored result and the statistics of its rows, which is all that the backward reads."""

    z: Tensor
    hints: Hints | None

    @staticmethod
    def of(computed: dict[Hashable, Tensor], norm: Norm) -> Measured:
        z = computed["z"]
        if norm.centred:
            return Measured(z, norms.statistics(norms.hinted(Input(z, norm), z.dtype)))
        return Measured(z, norms.Next(norm, z.dtype).hints(computed, z.shape[1], None))

    def normalised(self, norm: Norm) -> Expr:
        return norms.affine(norm, norms.unit(Input(self.z, norm, self.hints)))

    def backward(self, target: Target, norm: Norm, dn: Expr, gradients: Gradients) -> Expr:
        """The gradient of `z`, once a pass has taken the sums of `dn` and given the norm's vectors theirs."""
        source = Input(self.z, norm, self.hints)
        (sums,) = launch(target, norms.row_sums(source, dn) | norms.vector_gradients(source, dn, gradients))
        gradients.add(norm.gain, sums.get("gain"))
        gradients.add(norm.shift, sums.get("shift"))
        return norms.input_slope(source, dn, sums["s"], sums.get("t"))

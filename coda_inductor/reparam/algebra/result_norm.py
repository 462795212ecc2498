"""A norm of a GEMM's own result. No tile holds a whole row, so the epilogue only measures, and a pass scales."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, row_sum, store
from coda_inductor.operands import Norm
from coda_inductor.reparam.algebra import norm as norms
from coda_inductor.reparam.algebra.norm import Input, NormState
from coda_inductor.reparam.runtime.differentiable import Gradients
from coda_inductor.reparam.runtime.runner import Results, Runner


def results(z: Expr, norm: Norm, dtype: torch.dtype) -> Results:
    """What the epilogue that makes `z` gives. A variance needs the mean first, so a layernorm measures in its pass."""
    rounded = z.round(dtype)
    return {"z": store(z, dtype)} | ({} if norm.centred else {"squares": row_sum(rounded * rounded)})


class Measured(NamedTuple):
    """The stored result and the statistics of its rows, which is all that the backward reads."""

    z: Tensor
    state: NormState | None

    @staticmethod
    def of(computed: dict[Hashable, Tensor], norm: Norm) -> Measured:
        z = computed["z"]
        if norm.centred:
            return Measured(z, norms.statistics(norms.with_state(Input(z, norm), z.dtype)))
        return Measured(z, norms.Next(norm, z.dtype).state(computed, z.shape[1], None))

    def normalised(self, norm: Norm) -> Expr:
        return norms.affine(norm, norms.unit(Input(self.z, norm, self.state)))

    def backward(self, runner: Runner, norm: Norm, dn: Expr, gradients: Gradients) -> Expr:
        """The gradient of `z`, once a pass has taken the sums of `dn` and given the norm's vectors theirs."""
        input = Input(self.z, norm, self.state)
        (sums,) = runner.launch(norms.row_sums(input, dn) | norms.vector_gradients(input, dn, gradients))
        gradients.add(norm.gain, sums.get("gain"))
        gradients.add(norm.shift, sums.get("shift"))
        return norms.input_slope(input, dn, sums["s"], sums.get("t"))

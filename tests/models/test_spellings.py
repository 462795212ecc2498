"""Fused or declined, every spelling and near miss gives eager's outputs and gradients."""

from collections import Counter

import pytest
import torch
from patterns.cases import CASES
from support import Traced, assert_same, step

TOLERANCES = {torch.float64: 1e-11, torch.float32: 3e-2, torch.bfloat16: 3e-2}
"""The cases in fp32 are those under bf16 autocast."""


class Holder(torch.nn.Module):
    """Shows a case's tensors to `step` as parameters."""

    def __init__(self, case):
        super().__init__()
        self.function, self.tensors = case.function, case.tensors()

    def named_parameters(self, *_, **__):
        return [(name, x) for name, x in vars(self.tensors).items() if getattr(x, "requires_grad", False)]


@pytest.mark.parametrize("name", CASES)
def test_against_eager(name):
    case = CASES[name]
    holder, backend = Holder(case), Traced(disable=",".join(case.disabled))
    compiled = torch.compile(case.function, backend=backend, fullgraph=True, dynamic=False)
    found = step(holder, holder.tensors, call=compiled)
    assert backend.fused == Counter(case.matched), backend.declined
    assert sorted(map(":".join, backend.declined)) == case.declined
    assert_same(found, step(holder, holder.tensors, call=case.function), TOLERANCES[case.dtype])

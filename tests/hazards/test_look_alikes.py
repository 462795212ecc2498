"""Near misses that have a match's every shape."""

import pytest
import torch
import torch.nn.functional as F
from reparam.blocks import Function
from support import check


@pytest.mark.parametrize("axis", [0, 1])
def test_a_statistic_of_another_axis_in_the_shape_of_a_rows(axis):
    def function(m, x):
        return F.linear(x * torch.rsqrt(x.square().mean(axis).unsqueeze(-1) + 1e-2), m.w)

    x = torch.randn(8, 8, 8, dtype=torch.float64, requires_grad=True)
    assert check(Function(function, w=(8, 8)), x).declined == [("rmsnorm", "norm-axis")]

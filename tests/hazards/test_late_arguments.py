"""Under dynamic shapes, a tensor hook makes Dynamo put placeholders in the middle of the graph."""

import torch
import torch.nn.functional as F
from reparam.blocks import Function
from support import check


def test_a_float_that_is_read_before_them():
    def function(m, x, eps):
        y = F.linear(F.rms_norm(x, (8,), eps=eps), m.w).cumsum(1)
        y.register_hook(lambda gradient: gradient * 2)
        return y.sin()

    x = torch.randn(3, 5, 8, dtype=torch.float64, requires_grad=True)
    assert check(Function(function, w=(8, 8)), x, 0.01, dynamic=True).fused == {"rmsnorm": 1}

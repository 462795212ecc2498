"""One tensor in several roles of a region, and an addend that the graph overwrites afterwards."""

import pytest
import torch
import torch.nn.functional as F
from reparam.blocks import Function
from support import check
from torch.utils.checkpoint import checkpoint


def fused(function):
    model = Function(function, w=(8, 8), gain=(8,))
    return check(model, torch.randn(2, 4, 8, dtype=torch.float64, requires_grad=True)).fused


def test_a_weight_shared_out_in_three_ways():
    def function(m, x):
        n = F.rms_norm(x, (8,), m.gain, 1e-3)
        a, b = F.linear(n, m.w, m.gain).chunk(2, -1)
        c, d = F.linear(n, m.w, m.gain).split([2, 6], -1)
        e, f = (n @ m.w + m.gain).split([3, 5], -1)
        return F.silu(a) * b, c.tanh(), d, e.sin(), f

    assert fused(function) == {"rmsnorm": 1, "gated": 1, "activation": 2}


def test_a_norm_that_is_the_weight_too():
    def function(m, x):
        n = F.rms_norm(x.view(8, 8), (8,), m.gain, 1e-3)
        return F.linear(n, m.w), F.linear(n, n)

    backend = check(
        Function(function, w=(8, 8), gain=(8,)), torch.randn(2, 4, 8, dtype=torch.float64, requires_grad=True)
    )
    assert (backend.fused, backend.declined) == ({}, [("rmsnorm", "second-reader")])


def test_a_residual_that_is_the_weight_too():
    assert fused(lambda m, x: m.w + F.linear(x.view(8, 8), m.w)) == {"residual": 1}


@pytest.mark.parametrize("mapped", [False, True])
def test_a_residual_overwritten_after_its_checkpointed_block(mapped):
    def function(m, x):
        h = x * 2

        def block(x):
            return h + F.linear(F.linear(x, m.w).tanh() if mapped else x, m.w)

        y = checkpoint(block, x, use_reentrant=False)
        return y, h.mul_(3)

    assert fused(function) == {"residual": 1} | ({"activation": 1} if mapped else {})

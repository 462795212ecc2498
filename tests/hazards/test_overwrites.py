"""A caller may overwrite what eager's backward does not read. Where ours reads it, the backward raises."""

import pytest
import torch
import torch.nn.functional as F
from support import Traced
from torch.utils.checkpoint import checkpoint

VIEWS = {"view": lambda z: z.view(2, 2, 16), "rows": lambda z: z[1:], "detached": lambda z: z.detach()[1:]}


def head(x, w, labels):
    logits = F.linear(x, w)
    return F.cross_entropy(logits, labels), logits


def normed(h, w):
    wide = h.float()
    return F.linear((wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-3)).to(h.dtype), w).sum()


def operands(dtype=torch.float32):
    return (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((4, 16), (16, 16)))


def assert_backward_raises(loss, overwritten):
    with torch.no_grad():
        overwritten.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_of_the_logits(view):
    def function(*arguments):
        loss, logits = head(*arguments)
        return loss, VIEWS[view](logits)

    backend = Traced()
    assert_backward_raises(*torch.compile(function, backend=backend, fullgraph=True)(*operands(), torch.arange(4)))
    assert backend.fused == {"loss": 1}


def test_logits_from_a_checkpointed_head():
    backend = Traced()
    compiled = torch.compile(lambda *x: checkpoint(head, *x, use_reentrant=False), backend=backend, fullgraph=True)
    assert_backward_raises(*compiled(*operands(), torch.arange(4)))
    assert backend.fused == {"loss": 1}


def test_a_returned_hidden_state():
    def function(x, w):
        h = x + F.linear(x, w)
        return normed(h, w), h

    backend = Traced()
    assert_backward_raises(*torch.compile(function, backend=backend, fullgraph=True)(*operands(torch.bfloat16)))
    assert backend.fused == {"residual": 1, "rmsnorm": 1}


def test_a_norms_input_which_inductor_saves_as_a_view():
    x, w = operands(torch.bfloat16)
    h = x.view(2, 2, 16) * 1
    assert_backward_raises(torch.compile(normed, backend="coda", options={"coda.kernels": "triton"})(h, w), h)


def test_other_results_may_be_overwritten():
    def function(x, w):
        return normed(x, w), x + F.linear(x, w)

    backend, (x, w) = Traced(), operands()
    loss, h = torch.compile(function, backend=backend, fullgraph=True)(x, w)
    h.mul_(3)
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), torch.autograd.grad(normed(x, w), (x, w)))
    assert backend.fused == {"residual": 1, "rmsnorm": 1}

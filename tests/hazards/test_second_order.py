"""A gradient of a gradient is right, or raises as under Inductor. It is never silently left out."""

import pytest
import torch
import torch.nn.functional as F
from support import Traced


def head(x, gain, w):
    logits = F.linear(F.rms_norm(x, (8,), gain, 1e-3), w)
    return F.cross_entropy(logits, torch.arange(4)), logits


def operands():
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 8), (8,), (16, 8))]


def penalised(value, inputs):
    (gradient,) = torch.autograd.grad(value.sum(), inputs[-1], create_graph=True)
    return gradient.square().sum() + inputs[0].sum()


def test_through_the_loss_it_raises():
    backend, inputs = Traced(), operands()
    loss, _ = torch.compile(head, backend=backend, fullgraph=True)(*inputs)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        penalised(loss, inputs).backward()
    assert backend.fused == {"rmsnorm": 1, "loss": 1}


def test_through_returned_logits_it_is_right():
    backend, inputs = Traced(), operands()
    found, expected = (
        torch.autograd.grad(penalised(function(*inputs)[1], inputs), inputs[:2])
        for function in (torch.compile(head, backend=backend, fullgraph=True), head)
    )
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)
    assert backend.fused == {"rmsnorm": 1, "loss": 1}


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_inside_the_graph_it_is_left_to_inductor():
    def function(*inputs):
        return penalised(head(*inputs)[0], inputs)

    backend, inputs = Traced(), operands()
    found, expected = (
        torch.autograd.grad(call(*inputs), inputs)
        for call in (torch.compile(function, backend=backend, fullgraph=True), function)
    )
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)
    assert backend.declined == [("rmsnorm", "inside-transform"), ("loss", "inside-transform")]

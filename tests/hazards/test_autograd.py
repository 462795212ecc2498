"""Autograd's corners behave as in eager, or as under Inductor."""

import pytest
import torch
import torch.nn.functional as F
from support import Traced

from coda_inductor.lowering import op

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FUSED = {"rmsnorm": 2, "activation": 1, "residual": 1, "loss": 1}
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}


def block(x, gain, w):
    return x + F.linear(F.silu(F.linear(F.rms_norm(x, (16,), gain, 1e-3), w)), w) * 0.5


def model(x, gain, w, labels):
    logits = F.linear(F.rms_norm(block(x, gain, w), (16,), gain, 1e-3), w)
    return F.cross_entropy(logits, labels, reduction="none"), logits


def operands(rows=4, device="cpu"):
    return [(torch.randn(shape, device=device) * 0.5).requires_grad_() for shape in ((rows, 16), (16,), (16, 16))]


def outcome(function, inputs, labels, upstream):
    losses, logits = function(*inputs, labels)
    return losses, logits, *torch.autograd.grad(losses, inputs, upstream)


class TestUnderInductor:
    """One graph, whose GEMMs are Triton kernels."""

    @pytest.fixture
    def compiled(self, monkeypatch):
        monkeypatch.setattr(op, "kernels", {})
        # With donated buffers, PyTorch refuses a second backward for any backend.
        with torch._functorch.config.patch(donated_buffer=False):
            yield torch.compile(model, backend="coda", fullgraph=True, options={"coda.kernels": "triton"})
        assert sum(bool(kernel.launches and kernel.program.a) for kernel in op.kernels.values()) >= 3

    @pytest.fixture
    def arguments(self):
        return operands(device=DEVICE), torch.tensor([3, -100, 15, 0], device=DEVICE), torch.randn(4, device=DEVICE)

    def test_a_second_backward_finds_everything_as_it_was(self, compiled, arguments):
        inputs, labels, upstream = arguments
        losses, logits = compiled(*inputs, labels)
        before = [x.detach().clone() for x in (*inputs, upstream, losses, logits)]
        first, second = (torch.autograd.grad(losses, inputs, upstream, retain_graph=True) for _ in range(2))
        torch.testing.assert_close(first, outcome(model, *arguments)[2:], **CLOSE)
        torch.testing.assert_close(second, first, rtol=0, atol=0)
        torch.testing.assert_close([*inputs, upstream, losses, logits], before, rtol=0, atol=0)

    def test_weights_are_read_anew_even_if_autograd_saw_no_write(self, compiled, arguments):
        for _ in range(2):
            torch.testing.assert_close(outcome(compiled, *arguments), outcome(model, *arguments), **CLOSE)
            for tensor in arguments[0]:
                tensor.data.neg_().add_(0.1)

    def test_nan_and_infinity_reach_what_they_reach_in_eager(self, compiled, arguments):
        """A gradient scaler relies on this to skip a step."""
        inputs, _, upstream = arguments
        for tensor in (*inputs, upstream):
            for value in (torch.nan, torch.inf, -torch.inf):
                element = tensor.data.view(-1)[2:3]
                kept = element.clone()
                element.fill_(value)
                for found, expected in zip(outcome(compiled, *arguments), outcome(model, *arguments), strict=True):
                    assert torch.equal(found.isfinite(), expected.isfinite())
                    torch.testing.assert_close(found[found.isfinite()], expected[found.isfinite()], **CLOSE)
                element.copy_(kept)

    def test_logits_that_were_edited_in_place_raise(self, compiled, arguments):
        losses, logits = compiled(*arguments[0], arguments[1])
        logits /= 0.7
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses.sum().backward()

    @pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion on the device ends the process")
    def test_a_label_outside_the_vocabulary_is_an_error(self, compiled, arguments):
        inputs, labels, _ = arguments
        for label in (16, -1, -16, -101, 2**32 + 1, -(2**32), 2**63 - 1):
            labels[2] = label
            with pytest.raises(RuntimeError, match="out of bounds"):
                compiled(*inputs, labels)


def test_an_empty_batch_after_others():
    backend = Traced()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 0):
        arguments = operands(rows), torch.arange(rows), torch.randn(rows)
        torch.testing.assert_close(outcome(compiled, *arguments), outcome(model, *arguments), **CLOSE)
    assert backend.fused == FUSED


TRANSFORMS = {
    "grad": lambda f, inputs: torch.func.grad(lambda *x: f(*x).sum(), (0, 1, 2))(*inputs),
    "jvp": lambda f, inputs: torch.func.jvp(f, inputs, inputs),
    "per-sample gradients": lambda f, inputs: torch.vmap(
        torch.func.grad(lambda *x: f(*x).sum(), 2), in_dims=(0, None, None)
    )(inputs[0][:, None], *inputs[1:]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_function_transform_inside_or_outside_fuses_nothing(name):
    transform, inputs, backend = TRANSFORMS[name], tuple(x.detach() for x in operands()), Traced()
    expected = transform(block, inputs)
    inside = torch.compile(lambda *x: transform(block, x), backend=backend, fullgraph=True)(*inputs)
    torch.testing.assert_close(inside, expected, **CLOSE)
    assert {code for _, code in backend.declined} <= {"inside-transform", "tensor-subclass"} and backend.declined
    torch.testing.assert_close(transform(torch.compile(block, backend=backend), inputs), expected, **CLOSE)
    assert not backend.fused

"""A caller may overwrite what eager's backward does not read. It gets eager's gradient, or else an error."""

import pytest
import torch
import torch.nn.functional as F
from support import Traced
from torch.utils.checkpoint import checkpoint

VIEWS = {"view": lambda z: z.view(2, 2, 16), "rows": lambda z: z[1:], "detached": lambda z: z.detach()[1:]}


def head(x, w, labels, **options):
    logits = F.linear(x, w)
    return F.cross_entropy(logits.view(-1, 16), labels, **options), logits


def normed(h, w):
    wide = h.float()
    return F.linear((wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-3)).to(h.dtype), w).sum()


def operands(dtype=torch.float32, rows=(4,)):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((*rows, 16), (16, 16))]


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


def test_a_norms_input_whose_only_gradient_comes_through_the_logits():
    def function(h, w):
        h = h + F.linear(F.rms_norm(h.float(), (16,)).to(h.dtype), w)
        return head(h, w, torch.arange(4))

    x, w = operands(torch.bfloat16, (2, 2))
    assert_backward_raises(torch.compile(function, backend=Traced())(h := x * 1, w)[1].sum(), h)


def test_other_results_may_be_overwritten():
    def function(x, w):
        return normed(x, w), x + F.linear(x, w)

    backend, (x, w) = Traced(), operands()
    loss, h = torch.compile(function, backend=backend, fullgraph=True)(x, w)
    h.mul_(3)
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), torch.autograd.grad(normed(x, w), (x, w)))
    assert backend.fused == {"residual": 1, "rmsnorm": 1}


@pytest.mark.parametrize(("options", "disable"), [({"weight": torch.ones(16)}, ""), ({}, "loss,rmsnorm")])
def test_logits_that_inductor_saves_for_a_loss_of_its_own(options, disable):
    def function(x, w):
        return head(F.rms_norm(x, (16,)), w, torch.arange(4), **options)

    compiled = torch.compile(function, backend="coda", options={"coda.disable": disable})
    for _ in range(2):  # The first call finds out what is saved.
        assert_backward_raises(*compiled(*operands(rows=(2, 2))))


RETURNED = {
    "logits": lambda logits: logits,
    "capped": lambda logits: logits,
    "rows": lambda logits: logits[1:],
}


@pytest.mark.parametrize(("backend", "rows"), [("coda", (2, 2)), ("traced", (4,))])
@pytest.mark.parametrize("returned", RETURNED)
def test_logits_may_be_overwritten_if_the_loss_is_dropped(returned, backend, rows):
    def function(x, w):
        logits = F.linear(F.rms_norm(x.sin(), (16,)), w)
        logits = torch.tanh(logits / 2) * 2 if returned == "capped" else logits
        return F.cross_entropy(logits.view(-1, 16), torch.arange(4)), RETURNED[returned](logits)

    def gradients(call):
        _, logits = call(*inputs)
        logits *= 300
        logits[..., 0] = -torch.inf
        return torch.autograd.grad(logits.logsumexp(-1).sum(), inputs)

    if backend == "traced" and returned == "rows":
        pytest.skip("PyTorch itself refuses a write to a saved tensor's view")
    inputs = operands(torch.float64, rows)
    compiled = torch.compile(function, backend=Traced() if backend == "traced" else backend, fullgraph=True)
    torch.testing.assert_close(gradients(compiled), gradients(function))


@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_the_backward_leaves_what_was_returned_alone(kernels):
    """Inductor removes the clone, so the view is of the tensor that the backward reads, and could reuse."""

    def function(x, w):
        logits = torch.tanh(F.linear(F.rms_norm(x, (16,)), w) / 2) * 2
        return F.cross_entropy(logits.view(-1, 16), torch.arange(4)), logits.detach().clone().view(-1)

    loss, logits = torch.compile(function, backend="coda", options={"coda.kernels": kernels})(*operands(rows=(2, 2)))
    before = logits.clone()
    loss.backward()
    assert torch.equal(logits, before)

"""Gated maps that save their result: which do, and that a gate of zero loses nothing."""

import pytest
import torch
import torch.nn.functional as F
from reparam.blocks import Function
from support import Traced, check, error_ratios, step

SAVING = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "swapped": lambda up, gate: up * F.silu(gate),
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "shifted": lambda gate, up: up * torch.sigmoid(1.702 * gate + 0.5) * gate,
}
OTHERS = {
    "reglu": lambda gate, up: F.relu(gate) * up,
    "glu": lambda gate, up: torch.sigmoid(gate) * up,
    "squared": lambda gate, up: F.silu(gate) * gate * up,
    "no up": lambda gate, up: F.silu(gate) * (up + 1),
    "both in the curve": lambda gate, up: gate * torch.sigmoid(gate - up) * up,
}


def mlp(function, dtype=torch.float64):
    """Neurons 0 to 3 have a zero in one layer, 4 to 7 in the other, and 8 to 11 in both. So has row 0."""

    def block(m, h):
        n = F.rms_norm(h, (32,), m.gain, 1e-3)
        return h + F.linear(function(F.linear(n, m.first), F.linear(n, m.second)), m.down)

    model = Function(block, dtype, gain=32, first=(48, 32), second=(48, 32), down=(32, 48))
    with torch.no_grad():
        model.first[0:4] = model.second[4:8] = model.first[8:12] = model.second[8:12] = 0
    h = torch.randn(40, 32, dtype=dtype)
    h[0] = 0
    return model, h.requires_grad_()


def stores(backend):
    """By the GEMM of gate and up, and by the first of the backward."""
    (region,) = backend.regions
    parts = (launches[0].program.parts[0] for launches in (region.forward, region.backward))
    return [sum(output.sink == "store" for output in part.outputs) for part in parts]


@pytest.mark.parametrize("name", SAVING | OTHERS)
def test_gradients_are_exact_at_zeros_too(name):
    backend = check(*mlp((SAVING | OTHERS)[name]))
    assert backend.fused["gated"] == 1
    assert stores(backend) == ([2, 2] if name in SAVING else [3, 3])


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_bf16_keeps_up_beside_a_zero_gate_and_pruned_neurons_stay_pruned(scale):
    (model, h), backend = mlp(SAVING["swiglu"], torch.bfloat16), Traced()
    model.second.data *= scale
    compiled = torch.compile(model, backend=backend)
    assert max(error_ratios(model, compiled, h).values()) <= 1.25
    assert stores(backend) == [2, 2]
    found, expected = step(model, h, call=compiled), step(model, h)
    for name in ("d first", "d second", "d down"):
        assert torch.equal(found[name] == 0, expected[name] == 0), name
    assert (found["d first"][:4] - expected["d first"][:4]).norm() < 0.02 * expected["d first"][:4].norm()


@pytest.mark.parametrize(("gate", "up"), [(0.0, 3e11), (1e-16, 1e16), (1e-16, 1.0)])
def test_fp64_takes_a_tiny_gate_beside_a_huge_up(gate, up):
    model, h = mlp(SAVING["swiglu"])
    model.first.data *= gate
    model.second.data *= up
    assert stores(check(model, h)) == [2, 2]


@pytest.mark.parametrize("kernels", ["reference", "triton"])
@pytest.mark.parametrize("exponent", [-37, 36, 37, 38, 60])
def test_an_up_too_large_to_keep_shows_in_the_gradients(exponent, kernels):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    gate = torch.zeros(16, 16, dtype=torch.bfloat16, device=device, requires_grad=True)
    eye = torch.eye(16, dtype=torch.bfloat16, device=device)

    def block(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    backend, up = Traced(kernels=kernels), torch.full_like(eye, 2.0**exponent).requires_grad_()
    d_gate, d_up = torch.autograd.grad(torch.compile(block, backend=backend)(eye, gate, up, eye + 0).sum(), (gate, up))
    assert [(site.kind, site.kernel) for site in backend.results[0].fused] == [("gated", kernels), ("rows", kernels)]
    if exponent < 37:
        assert (d_gate == 2.0**exponent / 2).all() and not d_up.any()
    else:
        assert not d_up.isfinite().any()


def test_a_gate_far_below_zero_gives_no_nan():
    model, h = mlp(SAVING["swiglu"], torch.float32)
    model.first.data *= 200
    assert stores(check(model, h, tolerance=1e-4)) == [2, 2]


def test_fp16_saves_gate_and_up():
    (model, h), backend = mlp(SAVING["swiglu"], torch.float16), Traced()
    assert max(error_ratios(model, torch.compile(model, backend=backend), h).values()) <= 1.25
    assert stores(backend) == [3, 3]

"""Under compiled autograd, a hook stays a statement of its own, whose result nothing reads."""

import torch
import torch.nn.functional as F
from support import Traced
from torch._dynamo import compiled_autograd


def hooked(x):
    x.register_hook(lambda gradient: gradient * 2)
    return x


def backend_that_agrees(function, *shapes):
    inputs, backend = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes], Traced()
    expected = torch.autograd.grad(function(*inputs).sum(), inputs)
    with compiled_autograd._enable(lambda graph: graph):
        function = torch.compile(function, backend=backend, fullgraph=True)
        found = torch.autograd.grad(function(*inputs).sum(), inputs)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)
    return backend


def test_a_hook_inside_a_region():
    backend = backend_that_agrees(lambda x, w: F.linear(hooked(F.silu(F.linear(x, w))), w), (4, 8), (8, 8))
    assert backend.declined == [("activation", "tensor-hook")]


def test_a_hook_on_repeated_keys():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, hooked(k.repeat_interleave(2, 1)), v.repeat_interleave(2, 1))

    backend = backend_that_agrees(function, (1, 4, 5, 8), (1, 2, 5, 8), (1, 2, 5, 8))
    assert [site.kind for site in backend.results[0].fused] == ["mask"]

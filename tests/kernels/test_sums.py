"""The kernel that finishes several sums, and the compiling of such kernels ahead of their launch."""

import pytest
import torch

from coda_inductor import torch_private as private
from coda_inductor.lowering import plain_ops
from coda_inductor.lowering.plan import MOST_SUMS

SHAPES = [(17, 48), (2, 48, 80), (0, 16), (1, 16), (300, 80), (16, 2064), (128, 32), (5, 16)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "count"), [("bfloat16", MOST_SUMS), ("float32", 5), ("float16", 2)])
def test_each_sum_is_rounded_once(device, dtype, count):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    partials = [torch.randint(-99, 99, shape, device=device) / 8 for shape in (SHAPES * 2)[:count]]
    partials[0][3, 5] = torch.nan
    expected = [x.sum(0).to(getattr(torch, dtype)) for x in partials]
    torch.testing.assert_close(plain_ops.sums(partials, dtype), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_worker_builds_the_very_kernels_that_a_step_asks_for(monkeypatch):
    jobs, hits = [], []
    monkeypatch.setattr(private, "in_a_worker", lambda function, *arguments: jobs.append(function(*arguments)))
    model = torch.nn.Sequential(torch.nn.LayerNorm(176), torch.nn.Linear(176, 48)).cuda().bfloat16()
    compiled = torch.compile(model, backend="coda", options={"coda.kernels": "triton"})
    early = torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False)
    with early, torch._inductor.config.patch(fx_graph_cache=False):
        y = compiled(torch.randn(512, 176).cuda().bfloat16().requires_grad_())
    compilation = pytest.importorskip("triton").knobs.compilation
    monkeypatch.setattr(compilation, "listener", lambda src, cache_hit, **_: hits.append((src.name, cache_hit)))
    y.backward(torch.randn_like(y))
    assert jobs
    assert {hit for name, hit in hits if name.startswith("coda_")} == {True}, hits

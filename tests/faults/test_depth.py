"""The pass's work grows linearly with the number of layers. It is counted in calls, which repeat, not in seconds."""

import cProfile
import os
import pstats
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support import llama_counts
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from bench.contenders import launches
from coda_inductor.options import Options
from coda_inductor.transform import transform

ROWS, LENGTH, WIDTH, HEAD = 2, 8, 32, 16


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = torch.nn.ParameterList(torch.ones(WIDTH) for _ in range(2))
        self.weights = torch.nn.ParameterList(torch.empty(WIDTH, WIDTH) for _ in range(7))

    def forward(self, h, cos, sin, mask):
        def heads(x):
            return x.view(ROWS, LENGTH, -1, HEAD).transpose(1, 2)

        def rotated(x):
            return x * cos + torch.cat((-x[..., HEAD // 2 :], x[..., : HEAD // 2]), -1) * sin

        q, k, v, o, gate, up, down = self.weights
        n = F.rms_norm(h, (WIDTH,), self.gains[0], 1e-6)
        q, k, v = (heads(F.linear(n, weight)) for weight in (q, k, v))
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, attn_mask=mask)
        h = h + F.linear(mixed.transpose(1, 2).reshape(ROWS, LENGTH, WIDTH), o)
        n = F.rms_norm(h, (WIDTH,), self.gains[1], 1e-6)
        return h + F.linear(F.silu(F.linear(n, gate)) * F.linear(n, up), down)


class Model(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(layers))
        self.gain, self.head = torch.nn.Parameter(torch.ones(WIDTH)), torch.nn.Parameter(torch.empty(96, WIDTH))

    def forward(self, h, cos, sin, mask, labels):
        for layer in self.layers:
            h = layer(h, cos, sin, mask)
        return (F.cross_entropy(F.linear(F.rms_norm(h, (WIDTH,), self.gain, 1e-6), self.head).view(-1, 96), labels),)


class Examples(torch.fx.Interpreter):
    def run_node(self, node):
        node.meta["example_value"] = value = super().run_node(node)
        return value


def graph_of(layers):
    """A graph as Dynamo gives it, in a fraction of Dynamo's time."""
    with FakeTensorMode(shape_env=ShapeEnv()):
        module = torch.fx.symbolic_trace(Model(layers))
        h, (cos, sin) = torch.empty(ROWS, LENGTH, WIDTH), (torch.empty(LENGTH, HEAD) for _ in range(2))
        mask, labels = torch.empty(ROWS, 1, LENGTH, LENGTH, dtype=torch.bool), torch.empty(ROWS * LENGTH).long()
        Examples(module).run(h.requires_grad_(), cos, sin, mask, labels)
    return module


def calls(layers):
    module = graph_of(layers)
    with cProfile.Profile() as profile:
        result = transform(module, Options())
    assert Counter(site.kind for site in result.fused) == llama_counts(layers) | {"mask": layers, "rows": 1}
    return Counter({function: counts[1] for function, counts in pstats.Stats(profile).stats.items()})


@pytest.mark.long
def test_a_late_layer_costs_what_an_early_one_does():
    calls(4)  # imports, and fills caches
    small, middle, large = calls(8), calls(16), calls(128)
    early, late = (middle.total() - small.total()) / 8, (large.total() - middle.total()) / 112
    excess = Counter({function: large[function] - 8 * middle[function] for function in large})
    assert late < 1.1 * early, excess.most_common(5)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
def test_an_op_that_is_new_to_inductor_does_not_make_it_spell_out_the_launches_before(monkeypatch, tmp_path):
    @torch.library.custom_op("coda_tests::late", mutates_args=())
    def late(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    late.register_fake(torch.empty_like)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.ir.ExternKernel.__str__", lambda _: pytest.fail("a launch was spelled out"))
    x, weight, before = torch.randn(16, WIDTH), torch.randn(WIDTH, WIDTH), launches()
    compiled = torch.compile(lambda: late(x + F.linear(x, weight)), backend="coda", options={"coda.kernels": "triton"})
    torch.testing.assert_close(compiled(), x + x @ weight.T + 1, rtol=1e-4, atol=1e-4)
    assert launches() - before == {"triton": 1}

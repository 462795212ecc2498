"""Post-norm blocks with dropout, and adaLN's, through the real backend on the GPU if there is one."""

import copy
import statistics

import pytest
import torch
import torch.nn.functional as F
from support import Traced, assert_same, check, dumping, error, error_ratios, fused_in, step, sweep, unsettle
from torch import nn
from torch.utils.checkpoint import checkpoint

from coda_inductor.lowering import op

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 64
FUSED = {"layernorm": 1, "activation": 1, "residual": 2}


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = self.norm(x + F.dropout(self.mix(x), 0.25))
        return x + F.dropout(self.down(F.gelu(self.up(x))), 0.5)


class Modulated(PostNorm):
    def forward(self, x, condition):
        first, shift, scale, second = condition[:, None].chunk(4, -1)
        x = x + first * self.mix(x)
        return x + second * self.down(F.gelu(self.up(F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift)))


def seeded(model, call, *inputs):
    torch.manual_seed(3)
    return step(model, *inputs, call=call)


def test_dropout_draws_what_inductor_draws_and_a_recomputation_the_same(tmp_path):
    dtype, tolerance = (torch.bfloat16, 2e-2) if DEVICE == "cuda" else (torch.float32, 1e-4)
    model = unsettle(PostNorm()).to(DEVICE, dtype)
    x = torch.randn(3, 50, WIDTH, device=DEVICE, dtype=dtype, requires_grad=True)
    found, expected = (
        seeded(model, torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), **settings), x)
        for settings in (dumping(tmp_path), {})
    )
    assert fused_in(tmp_path) == [FUSED]
    assert max(error(found[name], value) for name, value in expected.items() if value is not None) < tolerance


@pytest.mark.skipif(DEVICE == "cuda", reason="for the reference")
def test_dropout_is_eagers_if_it_must_be():
    model, x = unsettle(PostNorm()).double(), torch.randn(3, 50, WIDTH).double().requires_grad_()
    compiled = torch.compile(model, backend=(backend := Traced(same_random=True)))
    assert_same(seeded(model, compiled, x), seeded(model, model, x), 1e-12)
    assert backend.fused == FUSED


def modulated(samples, length, dtype, device=DEVICE):
    inputs = torch.randn(samples, length, WIDTH), 0.5 * torch.randn(samples, 4 * WIDTH)
    return unsettle(Modulated()).to(device, dtype), *(x.to(device, dtype).requires_grad_() for x in inputs)


@pytest.mark.parametrize("dynamic", sweep([False, True], quick=[False]))
@pytest.mark.parametrize("samples", [1, 3])
def test_adaln_is_exact(samples, dynamic):
    assert check(*modulated(samples, 7, torch.float64, "cpu"), dynamic=dynamic).fused == FUSED


@pytest.mark.parametrize("length", [128, 45])
@pytest.mark.parametrize("kernels", ["triton", pytest.param("cute", marks=pytest.mark.hopper)])
def test_adaln_in_bf16_sums_whole_blocks_in_its_epilogues(kernels, length):
    (model, *inputs), backend = modulated(2, length, torch.bfloat16), Traced(kernels=kernels)
    ratios = error_ratios(model, torch.compile(model, backend=backend), *inputs)
    assert statistics.median(ratios.values()) < 1.1
    assert max(ratios.values()) < 1.5
    assert (backend.fused, {site.kernel for site in backend.results[0].fused}) == (FUSED, {kernels})
    norm_backward = [launch.program for launch in backend.regions[-1].backward if launch.program.a][2]
    assert [output.sink for output in norm_backward.outputs].count("column_sum") == 2 * (length == 128)


@pytest.mark.skipif(DEVICE == "cuda", reason="for the reference")
@pytest.mark.parametrize(("length", "late"), [(15, True), (16, False)])
def test_weights_that_outweigh_the_rows_are_not_read_for_the_norms_sums(length, late, monkeypatch):
    monkeypatch.setattr("coda_inductor.reparam.rewrite.candidates._LARGE_WEIGHTS", 128 * WIDTH)
    x, condition = (torch.randn(2, *shape).double().requires_grad_() for shape in ((length, WIDTH), (4 * WIDTH,)))
    for model, inputs in ((Modulated(), (x, condition)), (PostNorm(), (x,))):
        model = unsettle(model).double()
        compiled = torch.compile(model, backend=(backend := Traced(same_random=True)), dynamic=False)
        assert_same(seeded(model, compiled, *inputs), seeded(model, model, *inputs), 1e-12)
        gemms = (launch.program for launch in backend.regions[-1].backward if launch.program.a)
        assert backend.fused == FUSED
        assert any(output.sink == "row_sum" for program in gemms for output in program.outputs) != late


@pytest.mark.skipif(DEVICE == "cuda", reason="for the reference")
def test_under_autocast_a_late_norm_leaves_the_streams_gradient_in_fp32():
    def post_norm(x, weight):
        normed = F.layer_norm(x, (WIDTH,))
        return normed * 2, F.linear(normed, weight)

    operands = torch.randn(9, WIDTH, requires_grad=True), torch.zeros(WIDTH, WIDTH)
    backend, upstream = Traced(), (torch.randn(9, WIDTH), torch.ones(9, WIDTH).bfloat16())
    with torch.autocast("cpu"):
        results = [call(*operands) for call in (torch.compile(post_norm, backend=backend), post_norm)]
    assert backend.fused == {"layernorm": 1}
    assert error(*(torch.autograd.grad(own, operands[0], upstream)[0] for own in results)) < 1e-6


def test_adaln_through_inductor(tmp_path):
    model, *inputs = modulated(2, 256, torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    before = sum(kernel.launches for kernel in op.kernels.values())
    found = step(model, *inputs, call=torch.compile(model, **dumping(tmp_path)))
    exact = step(copy.deepcopy(model).double(), *(x.double() for x in inputs))
    assert max(error(found[name], x) for name, x in exact.items() if x is not None) < (
        1e-2 if DEVICE == "cuda" else 1e-5
    )
    assert fused_in(tmp_path) == [FUSED]
    assert (sum(kernel.launches for kernel in op.kernels.values()) > before) == (DEVICE == "cuda")


@pytest.mark.hopper
@pytest.mark.parametrize("logits", ["stored", "lazy"])
def test_an_odd_vocabulary_runs_on_cute_alone(logits):
    class Head(nn.Sequential):
        def forward(self, x, labels):
            return F.cross_entropy(super().forward(x).float(), labels)

    model, backend = Head(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 9001)).cuda().bfloat16(), Traced(logits=logits)
    x, labels = torch.randn(700, WIDTH).cuda().bfloat16().requires_grad_(), torch.randint(8990, 9001, (700,)).cuda()
    labels[100:400] = -100
    ratios = error_ratios(model, torch.compile(model, backend=backend), x, labels)
    assert max(ratio for name, ratio in ratios.items() if name.startswith("d ")) < 1.25
    assert backend.fused == {"layernorm": 1, "loss": 1}
    assert {launch.family for launch in backend.results[0].launches if launch.program.a} == {"cute"}


@pytest.mark.parametrize(("reader", "widths"), [("attention", [32] * 3), ("product", [96])])
def test_a_packed_layer_gives_attention_three_matrices(reader, widths):
    class Packed(nn.Sequential):
        def forward(self, x):
            q, k, v = (piece.view(2, 9, 2, 16).transpose(1, 2) for piece in super().forward(x).split(32, 2))
            return F.scaled_dot_product_attention(q, k, v) if reader == "attention" else q @ k.mT @ v

    model = Packed(nn.LayerNorm(32), nn.Linear(32, 96)).double()
    backend = check(model, torch.randn(2, 9, 32, dtype=torch.float64, requires_grad=True))
    assert [part.width for part in backend.regions[0].forward[0].program.parts] == widths

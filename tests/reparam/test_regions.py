"""Each identity in fp64, under every way of needing gradients, and what happens where a kernel refuses."""

import statistics
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from reparam.blocks import COUNTS, Function, Transformer, inputs
from support import Traced, assert_same, check, error_ratios, step
from torch import nn

from coda_inductor.findings import Refusal
from coda_inductor.lowering import codes, run
from coda_inductor.lowering.choice import Target
from coda_inductor.operands import Adapter, Linear, LossTerm, Norm
from coda_inductor.reparam.algebra import backward
from coda_inductor.reparam.algebra.losses import LossTerms
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.regions.head import LossHead
from coda_inductor.reparam.runtime.layout import Layout
from coda_inductor.reparam.runtime.runner import Runner

pytestmark = pytest.mark.usefixtures("small_chunks")

LAYERNORM_COUNTS = {"layernorm" if kind == "rmsnorm" else kind: count for kind, count in COUNTS.items()}


def test_a_transformer_with_rmsnorms():
    assert check(Transformer(head_norm=nn.RMSNorm, scale=0.7), *inputs()).fused == COUNTS


def test_a_transformer_with_layernorms():
    assert check(Transformer(nn.LayerNorm, nn.LayerNorm, scale=0.7), *inputs()).fused == LAYERNORM_COUNTS


@pytest.mark.parametrize("trained", ["", "result_norms", "down.weight"])
def test_norms_of_the_layers_results(trained):
    model = Transformer(result_norm=nn.RMSNorm, scale=0.7)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith(trained))
    backend = check(model, *inputs(requires_grad=not trained))
    assert (backend.fused, backend.declined) == (COUNTS | {"rmsnorm": 5}, [])
    (residual,) = (region for region in backend.regions if region.region == "Residual")
    assert [[out.sink for out in launch.program.parts[0].outputs] for launch in residual.forward] == [
        ["store", "row_sum"],
        ["store", "row_sum", "store"],
    ]


def test_a_wrong_row_statistic_is_noticed(monkeypatch):
    monkeypatch.setattr(backward, "row_sum", lambda value, right=backward.row_sum: right(value * 1.001))
    with pytest.raises(AssertionError, match=r"d \w+"):
        check(Transformer(bias=False), *inputs())


def test_one_graph_serves_every_size():
    model, backend = Transformer(head_norm=nn.RMSNorm, bias=False, scale=0.7), Traced()
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    for size in ((3, 5), (4, 7)):
        arguments = inputs(*size)
        assert_same(step(model, *arguments, call=compiled), step(model, *arguments), 1e-12)
    assert backend.fused == COUNTS


@pytest.mark.parametrize("trained", ["", "norms", "v.weight", "up.bias", "down.weight", "head.weight"])
def test_frozen_parameters_cost_nothing(trained):
    model = Transformer()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(bool(trained) and name.startswith(trained))
    backend = check(model, *inputs(requires_grad=not trained))
    assert backend.fused == COUNTS
    outputs = [
        out
        for region in backend.regions
        for launch in region.backward
        for part in launch.program.parts
        for out in part.outputs
    ]
    assert any(out.sink == "column_sum" for out in outputs) == (trained in ("norms", "up.bias"))
    if trained == "head.weight":
        assert [region.region for region in backend.regions if region.backward] == ["LossHead"]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inference_stores_nothing_for_a_backward(context):
    backend = check(Transformer(), *inputs(), context=context)
    assert backend.fused == COUNTS
    (mlp,) = (region for region in backend.regions if region.region == "Mlp")
    assert [len(part.outputs) for part in mlp.forward[0].program.parts] == [1]
    assert not any(region.backward for region in backend.regions)


def test_an_empty_batch():
    def block(m, h):
        return h + F.linear(F.gelu(F.linear(F.rms_norm(h, (8,), m.gain), m.w)), m.w)

    model, backend = Function(block, w=(8, 8), gain=8), Traced()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for rows in (3, 4, 0):
        h = torch.randn(rows, 8, dtype=torch.float64, requires_grad=True)
        assert_same(step(model, h, call=compiled), step(model, h), 1e-12)
    assert backend.fused.keys() == {"rmsnorm", "activation", "residual"}


def test_autocast_with_fp32_parameters():
    model, backend = Transformer().float(), Traced()
    context = partial(torch.autocast, "cpu", torch.bfloat16)
    ratios = error_ratios(model, torch.compile(model, backend=backend), *inputs(4, 9, torch.float32), context=context)
    assert backend.fused == COUNTS
    assert statistics.median(ratios.values()) <= 1.25


def test_fp16_scales_rows_that_would_overflow_before_their_gemm():
    model, backend = Transformer().half(), Traced()
    h, *others = inputs(4, 9, torch.float16)
    with torch.no_grad():
        h[..., 0], model.norms[0].weight[0] = 30000, 4
    compiled = torch.compile(model, backend=backend)
    assert_same({"loss": compiled(h, *others)}, {"loss": model(h, *others)}, 2e-3)
    assert backend.fused == {"rmsnorm": 3, "residual": 2, "gated": 1, "rope": 1, "loss": 1}
    ratios = error_ratios(model, compiled, h, *others)
    assert statistics.median(ratios.values()) < 1.25


def test_a_large_mean_costs_a_layernorm_no_precision():
    def block(m, h, x):
        return F.linear(F.layer_norm(h + F.linear(x, m.w, m.bias + 300), (32,), m.gain, m.shift), m.u)

    model, backend = Function(block, torch.float32, w=(32, 32), u=(32, 32), bias=32, gain=32, shift=32), Traced()
    h, x = torch.randn(64, 32) + 1000, torch.randn(64, 32)
    with torch.no_grad():
        exact = model(h, x)
        with torch.autocast("cpu", torch.bfloat16):
            found = torch.compile(model, backend=backend)(h, x)
    assert backend.fused == {"residual": 1, "layernorm": 1}
    assert_same({"y": found.float()}, {"y": exact}, 1e-2)


def test_adapters_behind_a_norm():
    def eager(m, h, low, labels):
        n = F.layer_norm(h, (8,), m.gain, m.shift, 1e-3)
        return F.cross_entropy(F.linear(n, m.w) + F.linear(low, m.up) * 0.5, labels)

    def fused(h, low, labels):
        source = Input(h, Norm(True, model.gain, model.shift, 1e-3))
        layer = Linear(model.w, None, (Adapter(low, model.up, 0.5),), h.dtype)
        readers = LossTerms((LossTerm("cross_entropy", reduction="mean"),), (Layout((), h.dtype),), ())
        head = LossHead(source, layer, None, None, labels, readers, Layout((5, 600), h.dtype), detached=True)
        return head.apply(Runner(Target("reference", None))).values[1]

    model = Function(eager, gain=8, shift=8, w=(600, 8), up=(600, 3))
    h, low = (torch.randn(5, width, dtype=torch.float64, requires_grad=True) for width in (8, 3))
    labels = torch.randint(600, (5,))
    assert_same(step(model, h, low, labels, call=fused), step(model, h, low, labels), 1e-12)


def test_a_result_keeps_its_stride_order():
    model = Function(lambda m, h, x: h.transpose(0, 1) + F.linear(x, m.w), w=(8, 8))
    h, x = torch.randn(2, 4, 4, 8, dtype=torch.float64)
    backend = Traced()
    assert torch.compile(model, backend=backend)(h, x).stride() == model(h, x).stride() == (8, 32, 1)
    assert backend.fused == {"residual": 1}


def test_the_backward_does_not_read_a_returned_result():
    model = Function(lambda m, h: F.linear(F.rms_norm(h, (8,), m.gain), m.w), w=(8, 8), gain=8)
    h, backend = torch.randn(2, 4, 8, dtype=torch.float64, requires_grad=True), Traced()
    compiled = torch.compile(model, backend=backend)
    assert_same(step(model, h, call=lambda h: compiled(h).div_(3)), step(model, h, call=lambda h: model(h) / 3), 1e-12)
    assert backend.fused == {"rmsnorm": 1}


def test_a_tensor_that_only_lends_its_dtype_does_not_move_the_call():
    def block(m, h):
        with torch.no_grad():
            like = h * 2
        return F.gelu(F.linear(h, m.w).type_as(like))

    assert check(Function(block, w=(8, 8)), torch.randn(8, 8, dtype=torch.float64)).fused == {"activation": 1}


def test_parallel_blocks_on_one_residual():
    def block(m, h):
        first = F.linear(F.rms_norm(h, (8,), m.gain), m.w).sin()
        second = h + F.linear(F.gelu(F.linear(F.rms_norm(h, (8,), m.shift), m.u)), m.v)
        return second, h + F.linear(first.cumsum(0), m.v)

    model = Function(block, gain=8, shift=8, **dict.fromkeys("wuv", (8, 8)))
    backend = check(model, torch.randn(8, 8, dtype=torch.float64, requires_grad=True))
    assert backend.fused.items() >= {"rmsnorm": 2, "residual": 2}.items()


def test_an_unused_branch_gets_no_gradient():
    def block(m, h):
        n = F.rms_norm(h, (8,), m.gain)
        return F.gelu(F.linear(n, m.w)), F.linear(n, m.u).detach()

    h = torch.randn(8, 8, dtype=torch.float64, requires_grad=True)
    assert check(Function(block, w=(8, 8), u=(8, 8), gain=8), h).fused == {"rmsnorm": 1, "activation": 1}


def uses(program, name):
    return any(op.name == name for part in program.parts for op in part.ops)


@pytest.mark.parametrize(
    ("refused", "lost"),
    [
        (lambda program: uses(program, "partner"), {"rope": 1}),
        (lambda program: uses(program, "index"), {"loss": 1}),
        (lambda program: uses(program, "sigmoid"), {"gated": 1}),
        (lambda program: uses(program, "sigmoid") and uses(program, "tile") and program.a, {}),
        (lambda program: True, COUNTS),
    ],
    ids=["rotation", "loss backward", "map", "tail backward", "everything"],
)
def test_a_refusal_costs_only_its_own_sites(monkeypatch, refused, lost):
    def choose(program, rows, target):
        if refused(program):
            raise Refusal(codes.PROGRAM, "it is refused")

    monkeypatch.setattr(run, "choose", choose)
    backend = check(Transformer(bias=False), *inputs())
    assert backend.fused == {kind: count for kind, count in COUNTS.items() if kind not in lost}
    assert sorted(backend.declined) == sorted((k, "kernel-program") for k, n in lost.items() for _ in range(n))


def test_control_flow_is_left_alone():
    def block(m, x):
        return torch.cond(x.sum() > -1e9, lambda x: F.gelu(F.linear(x, m.w)), lambda x: x * m.w, (x,))

    backend = check(Function(block, w=(8, 8)), torch.randn(8, 8, dtype=torch.float64))
    assert (backend.fused, backend.declined) == ({}, [("activation", "inside-transform")])


def test_a_nested_compile_region():
    layer = torch.compiler.nested_compile_region(lambda x, w, u: x + F.linear(F.gelu(F.linear(x, w)), u))
    model = Function(lambda m, x: layer(layer(x, m.w, m.u), m.u, m.w), w=(8, 8), u=(8, 8))
    x = torch.randn(8, 8, dtype=torch.float64, requires_grad=True)
    assert check(model, x).fused == {"activation": 1, "residual": 1}


def test_a_number_of_rows_that_depends_on_the_data():
    model = Function(lambda m, x: F.gelu(F.linear(x[x[:, 0] > 0], m.w)).sum(0), w=(8, 8))
    backend = check(model, torch.randn(8, 8, dtype=torch.float64, requires_grad=True))
    assert (backend.fused, backend.declined) == ({"activation": 1}, [])

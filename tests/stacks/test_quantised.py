"""bitsandbytes' 4-bit layers fuse as plain ones do, with adapters of every kind. Other layers are declined by name."""

import copy
import functools
import statistics
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import (
    Rewritten,
    Traced,
    assert_same,
    batch,
    dumping,
    error,
    fused_in,
    llama_counts,
    step,
    sweep,
    tiny_llama,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench import tiny_models
from bench.four_bit import quantise
from coda_inductor.operators import DEQUANTISE

bitsandbytes, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")

SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 192, "head_dim": 32}
AUTOCAST = functools.partial(torch.autocast, "cpu", torch.bfloat16)


def in_4_bits(model, **settings):
    for layer in quantise(model, **settings).modules():
        layer.support_avx512bf16_for_cpu = False  # or it repacks its weight at the first call without a gradient
    return model


def adapted(model, several=False, **settings):
    config = peft.LoraConfig(r=4, init_lora_weights=False, **{"target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(model, config)
    if several:
        model.add_adapter(
            "other", peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
        )
        model.base_model.set_adapter(["default", "other"])
    return model.train()


def seeded(model, inputs, call=None, context=nullcontext):
    torch.manual_seed(3)
    return step(model, call=call, context=context, **inputs)


@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("fp4", False)])
def test_4_bit_layers_fuse_and_no_unpacked_weight_is_saved(kind, double):
    model, backend = in_4_bits(tiny_llama(**SIZES, attention_bias=True), kind=kind, double=double), Traced()
    inputs = batch(model)
    assert_same(
        seeded(model, inputs, torch.compile(model, backend=backend, dynamic=double)), seeded(model, inputs), 2e-5
    )
    assert (backend.fused, backend.declined) == (llama_counts(1), [])
    graphs = backend.forwards[0].graph, backend.backwards[0].graph
    assert [len(graph.find_nodes(op="call_function", target=DEQUANTISE)) for graph in graphs] == [7, 7]
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=backend)(**inputs).logits, model(**inputs).logits)
    assert backend.fused["gated"] == 2


def test_qlora_with_dropout_gives_eagers_result_through_inductor(tmp_path):
    model, settings = adapted(in_4_bits(tiny_llama(**SIZES)), lora_dropout=0.3), dumping(tmp_path)
    settings["options"]["fallback_random"] = True
    inputs = batch(model)
    assert_same(seeded(model, inputs, torch.compile(model, **settings)), seeded(model, inputs), 2e-5)
    assert fused_in(tmp_path) == [llama_counts(1)]


def test_beside_our_kernels_one_of_them_unpacks_each_weight(tmp_path, monkeypatch):
    unpack, weights = pytest.importorskip("coda_inductor.lowering.triton.unpack"), []
    monkeypatch.setattr(unpack, "unpack", lambda *given, real=unpack.unpack: weights.append(real(*given)))
    device, settings = "cuda" if torch.cuda.is_available() else "cpu", dumping(tmp_path)
    settings["options"]["coda.kernels"] = "triton"
    model = in_4_bits(tiny_llama(**SIZES).to(device)).model.layers[0].mlp
    x = torch.randn(2, 9, 64, device=device, requires_grad=True)
    assert_same(step(model, x, call=torch.compile(model, **settings)), step(model, x), 2e-5)
    assert (fused_in(tmp_path), len(weights)) == ([{"gated": 1}], 6)


@pytest.mark.parametrize("setup", ["several", "bias", "checkpointed"])
def test_adapters_with_dropout_on_plain_layers(setup):
    model, backend = tiny_llama(**SIZES, attention_bias=True, mlp_bias=True), Traced(same_random=True)
    model = adapted(model, setup == "several", lora_dropout=0.3, lora_bias=setup == "bias")
    if setup == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
    inputs = batch(model)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        found = seeded(model, inputs, torch.compile(model, backend=backend, fullgraph=True))
    assert_same(found, seeded(model, inputs), 2e-5)
    assert (backend.fused, backend.declined) == (llama_counts(1), [])
    assert [record.region for record in backend.regions] == ["Projection", "Residual", "Mlp", "LossHead"]
    wheres = backend.forwards[0].graph.find_nodes(op="call_function", target=torch.ops.aten.where.self)
    readers = {user.target for node in wheres if node.meta["val"].shape == (2 * 9, 64) for user in node.users}
    assert readers == {torch.ops.aten.mm.default}  # A dropped input is not saved.


@pytest.mark.parametrize(
    ("prepared", "context", "size"),
    [
        (False, nullcontext, 1),
        pytest.param(False, AUTOCAST, 1, marks=pytest.mark.long),
        (True, AUTOCAST, 1),
        pytest.param(True, nullcontext, 0.1, marks=pytest.mark.long),
        pytest.param(True, nullcontext, 1, marks=pytest.mark.long),
    ],
    ids=["plain", "autocast", "prepared-autocast", "prepared", "prepared-large"],
)
def test_qlora_in_bf16_is_as_exact_as_eager(prepared, context, size):
    """Adapters run in their layer's dtype. Where they are as large as it, and all else is fp32, that is autocast."""
    model = in_4_bits(tiny_llama(torch.bfloat16, **SIZES))
    if prepared:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model, backend = adapted(model, lora_dropout=0.1), Traced(same_random=True)
    for parameter in (x for name, x in model.named_parameters() if "lora_B" in name):
        parameter.data *= size
    wide, inputs = copy.deepcopy(model), batch(model, 4, 16)
    for parameter in (x for x in wide.parameters() if x.is_floating_point()):
        parameter.data = parameter.data.float()
    for layer in (x for x in wide.modules() if isinstance(x, bitsandbytes.nn.Linear4bit)):
        layer.compute_dtype = torch.float32
    exact, eager = seeded(wide, inputs), seeded(model, inputs, context=AUTOCAST if prepared and size == 1 else context)
    found = seeded(model, inputs, torch.compile(model, backend=backend, fullgraph=True), context)
    assert (backend.fused, backend.declined) == (llama_counts(1), [])
    assert [record.region for record in backend.regions] == ["Projection", "Residual", "Mlp", "LossHead"]
    ratios = [error(found[x], exact[x]) / error(eager[x], exact[x]) for x in exact if "lora" in x]
    assert statistics.median(ratios) <= 1.25 and max(ratios) <= 2


@pytest.mark.parametrize("method", ["type_as", "to", "view_as", "reshape_as", "expand_as"])
def test_a_replaced_value_that_lends_its_type_or_shape_draws_nothing(method):
    def block(x, w, a, b):
        z = F.linear(x, w) + F.linear(F.linear(F.dropout(x, 0.5), a), b)
        return getattr(F.dropout(z.tanh(), 0.5), method)(z)

    operands, results = [torch.randn(shape) for shape in ((5, 8), (8, 8), (2, 8), (8, 2))], []
    for function in (torch.compile(block, backend=(backend := Rewritten(same_random=True))), block):
        torch.manual_seed(0)
        results.append(function(*operands))
    assert backend.fused == {"activation": 1}
    torch.testing.assert_close(*results)


def test_a_norm_behind_a_4_bit_layer_in_a_wider_model_fuses():
    """As in Gemma-2 after ``prepare_model_for_kbit_training``, under autocast."""
    model = adapted(in_4_bits(tiny_models.tiny_model("gemma2", num_hidden_layers=1, layer_types=["full_attention"])))
    inputs, backend = tiny_models.tiny_batch(), Rewritten()
    found = seeded(model, inputs, torch.compile(model, backend=backend), AUTOCAST)
    assert (backend.fused, backend.declined) == (llama_counts(1) | {"rmsnorm": 5}, [])
    assert_same(found, seeded(model, inputs, context=AUTOCAST), 0.05)


def test_dropout_that_another_draw_interrupts_is_declined_if_it_must_be_eagers():
    def gated(x, w, a):
        def layer(w):
            return F.linear(x, w) + F.linear(F.linear(F.dropout(x, 0.5), a), a.T.contiguous())

        gate, noise = F.silu(layer(w)), torch.rand(3)
        return gate * layer(w.flip(0)), noise

    operands, backend, results = (torch.randn(5, 8), torch.randn(8, 8), torch.randn(2, 8)), Traced(same_random=True), []
    for call in (gated, torch.compile(gated, backend=backend)):
        torch.manual_seed(0)
        results.append(call(*operands))
    torch.testing.assert_close(*results)
    assert backend.declined == [("gated", "late-operand")]


def test_dora_is_declined_by_name():
    model, backend = adapted(tiny_llama(**SIZES), use_dora=True), Traced()
    inputs = batch(model)
    assert_same(seeded(model, inputs, torch.compile(model, backend=backend)), seeded(model, inputs), 2e-5)
    assert {("gated", "dora-adapter"), ("rope", "dora-adapter")} <= set(backend.declined)


class Int8(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scales = linear.weight.detach().abs().amax(1) / 127
        self.packed = (linear.weight.detach() / self.scales[:, None]).round().to(torch.int8)

    def forward(self, x):
        return torch.ops.aten._weight_int8pack_mm(x.flatten(0, 1), self.packed, self.scales).view(*x.shape[:2], -1)


def test_other_quantised_layers_are_declined_by_name():
    model, backend = tiny_llama(**SIZES), Traced()
    for path, linear in list(model.model.named_modules()):
        if isinstance(linear, nn.Linear):
            model.model.set_submodule(path, Int8(linear))
    with torch.no_grad():
        torch.compile(model, backend=backend)(**batch(model))
    assert {code for _, code in backend.declined} == {"quantised-layer"}
    assert all("_weight_int8pack_mm" in site.reason for site in backend.results[0].declined)


def test_an_adapters_dropout_masks_two_operands_and_an_epilogue():
    def layer(x, weight, down, up):
        linear = torch.nn.functional.linear
        return x + (linear(x, weight) + linear(linear(torch.nn.functional.dropout(x, 0.1), down), up))

    operands = [torch.randn(shape, requires_grad=True) for shape in ((8, 32), (32, 32), (4, 32), (32, 4))]
    backend = Traced()
    torch.compile(layer, backend=backend, fullgraph=True)(*operands)
    gemms = (launch.program for launch in backend.results[0].launches if launch.program.a)
    assert [x.role for program in gemms for x in program.operands if x.dtype == "bool"] == ["mask", "mask", "tile"]


@pytest.mark.parametrize("kernels", sweep(["auto", "triton"], quick=["triton"]))
def test_an_adapters_own_draws_serve_its_backward_and_a_recomputation(kernels, tmp_path):
    """With identities for an adapter, the result shows the mask."""

    def layer(x, gain, weight, down, up):
        n = F.rms_norm(x, (32,), gain)
        return F.silu(F.linear(n, weight) + F.linear(F.linear(dropout(n), down), up))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype, tolerance = (torch.bfloat16, 2e-2) if device == "cuda" else (torch.float32, 1e-5)
    given = torch.rand(150, 32) + 1, torch.rand(32) + 1, torch.zeros(32, 32), torch.eye(32), torch.eye(32)
    operands, settings = [x.to(device, dtype).requires_grad_() for x in given], dumping(tmp_path)
    settings["options"]["coda.kernels"] = kernels
    dropout = functools.partial(F.dropout, p=0.25)
    compiled = torch.compile(lambda *operands: checkpoint(layer, *operands, use_reentrant=False), **settings)
    first, second = (step(nn.Module(), *operands, call=compiled) for _ in range(2))
    keep = first["output 0"] != 0
    assert 0.72 < keep.float().mean() < 0.78
    assert 0.59 < (keep == (second["output 0"] != 0)).float().mean() < 0.66
    dropout = functools.partial(torch.mul, other=keep.to(dtype) / 0.75)
    assert_same(first, step(nn.Module(), *operands, call=layer), tolerance)
    assert fused_in(tmp_path) == [{"rmsnorm": 1, "activation": 1}]

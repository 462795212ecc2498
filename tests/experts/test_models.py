"""transformers' grouped experts."""

import copy
import json

import pytest
import torch
from routed import grouped_mm, routing
from support import Rewritten, Traced, assert_same, check, dumping, error, error_ratios, fused_in, step, sweep

import coda_inductor
from bench.tiny_models import tiny_batch, tiny_model
from tests.rows import chats

TYPES = ["qwen3_moe", "gpt_oss", "deepseek_v3", "mixtral", "qwen2_moe", "olmoe", "glm4_moe", "granitemoe"]
LAYER = {"rmsnorm": 3, "rope": 1, "residual": 2, "experts": 1, "loss": 1}


def one_layer(family="qwen3_moe", **config):
    types = {"layer_types": ["full_attention"]} if family == "gpt_oss" else {}
    return tiny_model(family, num_hidden_layers=1, **types, **config)


def experts_of(family, dtype=torch.float32):
    return one_layer(family).model.layers[0].mlp.experts.to(dtype)


@pytest.mark.parametrize("family", sweep(TYPES, quick=TYPES[:3]))
def test_a_model_equals_eager(family):
    model = tiny_model(family)
    backend = check(model, **tiny_batch(), backend=Rewritten(), tolerance=1e-4)
    assert backend.fused["experts"] == sum(name.endswith(".experts") for name, _ in model.named_modules())
    assert backend.fused["residual"] == 4
    assert not [node for node in backend.graphs[0].graph.nodes if node.target in (torch.sort, torch.histc)]


@pytest.mark.parametrize("family", TYPES[:2])
def test_choices_that_another_rank_serves_count_for_nothing(family):
    experts, (chosen, weights) = experts_of(family), routing(50, dtype=torch.float32)
    experts._is_expert_parallel = True
    chosen[::3, 0], chosen[7] = 4, 4
    x = torch.randn(50, 64, requires_grad=True)
    assert check(experts, x, chosen, weights, backend=Rewritten()).fused == {"experts": 1}


def test_a_bias_that_reaches_rows_of_no_expert_is_declined():
    def layer(x, chosen, first, last, bias):
        expert, order = chosen.sort()
        ends = torch.histc(expert.float(), bins=4, min=0, max=3).cumsum(0).int()
        return grouped_mm(grouped_mm(x[order], first, ends).relu(), last, ends) + bias[expert.clamp(max=3)]

    given = torch.randn(10, 8), torch.arange(10) % 5, torch.randn(4, 8, 8), torch.randn(4, 8, 8), torch.randn(4, 8)
    backend = Rewritten()
    torch.testing.assert_close(torch.compile(layer, backend=backend)(*given), layer(*given))
    assert backend.declined == [("experts", "experts-path")]


def test_experts_with_no_gate():
    experts = experts_of("qwen3_moe")
    experts.has_gate, experts.up_proj = False, torch.nn.Parameter(experts.gate_up_proj[:, :32].clone())
    x = torch.randn(50, 64, requires_grad=True)
    assert check(experts, x, *routing(50, dtype=torch.float32), backend=Rewritten()).fused == {"experts": 1}


@pytest.mark.parametrize("transposed", [False, True])
def test_a_gradient_has_its_weights_layout(transposed):
    experts = experts_of("qwen3_moe")
    experts.is_transposed = transposed
    for name in ("gate_up_proj", "down_proj") if transposed else ():
        setattr(experts, name, torch.nn.Parameter(getattr(experts, name).mT.contiguous()))
    given = torch.randn(50, 64), *routing(50, dtype=torch.float32)
    assert check(experts, *given, backend=Rewritten()).fused == {"experts": 1}
    y = torch.compile(experts, backend=Rewritten())(*given)
    assert all(gradient.is_contiguous() for gradient in torch.autograd.grad(y.sum(), list(experts.parameters())))


@pytest.mark.skipif(torch.cuda.is_available(), reason="for Triton's interpreter")
@pytest.mark.parametrize("family", sweep(TYPES[:2], quick=TYPES[1:2]))
def test_triton_is_as_exact_as_eager(family):
    experts, backend = experts_of(family, torch.bfloat16), Rewritten(kernels="triton")
    given = torch.randn(150, 64, dtype=torch.bfloat16, requires_grad=True), *routing(150, dtype=torch.bfloat16)
    ratios = error_ratios(experts, torch.compile(experts, backend=backend), *given)
    assert max(ratios.values()) <= 1.25, ratios
    assert [site.kernel for site in backend.results[0].fused if site.kind == "experts"] == ["triton"]


def test_the_balancing_loss():
    model = one_layer(router_aux_loss_coef=0.5)
    assert check(model, **tiny_batch(), output_router_logits=True, backend=Rewritten()).fused == LAYER


def test_autocast():
    model, backend = one_layer(num_experts_per_tok=4), Rewritten()
    compiled = torch.compile(model, backend=backend)
    ratios = error_ratios(model, compiled, **tiny_batch(), context=lambda: torch.autocast("cpu", torch.bfloat16))
    assert (backend.fused["experts"], max(ratios.values()) <= 1.25) == (1, True), ratios


@pytest.mark.long
def test_lora_on_the_experts():
    peft = pytest.importorskip("peft")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model, backend, inputs = peft.get_peft_model(one_layer(), config), Rewritten(), tiny_batch()
    assert_same(step(model, **inputs, call=torch.compile(model, backend=backend)), step(model, **inputs), 1e-4)
    assert backend.fused["experts"] == 1


@pytest.mark.parametrize("family", sweep(TYPES[:2], quick=TYPES[:1]))
def test_padding_is_skipped(family):
    model, inputs = one_layer(family), chats.chat([16, 5, 9]) | {"use_cache": False}
    backend, live = Traced(padding="skip"), chats.live(inputs)
    with chats.skipping() as graphs:
        found, expected = step(model, **inputs, call=torch.compile(model, backend=backend)), step(model, **inputs)
    assert (len(graphs), backend.fused) == (1, LAYER), backend.results[0].declined
    assert_same(*(x | {"logits": x["logits"][live]} for x in (found, expected)), 1e-4)


def test_the_balancing_loss_reads_the_padding():
    inputs, backend = chats.chat([16, 5, 9]) | {"use_cache": False}, Rewritten(padding="skip")
    check(one_layer(), **inputs, output_router_logits=True, backend=backend)
    assert "padding-read" in chats.sites(backend)


def test_through_inductor(tmp_path):
    experts = experts_of("qwen3_moe")
    given = torch.randn(200, 64, requires_grad=True), *routing(200, dtype=torch.float32)
    compiled = torch.compile(experts, fullgraph=True, **dumping(tmp_path))
    assert_same(step(experts, *given, call=compiled), step(experts, *given), 2e-5)
    assert fused_in(tmp_path) == [{"experts": 1}]


@pytest.mark.long
@pytest.mark.parametrize("family", TYPES[:2])
def test_a_model_through_inductor(family, tmp_path):
    model, inputs = one_layer(family), tiny_batch()
    compiled = torch.compile(model, fullgraph=True, **dumping(tmp_path))
    assert_same(step(model, **inputs, call=compiled), step(model, **inputs), 1e-4)
    assert fused_in(tmp_path) == [LAYER]


@pytest.mark.long
@pytest.mark.parametrize("family", TYPES[:2])
@pytest.mark.parametrize("padding", ["exact", "skip"])
def test_layer_by_layer_with_checkpoints_and_varying_lengths(family, padding, tmp_path):
    model, plain = tiny_model(family), tiny_model(family)
    coda_inductor.compile(model, dump=tmp_path, padding=padding).gradient_checkpointing_enable()
    for lengths in ([16, 5, 9], [7, 21, 12], [30, 3, 11]):
        inputs = chats.chat(lengths) | {"use_cache": False}
        found, expected = (step(each, **inputs) | {"logits": None} for each in (model, plain))
        assert_same(found, expected, 1e-4)
    assert all(own["experts"] == 1 for own in fused_in(tmp_path) if own["rope"])
    assert not [
        site for graph in json.loads((tmp_path / "report.json").read_text())["graphs"] for site in graph["declined"]
    ]


@pytest.mark.long
@pytest.mark.parametrize("family", TYPES[:2])
def test_disabled_experts_train_under_inductor(family, tmp_path):
    experts = experts_of(family, torch.bfloat16)
    given = torch.randn(200, 64, dtype=torch.bfloat16, requires_grad=True), *routing(200, dtype=torch.bfloat16)
    compiled = torch.compile(experts, backend="coda", options={"coda.dump": tmp_path, "coda.disable": "experts"})
    stock = step(experts, *given, call=torch.compile(experts))
    assert_same(step(experts, *given, call=compiled), stock, 0)
    assert fused_in(tmp_path) == [{}]


@pytest.mark.long
@pytest.mark.parametrize("family", TYPES[:2])
def test_prefill_in_bf16(family, tmp_path):
    experts, (chosen, weights) = experts_of(family, torch.bfloat16), routing(200, dtype=torch.bfloat16)
    compiled, x = torch.compile(experts, **dumping(tmp_path)), torch.randn(200, 64).bfloat16()
    exact = copy.deepcopy(experts).float()
    with torch.no_grad():
        errors = [
            error(call(x, chosen, weights), exact(x.float(), chosen, weights.float())) for call in (compiled, experts)
        ]
    assert errors[0] <= 1.25 * errors[1]
    assert fused_in(tmp_path) == [{"experts": 1}]


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [pytest.param("cute", marks=pytest.mark.hopper), "triton"])
@pytest.mark.parametrize("family", TYPES[:2])
def test_on_the_gpu(family, kernels, tmp_path):
    experts = experts_of(family, torch.bfloat16).cuda()
    x = torch.randn(3000, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    given = x, *routing(3000, dtype=torch.bfloat16, device="cuda")
    compiled = torch.compile(experts, backend="coda", options={"coda.dump": tmp_path, "coda.kernels": kernels})
    ratios = error_ratios(experts, compiled, *given)
    assert max(ratios.values()) <= 1.25, ratios
    (graph,) = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert [site["kernel"] for site in graph["fused"] if site["kind"] == "experts"] == [kernels]

    first, gradient = step(experts, *given, call=compiled), torch.ones_like(x)
    assert_same(step(experts, *given, call=compiled), first, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        compiled(*given).backward(gradient)
    finally:
        torch.cuda.set_sync_debug_mode("default")

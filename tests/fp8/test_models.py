"""``coda.precision="fp8"`` on whole models: what runs in FP8, how exact it is, and what it works with."""

import copy
import json
import statistics

import pytest
import torch
import torch.nn.functional as F
from routed import routing
from rows.chats import chat, counting, skipping
from support import Rewritten, Traced, assert_same, batch, error, step, sweep, tiny_llama, traced_only

from bench import tiny_models
from bench.contenders import with_torchao
from coda_inductor import torch_private as private
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.choice import Target
from coda_inductor.options import Options
from tests.experts.test_models import experts_of
from tests.kernels.test_peepholes import editing

LAYER = ["rmsnorm", "rope", "residual", "rmsnorm", "gated", "residual"]
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="for Triton's interpreter")


def precisions(backend):
    """Each fused site of a region: its kind, and ``fp8`` or why not."""
    sites = (site for record in backend.regions for site in record.sites)
    return [(site.kind, "fp8" if site.fp8 else site.not_fp8[0].name) for site in sites]


def in_fp8(backend):
    return [kind for kind, precision in precisions(backend) if precision == "fp8"]


def median_error(found, exact):
    return statistics.median(error(found[x], exact[x]) for x in exact if x.startswith("d ") and exact[x] is not None)


def run(model, *args, backend=None, dynamic=None, **inputs):
    backend = backend or Rewritten(precision="fp8")
    return step(model, *args, call=torch.compile(model, backend=backend, dynamic=dynamic), **inputs), backend


def assert_near(found, exact):
    """The lower bound shows that something was rounded to four bits."""
    assert 0.01 < median_error(found, exact) < 0.15
    assert_same(found, exact, 0.3)


def test_the_real_backend_is_as_exact_as_torchao_and_reports_each_site(tmp_path):
    model = tiny_llama(num_hidden_layers=1)
    inputs, peer, before = batch(model, 4, 32), copy.deepcopy(model), copy.deepcopy(model.state_dict())
    with_torchao(peer, "rowwise", emulate=True)
    compiled = torch.compile(model, backend="coda", options={"coda.precision": "fp8", "coda.dump": tmp_path})
    exact, found = step(model, **inputs), step(model, call=compiled, **inputs)
    assert_near(found, exact)
    assert median_error(found, exact) <= 1.1 * median_error(step(peer, **inputs), exact)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    (graph,) = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert [site["kind"] for site in graph["fused"] if site.get("precision") == "fp8"] == LAYER
    kept = {site["kind"]: site["not_fp8"]["code"] for site in graph["fused"] if "not_fp8" in site}
    assert (kept, graph["declined"]) == ({"rmsnorm": "fp8-scores", "loss": "fp8-scores"}, [])


def test_every_gemm_of_a_layer_is_in_fp8_and_nothing_in_fp8_is_saved():
    model = tiny_llama(num_hidden_layers=1)
    _, backend = run(model, backend=Traced(precision="fp8"), **batch(model))
    gemms = [x.program for record in backend.regions[:3] for x in record.forward + record.backward if x.program.a]
    assert [program.is_fp8 for program in gemms] == [True] * (4 + 4 + 7)
    saved = [private.value(node) for node in backend.backwards[0].graph.find_nodes(op="placeholder")]
    assert all(x.dtype != torch.float8_e4m3fn for x in saved)


@cpu_only
def test_triton_has_the_references_roundings_and_its_epilogues_find_the_peaks():
    model, graphs = tiny_llama(num_hidden_layers=1), []
    inputs = batch(model, 2, 70)
    found, _ = run(model, backend=editing(graphs, Options("triton", precision="fp8")), **inputs)
    assert_same(found | {"logits": None}, run(model, **inputs)[0] | {"logits": None}, 1e-3)

    calls = (graph.find_nodes(op="call_function", target=torch.ops.coda.launch.default) for graph in graphs)
    programs = [[Program.loads(node.args[1]) for node in own] for own in calls]
    peaks = [[x.skips for x in own if all(output.is_peak for output in x.outputs)] for own in programs]
    # No launch makes attention's result, the head's summed gradient or the seven weights.
    assert (peaks[0], peaks[1].count("rows"), peaks[1].count(None)) == ([], 2, 7)
    casts = graphs[0].find_nodes(op="call_function", target=torch.ops.coda.cast_rows.default)
    assert sorted(node.args[2] for node in casts) == [False] * 4 + [True] * 7


def test_a_prefill_keeps_its_head():
    model = tiny_llama()
    with torch.no_grad():
        found, backend = run(model, input_ids=(ids := batch(model)["input_ids"]))
        assert 0.01 < error(found["logits"], model(ids).logits) < 0.15
    assert precisions(backend) == [*((kind, "fp8") for kind in LAYER * 2), ("rmsnorm", "fp8-scores")]


def test_a_site_whose_sizes_do_not_fit_stays_fused():
    model = tiny_llama(num_hidden_layers=1, intermediate_size=40)
    found, backend = run(model, **(inputs := batch(model)))
    assert [precision for _, precision in precisions(backend)[:6]] == ["fp8"] * 3 + ["fp8-size"] * 3
    assert_near(found, step(model, **inputs))


@pytest.mark.parametrize(
    ("width", "tokens", "precision"), [(4096, 8192, "fp8"), (4096, 512, "fp8-slower"), (512, 8192, "fp8-slower")]
)
def test_auto_asks_what_a_site_would_gain(width, tokens, precision):
    def mlp(x, first, second):
        return x + F.linear(F.gelu(F.linear(x, first)), second)

    with private.without_data():
        shapes = (tokens, width), (2 * width, width), (width, 2 * width)
        operands = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        backend = traced_only(mlp, Target("auto", 89), *operands, options={"precision": "fp8"})
    assert precisions(backend) == [("activation", precision), ("residual", precision)]


def test_a_gpu_without_fp8_is_an_error():
    model = tiny_llama(torch.bfloat16, num_hidden_layers=1)
    with pytest.raises(Exception, match=r"coda.precision='fp8' needs an NVIDIA GPU from sm_89 on .* sm_80 GPU"):
        run(model, backend=Rewritten(Target("auto", 80), precision="fp8"), **batch(model))


def test_a_model_that_torchao_has_converted_is_told_of_the_option():
    model = tiny_llama(num_hidden_layers=1)
    with_torchao(model, "rowwise", emulate=True)
    found, backend = run(model, backend=Rewritten(), **(inputs := batch(model)))
    assert_same(found, step(model, **inputs), 1e-5)
    declined = {site.kind: site.code for site in backend.results[0].declined if site.code.name == "torchao-fp8"}
    assert {"gated", "rope"} <= declined.keys()
    assert 'coda.precision="fp8"' in declined["gated"].remedy


@pytest.mark.parametrize("setting", sweep(["checkpointing", "dynamic", "no rows"], quick=["checkpointing"]))
def test_it_rounds_alike_under(setting):
    model = tiny_llama(num_hidden_layers=1).train()
    expected, _ = run(model, **(inputs := batch(model, 3, 50)))
    if setting == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        backend = Traced(precision="fp8", disable="rows" * (setting == "no rows"))
        found, _ = run(model, backend=backend, dynamic=setting == "dynamic", **inputs)
    assert in_fp8(backend) == LAYER
    assert_same(found, expected, 1e-3)


@pytest.mark.parametrize("padding", ["exact", "skip"])
def test_padded_rows_are_skipped(padding):
    model, work = tiny_llama(num_hidden_layers=1), []
    compiled = torch.compile(model, backend=(backend := Traced(precision="fp8", padding=padding)))
    with skipping() as skipped:
        for inputs in (chat((256,) * 4), chat((256, 20, 0, 100))):
            with counting() as counted:
                found = step(model, call=compiled, **inputs)
            work.append(counted.gemms)
    exact = step(model, **inputs)
    assert_near(*({name: x for name, x in own.items() if name != "logits"} for own in (found, exact)))
    assert (in_fp8(backend), len(skipped)) == (LAYER, padding == "skip")
    assert work[1] < 0.7 * work[0]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_an_adapter_far_smaller_than_its_layer_is_not_flushed(dropout):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
    model = peft.get_peft_model(tiny_llama(num_hidden_layers=1), config).train()
    for parameter in (x for name, x in model.named_parameters() if "lora_B" in name):
        parameter.data *= 1e-7
    inputs, backend, results = batch(model, 4, 32), Traced(same_random=True, precision="fp8"), []
    for call in (torch.compile(model, backend=backend), model):
        torch.manual_seed(0)
        results.append(step(model, call=call, **inputs))
    assert in_fp8(backend) == LAYER
    assert_near(*results)


def test_an_adapter_far_larger_than_its_layer_keeps_its_precision():
    def layer(x, weight, down, up):
        return x + (F.linear(x, weight) + F.linear(F.linear(x, down), up))

    operands = torch.randn(9, 32), torch.randn(32, 32) / 1e6, torch.randn(4, 32), torch.randn(32, 4)
    found = torch.compile(layer, backend=(backend := Rewritten(precision="fp8")))(*operands)
    assert in_fp8(backend) == ["residual"]
    assert error(found, layer(*operands)) < 2**-8


def with_outliers(rows, width=512):
    """Three channels are 50 times as large as the others, and the operands of a layer that reads them."""
    x = torch.randn(rows, width)
    x[:, [3, 70, width - 1]] += 50
    return x.requires_grad_(), torch.randn(48, width).requires_grad_(), torch.randn(rows, 48)


def joined(x, weight, residual):
    return residual + F.linear(x, weight)


@pytest.mark.parametrize("kernels", ["reference", pytest.param("triton", marks=cpu_only)])
def test_outlying_channels_keep_their_precision_at_every_length(kernels, tmp_path):
    options = {"coda.precision": "fp8", "coda.kernels": kernels, "coda.dump": tmp_path}
    compiled = torch.compile(joined, backend="coda", dynamic=True, fullgraph=True, options=options)
    for rows in (5, 200):
        operands = with_outliers(rows)
        found, exact = compiled(*operands), joined(*operands)
        assert 0.004 < error(found, exact) < 0.012  # 0.03 with every channel in FP8
        for own, right in zip(
            *(torch.autograd.grad(y, operands[:2], operands[2]) for y in (found, exact)), strict=True
        ):
            assert error(own, right) < 0.06
    (graph,) = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert [(site["kind"], site["precision"]) for site in graph["fused"] if site["kind"] != "rows"] == [
        ("residual", "fp8")
    ]


def test_a_layer_with_no_rows_has_no_outliers():
    found = torch.compile(joined, backend=Rewritten(precision="fp8"))(*with_outliers(0))
    assert found.shape == (0, 48)


@pytest.mark.parametrize(
    ("family", "kernels"), [("gpt_oss", "reference"), pytest.param("qwen3_moe", "triton", marks=cpu_only)]
)
def test_experts(family, kernels):
    model, given = experts_of(family), (torch.randn(150, 64).requires_grad_(), *routing(150, dtype=torch.float32))
    found, backend = run(model, *given, backend=Rewritten(precision="fp8", kernels=kernels))
    assert in_fp8(backend) == ["experts"]
    assert all(x.program.is_fp8 for x in backend.regions[0].forward + backend.regions[0].backward if x.program.a)
    assert_near(found, step(model, *given))


@pytest.mark.parametrize("family", sweep(["qwen2_moe", "gpt2", "gemma2", "phi3"], quick=["qwen2_moe", "gpt2"]))
def test_other_models(family):
    routing = {"num_experts": 4, "num_experts_per_tok": 4} if "moe" in family else {}  # or FP8 changes the choices
    model, inputs = tiny_models.tiny_model(family, **routing), tiny_models.tiny_batch()
    found, backend = run(model, **inputs)
    assert {precision for _, precision in precisions(backend)} <= {"fp8", "fp8-scores", "fp8-size"}
    assert in_fp8(backend).count("residual") == 4
    assert ("experts" in in_fp8(backend)) == (family == "qwen2_moe")
    assert_near(found, step(model, **inputs))


def test_a_router_keeps_its_precision():
    def routed(x, router, weight):
        weights, _ = F.linear(F.rms_norm(x, (32,)), router).topk(2)
        return x + F.linear(x * weights.sum(1, keepdim=True), weight)

    backend = Rewritten(precision="fp8")
    torch.compile(routed, backend=backend)(*(torch.randn(32, 32) for _ in range(3)))
    assert precisions(backend) == [("rmsnorm", "fp8-scores"), ("residual", "fp8")]

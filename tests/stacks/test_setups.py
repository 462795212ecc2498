"""LoRA, mixed precision, checkpointing and per-layer compilation, on an unmodified Llama."""

import copy
import statistics
from functools import partial

import pytest
import torch
from support import (
    Traced,
    assert_same,
    batch,
    check,
    dumping,
    error,
    error_ratios,
    fused_in,
    llama_counts,
    step,
    tiny_llama,
    traced_only,
)

from coda_inductor.lowering.choice import Target

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    ("targets", "dropout", "norms"),
    [(["q_proj", "v_proj"], 0.0, 3), (["k_proj", "up_proj", "lm_head"], 0.0, 2), ([*PROJECTIONS, "lm_head"], 0.1, 2)],
    ids=["qv", "one-of-each-group", "all"],
)
def test_lora(targets, dropout, norms):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=dropout, init_lora_weights=False)
    model, backend = peft.get_peft_model(tiny_llama(num_hidden_layers=1), settings).train(), Traced(same_random=True)
    arguments, compiled = batch(model), torch.compile(model, backend=backend, fullgraph=True)
    results = []
    for call in (compiled, model):
        torch.manual_seed(1)
        results.append(step(model, call=call, **arguments))
    assert_same(*results, 2e-5)
    assert backend.fused == llama_counts(1) | {"rmsnorm": norms}


@pytest.mark.long
def test_lora_through_inductor(tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules=PROJECTIONS, init_lora_weights=False)
    model = peft.get_peft_model(tiny_llama(num_hidden_layers=1), settings).train()
    arguments, compiled = batch(model), torch.compile(model, **dumping(tmp_path))
    assert_same(step(model, call=compiled, **arguments), step(model, **arguments), 2e-5)
    assert fused_in(tmp_path) == [llama_counts(1)]


def test_frozen_weights_cost_no_gradient_gemm_and_no_saved_input():
    peft = pytest.importorskip("peft")
    model = tiny_llama(torch.bfloat16, num_hidden_layers=1, hidden_size=64, intermediate_size=112)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    rows, length = 2, 37
    backend = traced_only(model, Target("triton", 90), **batch(model, rows, length))
    assert backend.fused == llama_counts(1)

    graph = backend.backwards[0].graph
    assert not [node for node in graph.nodes if "mm" in str(node.target) or "matmul" in str(node.target)]
    over_tokens = [x for region in backend.regions for x in region.backward if x.program.skips == "depth"]
    assert sorted(min(x.rows, x.program.parts[0].width) for x in over_tokens) == [
        8,
        8,
        16,
    ]  # each adapter's B, and both A in one
    saved = [node.meta["val"] for node in graph.find_nodes(op="placeholder") if not node.name.startswith("primals")]
    assert sum(x.numel() == rows * length * 112 for x in saved) == 2  # gate and up, but not down_proj's input
    launches = [launch for region in backend.regions if region.region == "Mlp" for launch in region.backward]
    launches = [x for x in launches if x.program.has_epilogue]
    stored = [part.width for x in launches for part in x.program.parts for out in part.outputs if out.sink == "store"]
    assert sorted(stored) == [64, 112, 112]  # three gradients, and no input of a weight's gradient


def test_autocast_in_bf16():
    model, backend = tiny_llama(num_hidden_layers=1), Traced()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    ratios = error_ratios(
        model, compiled, context=partial(torch.autocast, "cpu", torch.bfloat16), **batch(model, 4, 16)
    )
    assert backend.fused == llama_counts(1)
    assert statistics.median(ratios.values()) <= 1.25


def test_autocast_in_fp16_with_a_gradient_scaler():
    def scaled_step(model, call):
        scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=1024), torch.optim.SGD(model.parameters(), lr=1.0)
        with torch.autocast("cpu", torch.float16):
            loss = call(**arguments).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return [after - before for after, before in zip(model.parameters(), start.parameters(), strict=True)]

    start, backend = tiny_llama(num_hidden_layers=1), Traced()
    arguments, eager, ours = batch(start), copy.deepcopy(start), copy.deepcopy(start)
    pairs = zip(scaled_step(ours, torch.compile(ours, backend=backend)), scaled_step(eager, eager), strict=True)
    assert all(expected.any() and error(found, expected) < 1e-2 for found, expected in pairs)
    assert (backend.fused, backend.declined) == (llama_counts(1), [])


def test_gradient_checkpointing():
    model = tiny_llama().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert check(model, **batch(model)).fused == llama_counts()


def test_layers_compiled_one_by_one_under_checkpointing():
    model, backend = tiny_llama().train(), Traced()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    arguments = batch(model)
    expected = step(model, **arguments)
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_same(step(model, **arguments), expected, 2e-5)
    assert backend.fused == {"rmsnorm": 2, "residual": 2, "gated": 1, "rope": 1}

"""Model families that differ from Llama, each against eager. ``python -m bench.families`` runs all that there are."""

import json
from collections import Counter

import pytest
import torch
from support import Traced, step, sweep

from bench import families, family_page
from bench.tiny_models import tiny_batch, tiny_model
from coda_inductor.findings import EPILOGUE_KINDS
from coda_inductor.reparam.algebra import join

LLAMA = {"rmsnorm": 3, "rope": 1, "gated": 1, "residual": 2, "loss": 1}
SANDWICH = LLAMA | {"rmsnorm": 5}
PARALLEL = {"layernorm": 2, "activation": 1, "residual": 1, "loss": 1}
ONE_LAYER = {"num_hidden_layers": 1}
TYPED = ONE_LAYER | {"layer_types": ["sliding_attention"]}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

FAMILIES = {
    "llama": (ONE_LAYER | {"rope_parameters": LLAMA_3_ROPE}, LLAMA, []),
    "mistral": (ONE_LAYER, LLAMA, []),
    "qwen2": (ONE_LAYER | {"layer_types": ["full_attention"]}, LLAMA, []),
    "qwen3": (ONE_LAYER | {"layer_types": ["full_attention"]}, LLAMA, []),
    "gemma": (ONE_LAYER, LLAMA, []),
    "gemma2": (TYPED, SANDWICH, []),
    "gemma3_text": (TYPED, SANDWICH, []),
    "phi3": (ONE_LAYER | {"partial_rotary_factor": 0.5}, LLAMA, []),
    "glm": (ONE_LAYER, LLAMA, []),
    "granite": (ONE_LAYER | {"residual_multiplier": 0.3, "logits_scaling": 2.5}, LLAMA, []),
    "olmo2": (ONE_LAYER, LLAMA, []),
    "gpt2": ({"n_layer": 1}, {"layernorm": 3, "activation": 1, "residual": 2}, ["loss-without-head"]),
    "gpt_neox": (ONE_LAYER, PARALLEL | {"layernorm": 3, "rope": 1}, []),
    "gptj": ({"n_layer": 1}, PARALLEL | {"rope": 1}, []),
    "falcon": (ONE_LAYER, PARALLEL | {"rope": 1}, []),
    "mixtral": (ONE_LAYER, {"rmsnorm": 3, "rope": 1, "experts": 1, "residual": 2, "loss": 1}, []),
}


@pytest.mark.parametrize(
    "family", sweep(FAMILIES, quick=["qwen3", "gemma2", "phi3", "olmo2", "gpt2", "gpt_neox", "mixtral"])
)
def test_family(family):
    options, fused, declined = FAMILIES[family]
    outcome = families.compare(family, **options)
    assert (outcome.status, outcome.fused, list(outcome.declined)) == ("agrees", fused, declined), outcome.note


@pytest.mark.parametrize("family", ["gemma2", "gpt_neox"])
@pytest.mark.long
def test_family_through_inductor(family, tmp_path):
    options, fused, _ = FAMILIES[family]
    model = tiny_model(family, **options)
    compiled = torch.compile(model, backend="coda", options={"coda.dump": tmp_path})
    found = step(model, call=compiled, **tiny_batch())
    assert families.worst_error(found, step(model, **tiny_batch()))[0] < families.TOLERANCE
    (graph,) = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert Counter(site["kind"] for site in graph["fused"] if site["kind"] in EPILOGUE_KINDS) == fused


def test_lora():
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "lm_head"]
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets, init_lora_weights=False)
    model, backend = peft.get_peft_model(tiny_model("llama", **ONE_LAYER), config), Traced()
    found = step(model, call=torch.compile(model, backend=backend, fullgraph=True), **tiny_batch())
    assert backend.fused == LLAMA | {"rmsnorm": 2}
    assert families.worst_error(found, step(model, **tiny_batch()))[0] < families.TOLERANCE


def test_the_sweep_notices_a_wrong_gradient():
    expected = step(tiny_model("llama", **ONE_LAYER), **tiny_batch())
    name = "d model.layers.0.input_layernorm.weight"
    error, where = families.worst_error(expected | {name: expected[name] * 1.001}, expected)
    assert where == name
    assert error > families.TOLERANCE


@pytest.mark.long
def test_fp64_does_not_excuse_a_wrong_fusion(monkeypatch):
    monkeypatch.setattr(join, "uniform", lambda linear, number: number * 1.01)
    assert families.compare("vit", "image", **ONE_LAYER).status == "fails"


def test_the_page_lists_every_outcome():
    agrees = family_page.Outcome("agrees", fused={"rope": 6}, declined={"second-reader": 2}, graphs=1)
    fails, slow = family_page.Outcome("fails", "wrong"), family_page.Outcome("not run", "slow")
    page = family_page.page({("causal", "a"): agrees, ("causal", "b"): fails, ("masked", "c"): slow}).splitlines()
    assert "| a |  |  | 6 |  |  |  |  |  | 1 | `second-reader` |" in page
    assert "| All | 1 | 0 | 1 | 1 | 75% | `second-reader` 2 |" in page
    assert page.index("Fails (wrong): b.") < page.index("## Masked language models") < page.index("Not run (slow): c.")

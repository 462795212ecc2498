"""Model types whose attention is spelled out, or has sinks, caps, biases or unequal head sizes, against eager."""

from collections import Counter

import pytest
import torch
from support import Traced, step, sweep
from transformers import AutoModelForSeq2SeqLM, T5Config

from bench import families
from bench.tiny_models import tiny_batch, tiny_model
from coda_inductor.attention.routes import served

ONE_LAYER = {"num_hidden_layers": 1}
TYPES = ["sliding_attention", "full_attention"]
MODELS = {
    "llama": (ONE_LAYER, {"attention": 1, "rope": 1, "rmsnorm": 3}),
    "gemma2": (
        {"attn_logit_softcapping": 0.05, "sliding_window": 5, "layer_types": TYPES},
        {"attention": 2, "rope": 2},
    ),
    "gpt_oss": ({"sliding_window": 5, "layer_types": TYPES}, {"attention": 2, "rope": 2}),
    "deepseek_v3": (ONE_LAYER, {"attention": 1}),
    "bloom": ({"n_layer": 1}, {"attention": 1}),
    "mpt": ({"n_layers": 1}, {"attention": 1}),
    "gpt_neo": ({}, {"attention": 2}),
    "codegen": ({"n_layer": 1}, {"attention": 1}),
}


def padded(ids):
    """One row on the left, and one on the right."""
    mask = torch.ones_like(ids)
    mask[0, :5] = mask[1, 9:] = 0
    return mask


def assert_agrees(model, arguments, expected):
    backend = Traced()
    served.clear()
    found = step(model, call=torch.compile(model, backend=backend), **arguments)
    error, where = families.worst_error(found, step(model, **arguments))
    assert error < families.TOLERANCE, where
    fused = Counter(site.kind for result in backend.results for site in result.fused)
    assert {kind: fused[kind] for kind in expected} == expected, [r.declined for r in backend.results]
    assert served.total() == fused["attention"] + fused["mask"]


@pytest.mark.parametrize("name", sweep(MODELS, quick=["gemma2", "gpt_oss", "bloom"]))
def test_spelled_out(name):
    options, expected = MODELS[name]
    model, arguments = tiny_model(name, **options), tiny_batch()
    model.set_attn_implementation("eager")
    with torch.no_grad():
        for parameter in (x for name, x in model.named_parameters() if name.endswith("sinks")):
            parameter.normal_(1.0, 2.0)
    assert_agrees(model, arguments | {"attention_mask": padded(arguments["input_ids"])}, expected)


@pytest.mark.parametrize(("implementation", "kind"), [("eager", "attention"), ("sdpa", "mask")])
def test_t5_learns_its_bias(implementation, kind):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "vocab_size": 600}
    config = T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    model, ids = (
        AutoModelForSeq2SeqLM.from_config(config, attn_implementation=implementation),
        tiny_batch()["input_ids"],
    )
    arguments = {"input_ids": ids, "attention_mask": padded(ids), "labels": ids[:, :7].clone(), "use_cache": False}
    found = step(model, **arguments)
    assert all(found[name].any() for name in found if "relative_attention_bias" in name)
    assert_agrees(model, arguments, {kind: 3})

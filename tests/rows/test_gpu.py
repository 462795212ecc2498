"""Skipped rows and lazy logits in bf16, on each kernel family."""

import copy
import json
import statistics

import pytest
import torch
from rows.chats import chat, live
from support import error, step, tiny_llama

from tests.gpu.rig import FAMILIES, gemm_launches

pytestmark = pytest.mark.gpu
BATCHES = [
    chat((700, 300, 129, 40), vocabulary=999),
    chat((5, 700, 0, 400), left=True, vocabulary=999),
    chat((700,) * 4),
]


def poison():
    [torch.full((size,), torch.nan, device="cuda") for size in [1 << 8, 1 << 14, 1 << 18, 1 << 22, 1 << 25] * 16]


def assert_steps_are_as_exact_as_eager(model, tmp_path, **options):
    settings = {f"coda.{name}": value for name, value in options.items()} | {"coda.dump": tmp_path}
    compiled = torch.compile(model, backend="coda", fullgraph=True, options=settings)

    def read(**inputs):
        return (result := compiled(**inputs)).logits.detach().numel() and result

    for batch in BATCHES:
        inputs = {name: value.cuda() for name, value in batch.items()}
        poison()
        found, eager = step(model, call=read, **inputs), step(model, **inputs)
        exact = step(copy.deepcopy(model).float(), **inputs)
        assert not (options.get("padding") == "skip" and found["logits"][~live(inputs)].any())
        for outputs in (found, eager, exact):  # Eager's cuDNN gives a query with no key other values than zero.
            outputs["logits"] = outputs["logits"][inputs["attention_mask"].bool()]
        names = [name for name, value in exact.items() if value is not None and value.dim()]
        ratios = {name: error(found[name], exact[name]) / error(eager[name], exact[name]) for name in names}
        assert statistics.median(ratios.values()) <= 1.25, ratios
        assert max(ratios.values()) <= 2, ratios
    (graph,) = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert graph["declined"] == []
    return [site["kernel"] for site in graph["fused"] if site["kind"] == "rows"]


@pytest.fixture
def model():
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
    return tiny_llama(torch.bfloat16, vocab_size=16648, head_dim=64, initializer_range=0.02, **sizes).cuda()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("padding", "logits"), [("exact", "stored"), ("skip", "stored"), ("skip", "lazy")])
def test_a_llama(model, family, padding, logits, tmp_path):
    before = gemm_launches(plain=True)
    kernels = assert_steps_are_as_exact_as_eager(model, tmp_path, kernels=family, padding=padding, logits=logits)
    assert kernels == [family]
    chunks = 4 if logits == "lazy" else 3
    assert gemm_launches(plain=True) - before == {family: len(BATCHES) * (2 * (7 + 1) + chunks)}


def test_lora_with_checkpointing(model, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert len(assert_steps_are_as_exact_as_eager(model, tmp_path, padding="skip", logits="lazy")) == 1

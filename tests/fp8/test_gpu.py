"""Whole steps in FP8 on each kernel family, against the same roundings in the reference."""

import copy
import json
import statistics

import pytest
import torch
from rows.chats import chat
from support import error, step, tiny_llama

from coda_inductor.lowering import op
from tests.gpu.rig import FAMILIES

pytestmark = pytest.mark.gpu


def launches(family):
    return sum(x.launches for x in op.kernels.values() if x.program.is_fp8 and x.plan.family == family)


def assert_as_exact_as_the_reference(model, family, tmp_path):
    inputs = {name: value.cuda() for name, value in chat((700, 300, 129, 40), vocabulary=999).items()}
    exact, errors, before = step(copy.deepcopy(model).float(), **inputs), {}, launches(family)
    for kernels in ("reference", family):
        options = {"coda.precision": "fp8", "coda.kernels": kernels, "coda.dump": tmp_path / kernels}
        found = step(model, call=torch.compile(model, backend="coda", fullgraph=True, options=options), **inputs)
        errors[kernels] = [error(found[name], x) for name, x in exact.items() if name[:2] == "d " and x is not None]
    assert statistics.median(errors[family]) <= 1.1 * statistics.median(errors["reference"]) <= 0.15
    assert max(errors[family]) <= 1.25 * max(errors["reference"])
    (graph,) = json.loads((tmp_path / family / "report.json").read_text())["graphs"]
    assert [site["kernel"] for site in graph["fused"] if site.get("precision") == "fp8"] == [family] * 12
    return launches(family) - before


@pytest.fixture
def model():
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
    return tiny_llama(torch.bfloat16, vocab_size=1000, head_dim=64, initializer_range=0.02, **sizes).cuda()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_llama(model, family, tmp_path):
    assert assert_as_exact_as_the_reference(model, family, tmp_path) == 2 * (4 + 4 + 7)


@pytest.mark.hopper
def test_lora(model, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    assert assert_as_exact_as_the_reference(model, "cute", tmp_path) == 2 * (4 + 4) - 1

"""Whole jobs: a model type with any of the features at once gives eager's loss and gradients, and fuses."""

import copy
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import hypothesis
import pytest
import torch
from properties.effort import examples, picks
from rows.chats import IGNORED, chat
from stacks.test_quantised import adapted, in_4_bits
from support import without_code

import coda_inductor
from bench import tiny_models
from coda_inductor import torch_private
from coda_inductor.measure import Bench, agreement

DENSE = ["llama", "qwen3", "gemma2", "phi3", "olmo2", "gpt_neox", "gpt2", "bert", "modernbert"]
ROUTED = ["qwen3_moe", "gpt_oss", "deepseek_v3"]
BATCHES = [(20, 7, 2), (9, 9), (33,), (64, 3, 40, 5, 9), (11, 5, 14, 3)]


class Job(NamedTuple):
    family: str
    spelled: bool
    adapters: str | None
    dropout: float
    checkpointing: bool
    autocast: bool
    layerwise: bool
    dynamic: bool | None
    generates_code: bool
    options: dict


def job_of(pick):
    def maybe():
        return pick([False, True])

    family, adapters = pick(DENSE + ROUTED), pick([None, "lora", "qlora"])
    options = {"padding": pick(["exact", "skip"]), "logits": pick(["stored", "lazy"])}
    options |= {"precision": pick(["model", "model", "fp8"]), "kernels": pick(["auto", "auto", "triton"])}
    # A rounding sends tokens to other experts, so there eager is the reference only in fp32.
    options["precision"], autocast = ("model", False) if family in ROUTED else (options["precision"], maybe())
    generates_code = pick([False] * 3 + [True])
    spelled, dropout = family in ("gemma2", "gpt_oss") or maybe(), pick([0.0, 0.2]) if adapters else 0.0
    dynamic = pick([None, None, True])
    return Job(family, spelled, adapters, dropout, maybe(), autocast, maybe(), dynamic, generates_code, options)


def model_of(job):
    head = "MaskedLM" if "bert" in job.family else "CausalLM"
    model = tiny_models.tiny_model(job.family, head, **{"use_cache": False} if head == "CausalLM" else {})
    model.set_attn_implementation("eager" if job.spelled else "sdpa")
    model.loss_type = f"For{head}"
    if job.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = in_4_bits(model) if job.adapters == "qlora" else model
    targets = r".*attn\.\w+_proj" if job.family in ROUTED else "all-linear"  # PEFT has no dropout for experts.
    return adapted(model, lora_dropout=job.dropout, target_modules=targets) if job.adapters else model


def compiled(model, job, dump):
    if job.layerwise:
        return coda_inductor.compile(model, dynamic=job.dynamic, dump=dump, **job.options)
    options = {f"coda.{name}": value for name, value in (job.options | {"dump": dump}).items()}
    return torch.compile(model, backend="coda", dynamic=job.dynamic, options=options)


def outcome(model, job, inputs):
    def step():
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=job.autocast):
            loss = model(**inputs).loss
        loss.backward()
        return loss

    found = Bench(model).first_step(step)[1]
    return found._replace(gradients={name.removeprefix("_orig_mod."): x for name, x in found.gradients.items()})


def assert_agrees(job, batches):
    torch.compiler.reset()
    eager = model_of(job)
    dtype = (
        torch.float8_e4m3fn if job.options["precision"] == "fp8" else torch.bfloat16 if job.autocast else torch.float
    )
    with ExitStack() as stack:
        dump = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        stack.enter_context(torch_private.tracing_through_checkpoints())
        if not job.generates_code:
            stack.enter_context(mock.patch.object(torch_private, "compile_with_inductor", without_code))
        model = compiled(copy.deepcopy(eager), job, dump)
        for inputs in batches:
            found = agreement(outcome(model, job, inputs), outcome(eager, job, inputs), dtype)
            assert found.holds, found
        graphs = json.loads((dump / "report.json").read_text())["graphs"]
    fused = {site["kind"] for graph in graphs for site in graph["fused"]}
    assert fused >= {"residual", "rows"} | ({"experts"} if job.family in ROUTED else set()), graphs


def batch_of(pick):
    inputs = chat(pick(BATCHES), left=pick([False, True]), vocabulary=tiny_models.VOCABULARY)
    inputs["labels"][:, 0] = IGNORED
    return inputs


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="runs Triton's interpreter")
@examples(3)
@hypothesis.given(picks())
def test_a_job_equals_eager(pick):
    job = job_of(pick)
    batches = [batch_of(pick) for _ in range(2 if job.dynamic or job.layerwise else 1)]
    hypothesis.note(f"{job}\n{[inputs['attention_mask'].tolist() for inputs in batches]}")
    assert_agrees(job, batches)

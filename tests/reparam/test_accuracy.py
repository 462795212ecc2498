"""Gradients of a real model in bf16, whose residual stream is large and whose predictions are sharp."""

import statistics

import pytest
import torch
from support import Traced, error, llama_counts, step

NAME = "HuggingFaceTB/SmolLM2-135M"
NEW = (
    "The ferry to Okrund left late on Tuesday because a crate of quinces had split open on the ramp, and nobody could "
    "agree whose broom should be used. Marit counted the gulls while the purser wrote an apology in green ink, then "
    "crossed it out."
)
PREDICTABLE = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, " * 6
LENGTH = 48


@pytest.fixture(scope="module")
def pretrained():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16), AutoTokenizer.from_pretrained(NAME)
    except OSError as failure:
        pytest.skip(f"{NAME} cannot be loaded: {failure}")


def test_the_median_gradient_is_as_exact_as_eagers(pretrained):
    model, tokenizer = pretrained
    backend = Traced(disable="mask")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for text, confident in ((NEW, False), (PREDICTABLE, True)):
        ids = torch.tensor(tokenizer(text).input_ids[:LENGTH]).view(1, LENGTH)
        labels = ids.masked_fill(torch.arange(LENGTH) < LENGTH // 2, -100) if confident else ids.clone()
        arguments = {"input_ids": ids, "labels": labels, "use_cache": False}
        frequencies = model.model.rotary_emb.inv_freq
        exact = step(model.float(), **arguments)
        model.zero_grad(set_to_none=True)
        model.bfloat16().model.rotary_emb.inv_freq = frequencies
        names = [name for name in exact if name.startswith("d ")]
        eager, ours = (
            statistics.median(error(result[name], exact[name]) for name in names)
            for result in (step(model, call=call, **arguments) for call in (model, compiled))
        )
        print(f"loss {exact['loss']:.3f}: median error {ours:.4f}, eager's {eager:.4f}")
        assert (exact["loss"] < 0.3) == confident
        assert ours <= 1.25 * eager
    assert backend.fused == llama_counts(30)

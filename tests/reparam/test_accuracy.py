"""Gradients of real models in bf16, whose residual streams are large and whose predictions are sharp."""

import copy
import statistics
from collections import defaultdict

import pytest
import torch
from support import Accumulating, Rewritten, error, llama_counts, pretrained, step
from torch.utils._python_dispatch import _disable_current_modes

NAME = "HuggingFaceTB/SmolLM2-135M"
NEW = (
    "The ferry to Okrund left late on Tuesday because a crate of quinces had split open on the ramp, and nobody could "
    "agree whose broom should be used. Marit counted the gulls while the purser wrote an apology in green ink, then "
    "crossed it out."
)
PREDICTABLE = (
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, ",
    "north, east, south, west, ",
    "one, two, three, four, five, ",
    "red, orange, yellow, green, blue, ",
    "spring, summer, autumn, winter, ",
    "do, re, mi, fa, so, la, ti, ",
    "Mercury, Venus, Earth, Mars, ",
    "a, b, c, d, e, f, ",
    "The cat sat on the mat. ",
    "January, February, March, April, ",
)
LENGTH = 48


def accumulating_steps(model, backend):
    """Gives a step's results in fp32, in eager and through `backend`."""
    wide, compiled = copy.deepcopy(model).float(), torch.compile(model, backend=backend, fullgraph=True)

    def fused(**arguments):
        with _disable_current_modes():  # Dynamo compiles nothing under a mode. The backward runs under it again.
            return compiled(**arguments)

    def steps(**arguments):
        exact = step(wide, **arguments, use_cache=False)
        with Accumulating():
            return exact, *(step(model, call=call, **arguments, use_cache=False) for call in (model, fused))

    return steps


@pytest.mark.long
def test_logits_with_a_large_offset_cost_no_parameter_its_accuracy():
    """pythia-70m's logits lie near 1,000. In its early layers eager's error exceeds the gradient, so one batch's ratio
    is a draw between 0.3 and 3 for any two roundings. The mean over several is steady."""
    model, tokenizer = pretrained("EleutherAI/pythia-70m", torch.bfloat16)
    backend, tokens = Rewritten(), tokenizer(NEW, return_tensors="pt").input_ids[0]
    steps, ratios = accumulating_steps(model, backend), defaultdict(list)
    for shift in range(0, 48, 8):
        ids = torch.stack([tokens.roll(-shift - row)[:LENGTH] for row in (0, 4)])
        exact, eager, ours = steps(input_ids=ids, labels=ids)
        for name in (name for name in exact if name.startswith("d ")):
            ratios[name].append(error(ours[name], exact[name]) / error(eager[name], exact[name]))
    assert exact["logits"].mean() > 500
    assert (backend.fused["loss"], backend.fused["layernorm"]) == (1, 13)
    assert max(map(statistics.geometric_mean, ratios.values())) <= 2


@pytest.mark.long
def test_the_median_gradient_is_as_exact_as_eagers():
    """On one predictable text a few tokens decide, and the ratio swings from 0.5 to 1.3. So a batch holds many."""
    model, tokenizer = pretrained(NAME, torch.bfloat16)
    backend = Rewritten(disable="mask")
    steps = accumulating_steps(model, backend)
    words = NEW.split()
    new = [" ".join(words[start:] + words[:start]) for start in range(0, 4 * len(PREDICTABLE), 4)]
    for texts, confident in ((new, False), ([text * 20 for text in PREDICTABLE], True)):
        ids = torch.tensor([row[:LENGTH] for row in tokenizer(texts).input_ids])
        labels = ids.masked_fill(torch.arange(LENGTH) < LENGTH // 2, -100) if confident else ids.clone()
        exact, *results = steps(input_ids=ids, labels=labels)
        names = [name for name in exact if name.startswith("d ")]
        eager, ours = (statistics.median(error(result[name], exact[name]) for name in names) for result in results)
        print(f"loss {exact['loss']:.3f}: median error {ours:.4f}, eager's {eager:.4f}")
        assert (exact["loss"] < 0.3) == confident
        assert ours <= 1.25 * eager
    assert backend.fused == llama_counts(30)

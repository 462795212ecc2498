"""Gradients of a real model in bf16, whose residual stream is large and whose predictions are sharp."""

import copy
import statistics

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


def test_the_median_gradient_is_as_exact_as_eagers():
    """On one predictable text a few tokens decide, and the ratio swings from 0.5 to 1.3. So a batch holds many."""
    model, tokenizer = pretrained(NAME, torch.bfloat16)
    wide, backend = copy.deepcopy(model).float(), Rewritten(disable="mask")
    compiled = torch.compile(model, backend=backend, fullgraph=True)

    def fused(**arguments):
        with _disable_current_modes():  # Dynamo compiles nothing under a mode. The backward runs under it again.
            return compiled(**arguments)

    words = NEW.split()
    new = [" ".join(words[start:] + words[:start]) for start in range(0, 4 * len(PREDICTABLE), 4)]
    for texts, confident in ((new, False), ([text * 20 for text in PREDICTABLE], True)):
        ids = torch.tensor([row[:LENGTH] for row in tokenizer(texts).input_ids])
        labels = ids.masked_fill(torch.arange(LENGTH) < LENGTH // 2, -100) if confident else ids.clone()
        arguments = {"input_ids": ids, "labels": labels, "use_cache": False}
        exact = step(wide, **arguments)
        names = [name for name in exact if name.startswith("d ")]
        with Accumulating():
            results = [step(model, call=call, **arguments) for call in (model, fused)]
        eager, ours = (statistics.median(error(result[name], exact[name]) for name in names) for result in results)
        print(f"loss {exact['loss']:.3f}: median error {ours:.4f}, eager's {eager:.4f}")
        assert (exact["loss"] < 0.3) == confident
        assert ours <= 1.25 * eager
    assert backend.fused == llama_counts(30)

"""The real GPT-2 in bf16. A few features of its residual stream are a thousand times the others."""

import statistics

import pytest
import torch
from reparam.test_accuracy import NEW
from support import Traced, error_ratios, pretrained

NAME = "openai-community/gpt2"
LAYERS = 4
"""The outliers appear in the third."""


@pytest.mark.long
def test_gradients_are_as_exact_as_eagers():
    model, tokenizer = pretrained(NAME, torch.bfloat16, n_layer=LAYERS)
    # A row's first token has the outliers and most of the error, so one row would compare two single roundings.
    ids = tokenizer(NEW, return_tensors="pt").input_ids[0, :40].view(10, 4)
    model.loss_type = "ForCausalLM"  # Without it, transformers logs a warning between the head and the loss.
    stream = model.transformer(ids, output_hidden_states=True).hidden_states[-2].abs()
    assert stream.max() > 1000 * stream.median()
    backend = Traced(disable="mask")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    ratios = error_ratios(model, compiled, input_ids=ids, labels=ids, use_cache=False)
    assert backend.fused == {"layernorm": 2 * LAYERS + 1, "activation": LAYERS, "residual": 2 * LAYERS, "loss": 1}
    print(f"logits {ratios['logits']:.2f}, median {statistics.median(ratios.values()):.2f}")
    assert ratios["logits"] <= 1.25
    assert statistics.median(ratios.values()) <= 1.25

"""The real BERT in 16 bits. Its norms follow their sums, and its trained gains make a few features far the largest."""

import statistics

import pytest
import torch
from reparam.test_accuracy import NEW
from rows.chats import IGNORED
from support import Traced, error_ratios, pretrained

NAME = "google-bert/bert-base-uncased"


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_of_a_padded_batch_are_as_exact_as_eagers(dtype):
    model, tokenizer = pretrained(NAME, dtype, "MaskedLM")
    words = NEW.split()
    texts = [" ".join(words[start:]) for start in range(0, 32, 8)]
    encoded = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    ids, mask = encoded.input_ids, encoded.attention_mask
    hidden = mask.bool() & (torch.arange(ids.shape[1]) % 5 == 2)
    inputs = {"input_ids": ids.masked_fill(hidden, tokenizer.mask_token_id), "attention_mask": mask}
    backend = Traced()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    ratios = error_ratios(model, compiled, **inputs, labels=ids.masked_fill(~hidden, IGNORED))
    assert backend.fused == {"layernorm": 26, "activation": 13, "residual": 24, "loss": 1}
    print(f"logits {ratios['logits']:.2f}, median {statistics.median(ratios.values()):.2f}")
    assert ratios["logits"] <= 1.25
    assert statistics.median(ratios.values()) <= 1.25

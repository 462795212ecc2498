"""An unmodified Llama is matched whole, in every way that people run it."""

from collections import Counter

import pytest
import torch
import transformers
from patterns.capture import capture, kinds, reasons

LAYERS = 2
WHOLE = {"rmsnorm": 2 * LAYERS + 1, "residual": 2 * LAYERS, "gated": LAYERS, "rope": LAYERS, "loss": 1}
WITHOUT_LOSS = {kind: count for kind, count in WHOLE.items() if kind != "loss"}


def llama(dtype=torch.bfloat16, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=LAYERS, vocab_size=53, **sizes, **options)
    return transformers.LlamaForCausalLM(config).to(dtype)


def run(model, batch=2, length=7, labels=True, **options):
    ids = torch.randint(53, (batch, length))
    return capture(model, input_ids=ids, labels=ids if labels else None, **options)


def assert_matched(matches, counts, declined=()):
    assert (Counter(kinds(matches)), reasons(matches)) == (counts, list(declined)), matches.declined


@pytest.mark.parametrize("dynamic", [False, True])
def test_training(dynamic):
    matches = run(llama(attention_bias=True, mlp_bias=True, tie_word_embeddings=True), dynamic=dynamic)
    assert_matched(matches, WHOLE)
    assert all(residual.next_norm for residual in matches.residuals)


def test_one_sequence_with_a_divisor_for_the_loss():
    assert_matched(run(llama(), batch=1, num_items_in_batch=torch.tensor(5)), WHOLE)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        matches = run(llama(torch.float32))
    assert_matched(matches, WHOLE)
    assert {residual.layer.dtype for residual in matches.residuals} == {torch.bfloat16}


def test_returned_hidden_states_cost_no_norm():
    model = llama()
    model(torch.tensor([[1]]), output_hidden_states=True)  # The first such call takes a lock, which breaks the graph.
    assert_matched(run(model, output_hidden_states=True), WHOLE, [])


def test_prefill_of_the_last_logits():
    with torch.inference_mode():
        matches = run(llama().eval(), labels=False, logits_to_keep=1)
    assert_matched(matches, WITHOUT_LOSS | {"rmsnorm": 2 * LAYERS}, ["rmsnorm:norm-rows-sliced"])


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_decoding_from_a_cache(static):
    model = llama().eval()
    cache = transformers.StaticCache(model.config, 16) if static else transformers.DynamicCache(config=model.config)
    model(torch.randint(53, (1, 5)), past_key_values=cache)
    assert_matched(run(model, batch=1, length=1, labels=False, past_key_values=cache, logits_to_keep=1), WITHOUT_LOSS)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_lora_on_every_layer(dropout):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", lora_dropout=dropout)
    matches = run(peft.get_peft_model(llama(), config).train())
    assert_matched(matches, WHOLE, [])
    linears = [linear for projection in matches.projections[:-1] for b in projection.branches for linear in b.layers]
    linears += [residual.layer for residual in matches.residuals]
    assert [layer.linear.adapters[0].scale for layer in linears] == [3.0] * 7 * LAYERS

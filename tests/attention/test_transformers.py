"""The masks that transformers really builds: one graph for each call signature, and the route that each batch needs."""

import pytest
import torch
from mask_cases import Rewriter
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

from coda_inductor.attention import ops

LAYERS, N = 2, 12
CLOSE = {"rtol": 1e-5, "atol": 1e-6}  # The norms and the loss are in fp32 whatever the model's dtype.
POSITION = torch.arange(N)


def build(model_type="llama", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=64, head_dim=8, num_hidden_layers=LAYERS, **sizes, **options)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float64, attn_implementation="sdpa").train()


def assert_same_step(compiled, model, **inputs):
    """Every position's logits reach the loss, padded ones too."""
    ids, results = torch.randint(64, (2, N)), []
    for each in (compiled, model):
        output = each(input_ids=ids, labels=ids, use_cache=False, **inputs)
        results.append((output.logits, torch.autograd.grad(output.loss, list(model.parameters()))))
    assert_close(*results, **CLOSE)


def padded(*lengths):
    return (torch.tensor(lengths)[:, None] > POSITION).long()


@pytest.mark.parametrize("checkpointing", [False, True])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_one_graph_serves_every_attention_mask(checkpointing):
    model, backend = build(), Rewriter("aot_eager_decomp_partition")
    if checkpointing:
        model.gradient_checkpointing_enable()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for route, mask in (
        ("causal", padded(N, N)),
        ("causal+padding", padded(N, N - 1)),
        ("segments+padding", padded(3, 7)),
        ("segments", padded(N, 7).flip(1)),
        ("dense", padded(N, N) * (POSITION != 4)),
    ):
        assert_same_step(compiled, model, attention_mask=mask)
        assert backend.served() == {route: LAYERS * (1 + checkpointing)}
    assert backend.outcomes() == ["fused"] * LAYERS


def test_one_graph_serves_packed_and_whole_rows():
    model, backend = build(), Rewriter()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for route, positions in (("segments", (POSITION % 5, POSITION % 7)), ("causal", (POSITION, POSITION))):
        assert_same_step(compiled, model, position_ids=torch.stack(positions))
        assert backend.served() == {route: LAYERS}
    assert backend.outcomes() == ["fused"] * LAYERS


def test_without_a_mask_nothing_is_left_to_do_at_run_time():
    model, backend = build(), Rewriter()
    assert_same_step(torch.compile(model, backend=backend, fullgraph=True), model)
    assert (backend.outcomes(), backend.served()) == (["fused"] * LAYERS, {})
    assert "scaled_dot_product_attention" not in backend.graphs[0].code


def test_full_and_windowed_layers_share_one_sync(monkeypatch):
    syncs, fetch = [], ops._fetch
    monkeypatch.setattr(ops, "_fetch", lambda spans: syncs.append(len(spans)) or fetch(spans))
    model = build("qwen3", use_sliding_window=True, sliding_window=4, max_window_layers=1)
    backend = Rewriter()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_same_step(compiled, model, attention_mask=padded(N, N))
    assert (backend.served(), syncs) == ({"segments": 1, "causal": 1}, [2])
    assert_same_step(compiled, model, attention_mask=padded(N, 6))
    assert backend.served() == {"segments+padding": 1, "causal+padding": 1}


@torch.no_grad()
def test_prefill_and_decode_with_a_static_cache():
    model, backend = build().eval(), Rewriter()
    ids, mask = torch.randint(64, (2, N)), padded(N, 9).flip(1)
    logits = []
    for each in (torch.compile(model, backend=backend), model):
        cache = StaticCache(model.config, max_cache_len=2 * N)
        steps = [(0, N - 1), (N - 1, N)]
        logits.append([each(ids[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in steps])
    assert_close(*logits, **CLOSE)
    assert (set(backend.outcomes()), backend.served()) == ({"fused"}, {"segments": LAYERS})

"""A small Llama on each kernel family, against eager. Every test of a family compiles the same graph."""

import copy
import json
import statistics
from collections import Counter

import pytest
import torch
from support import batch, counting_batches, error, error_ratios, llama_counts, tiny_llama, train

from coda_inductor.findings import EPILOGUE_KINDS
from tests.gpu.rig import DEVICE, FAMILIES, gemm_launches

pytestmark = pytest.mark.gpu  # too slow to rehearse
ROWS, LENGTH = 3, 200


@pytest.fixture
def model():
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    # The loss's backward takes this vocabulary in three chunks, of which the last is ragged.
    return tiny_llama(torch.bfloat16, vocab_size=16648, head_dim=64, initializer_range=0.02, **sizes).to(DEVICE)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_as_exact_as_eager(model, family, tmp_path):
    compiled = torch.compile(
        model, backend="coda", fullgraph=True, options={"coda.kernels": family, "coda.dump": tmp_path}
    )
    before = gemm_launches()
    ratios = error_ratios(model, compiled, **batch(model, ROWS, LENGTH))

    (graph,) = json.loads((tmp_path / "report.json").read_text())["graphs"]
    sites = [site for site in graph["fused"] if site["kind"] in EPILOGUE_KINDS]
    assert Counter(site["kind"] for site in sites) == llama_counts()
    assert {site["kernel"] for site in sites} == {family}
    assert gemm_launches() - before == {family: 2 * (4 + 3) + 1 + 3}  # layers' forward and backward; head; its chunks
    assert statistics.median(ratios.values()) <= 1.25, ratios
    assert max(ratios.values()) <= 2, ratios


@pytest.mark.parametrize("family", FAMILIES)
def test_training_follows_eager(model, family):
    batches = counting_batches(model, 200, ROWS, LENGTH)
    exact_losses, exact_updates = train(copy.deepcopy(model).float(), batches, lr=1e-4)
    eager_losses, eager_updates = train(model, batches, lr=1e-4)
    before = gemm_launches()
    losses, updates = train(model, batches, "coda", lr=1e-4, options={"coda.kernels": family})

    assert (gemm_launches() - before).keys() == {family}
    assert exact_losses[-10:].mean() < exact_losses[0] / 4
    assert error(losses, eager_losses) < 0.01
    # Rounding makes any two runs drift apart, so the yardstick is how far eager's bf16 run drifts from its fp32 one.
    for name, exact in exact_updates.items():
        assert error(updates[name], exact) < min(0.25, 2 * error(eager_updates[name], exact) + 0.01), name

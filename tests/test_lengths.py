"""Batches whose length, size and mask keep changing cost no more graphs than Inductor needs, and no more kernels.

Dynamo's own "eager" backend adds no guard, so its number of graphs is a lower bound on Inductor's.
"""

import pytest
import torch
import torch.nn.functional as F
from patterns.cases.base import heads, rotate
from reparam.blocks import Function
from support import Traced, assert_same, batch, error, llama_counts, step, sweep, tiny_llama
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

from coda_inductor.attention.routes import served
from coda_inductor.lowering import op

# Fifty lengths, in no order and on both sides of the tile sizes, then other batch sizes.
LENGTHS = [9 + 37 * index % 131 for index in range(50)]
SHAPES = [(2, length) for length in LENGTHS] + [(3, 17), (1, 40), (5, 64), (1, 7), (4, 2), (1, 128), (2, 3)]


def padded_batch(model, rows, length):
    """Right padding, left padding and none, in turn."""
    inputs = batch(model, rows, length)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, (slice(length // 2, None), slice(length // 2), slice(0))[length % 3]] = 0
    return inputs | {"attention_mask": mask}


def graphs_for(model, batches, backend, tolerance=None):
    """How many graphs the batches take. With a `tolerance`, every step is compared with eager's."""
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for inputs in batches:
        found = step(model, call=compiled, **inputs)
        if tolerance:
            assert_same_step(found, step(model, **inputs), inputs["input_ids"].shape[1], tolerance)
    return counters["stats"]["unique_graphs"] - before


def assert_same_step(found, expected, length, tolerance):
    """Of two tokens only the first predicts, and it sees one key. The true gradients of q and k are then zero, and
    eager's are zero or the rounding of the terms that cancel, by the CPU. So they are held to the size of v's."""
    q, k, v = (f"d model.layers.0.self_attn.{name}_proj.weight" for name in "qkv")
    for name in (q, k) if length == 2 else ():
        assert max(results.pop(name).norm() for results in (found, expected)) <= tolerance * expected[v].norm()
    assert_same(found, expected, tolerance)


def assert_all_fused(backend):
    for result in backend.results:
        kinds = [site.kind for site in result.fused]
        assert {kind: kinds.count(kind) for kind in kinds} == llama_counts(1) | {"mask": 1, "rows": 1}


@pytest.mark.long
def test_many_shapes_take_no_more_graphs_than_inductor():
    assert len(set(LENGTHS)) == 50
    model, backend = tiny_llama(num_hidden_layers=1), Traced()
    batches = [padded_batch(model, *shape) for shape in SHAPES]
    served.clear()
    assert graphs_for(model, batches, backend, 2e-5) <= graphs_for(model, batches, "eager")
    assert_all_fused(backend)
    assert served.keys() >= {"causal", "segments", "causal+padding"}


@pytest.mark.long
def test_mark_dynamic_gives_one_graph():
    model, backend = tiny_llama(num_hidden_layers=1), Traced()
    batches = [padded_batch(model, *shape) for shape in SHAPES[::-1] if shape[0] > 1][2:14]
    for tensor in batches[0].values():
        torch._dynamo.mark_dynamic(tensor, (0, 1))
    assert graphs_for(model, batches, backend, 2e-5) == 1
    assert_all_fused(backend)


def test_under_dynamic_a_square_first_batch_fuses():
    """Its size and its length are one symbol, and a product's sizes become formulas such as ``s**2 // s``."""

    def function(m, x, cos, sin):
        return rotate(heads(F.linear(F.rms_norm(x, (8,)), m.w)), cos, sin)

    model, backend = Function(function, w=(16, 8)), Traced()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for size in (5, 7):
        x = torch.randn(size, size, 8, dtype=torch.float64, requires_grad=True)
        arguments = x, *(torch.randn(size, 8, dtype=torch.float64) for _ in range(2))
        assert_same(step(model, *arguments, call=compiled), step(model, *arguments), 1e-12)
    assert backend.fused == {"rmsnorm": 1, "rope": 1}


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setattr(op, "kernels", {})
    return op.kernels


def launched(kernels):
    return {key for key, kernel in kernels.items() if kernel.launches}


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs Triton's interpreter")
@pytest.mark.parametrize("single_rows", sweep([False, True], quick=[False]))
def test_under_dynamic_a_new_shape_needs_no_new_graph_or_kernel(kernels, single_rows):
    model, backend = tiny_llama(num_hidden_layers=1), Traced(kernels="triton")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    seen = []
    for shape in [(2, 9), (3, 5), (2, 70), *[(4, 3), (1, 11), (1, 33)] * single_rows]:
        inputs = batch(model, *shape)
        assert_same(step(model, call=compiled, **inputs), step(model, **inputs), 2e-5)
        seen.append(launched(kernels))
    assert len(backend.results) == 1 + single_rows  # PyTorch gives a batch of one its own graph.
    assert 0 < len(seen[0]) <= 16
    assert seen == [seen[0]] * len(seen)
    assert_all_fused(backend)


@pytest.mark.gpu
def test_many_shapes_on_the_gpu_take_two_graphs_and_few_kernels(kernels):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "vocab_size": 512}
    model = tiny_llama(torch.bfloat16, num_hidden_layers=1, **sizes).cuda()
    family = "cute" if torch.cuda.get_device_capability() == (9, 0) else "triton"
    compiled = torch.compile(model, backend="coda", fullgraph=True, dynamic=True, options={"coda.kernels": family})
    before, seen = counters["stats"]["unique_graphs"], []
    for shape in SHAPES:
        inputs = batch(model, *shape)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][0, 1 + shape[1] // 4 :] = 0
        found = step(model, call=compiled, **inputs)
        # cuDNN would build a plan for each new shape, which takes longer than everything else here.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            assert error(found["logits"], model(**inputs).logits) < 0.03
        seen.append(launched(kernels))
    assert counters["stats"]["unique_graphs"] - before == 2
    assert len(seen[0]) == 17  # GEMMs: 5 forward, 5 backward, and 3 for the weights. Passes: 4.
    assert seen[-1] == seen[0]

"""Whole compiled models in bf16, under the conditions that a kernel can get wrong with no error."""

import gc
import random
import statistics
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from support import batch, error_ratios, step, tiny_llama
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager
from torch.nn.attention import SDPBackend, sdpa_kernel

from coda_inductor.lowering import op
from coda_inductor.reparam.algebra import chunks
from tests.gpu.rig import DEVICE, FAMILIES, REHEARSAL, best_family, gemm_launches, gpu

pytestmark = gpu
ROWS, LENGTH = 2, 37 if REHEARSAL else 131
LAYER = 4 + 3
"""A layer's fused GEMMs, forward and backward."""


@pytest.fixture(autouse=True)
def automatic_kernels(monkeypatch):
    monkeypatch.setenv("CODA_KERNELS", "triton" if REHEARSAL else "auto")


def llama(vocabulary=512, **config):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "vocab_size": vocabulary}
    return tiny_llama(torch.bfloat16, num_hidden_layers=1, **sizes, **config).to(DEVICE)


def assert_as_exact_as_eager(model, compiled, *args, **kwargs):
    ratios = error_ratios(model, compiled, *args, **kwargs)
    assert statistics.median(ratios.values()) <= 1.25, ratios
    assert all(ratio <= 2 for ratio in ratios.values()), ratios


@pytest.mark.parametrize(("vocabulary", "tied"), [(257, True)] if REHEARSAL else [(50257, True), (32001, False)])
def test_an_odd_vocabulary(vocabulary, tied):
    count = len(chunks.chunks(vocabulary, 8))
    model = llama(vocabulary, tie_word_embeddings=tied)
    inputs = batch(model, ROWS, LENGTH)
    inputs["labels"][1, 1:9] = vocabulary - 1  # in the last tile, whose other columns lie outside the logits
    compiled, before = torch.compile(model, backend="coda", fullgraph=True), gemm_launches()
    assert_as_exact_as_eager(model, compiled, **inputs)

    # Each of several chunks adds its share of the input's gradient to that of the others.
    assert gemm_launches() - before == {best_family(): LAYER + 1 + count * (count > 1)}
    outputs = step(model, call=compiled, **inputs)
    expected = torch.nn.functional.cross_entropy(
        outputs["logits"][:, :-1].flatten(0, 1).double(), inputs["labels"][:, 1:].flatten()
    )
    assert outputs["loss"].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.skipif(REHEARSAL, reason="tests/hazards covers the CPU")
@pytest.mark.parametrize("label", [256, -1])
def test_a_label_outside_the_vocabulary_is_an_assertion_on_the_device(label):
    script = f"""if True:
        import torch, torch.nn.functional as F
        from coda_inductor.lowering import op
        loss = torch.compile(lambda x, w, labels: F.cross_entropy(F.linear(x, w), labels), backend="coda")
        x, w = torch.randn(2, 256, 64, dtype=torch.bfloat16, device="cuda").unbind()
        labels = torch.arange(256, device="cuda")
        print(loss(x.clone(), w.clone(), labels).isfinite().item(), sum(k.launches for k in op.kernels.values()))
        labels[7] = {label}
        loss(x.clone(), w.clone(), labels).item()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "1"], done.stderr
    assert done.returncode and "index out of bounds" in done.stderr


class FromEmbeddings(torch.nn.Module):
    """Attention is spelled out and there is no lookup, because PyTorch's kernels for both add with atomics."""

    def __init__(self):
        super().__init__()
        self.model = llama(attn_implementation="eager")
        for parameter in self.parameters():
            parameter.data = awkward(parameter.data)

    def forward(self, embeddings, labels):
        return self.model(inputs_embeds=embeddings, labels=labels)


def awkward(tensor):
    """`tensor` off any 16-byte boundary, with a gap after each row. All around it is NaN, or no valid label."""
    shape = (*tensor.shape[:-1], tensor.shape[-1] + 3)
    memory = tensor.new_full(shape, torch.nan if tensor.is_floating_point() else 10**9)
    return memory[..., 1:-2].copy_(tensor)


def awkward_inputs():
    embeddings = awkward(torch.randn(ROWS, LENGTH, 128, dtype=torch.bfloat16, device=DEVICE))
    return embeddings.requires_grad_(), awkward(torch.randint(512, (ROWS, LENGTH), device=DEVICE))


@contextmanager
def late_side_stream():
    """Its work starts a good while from now, so a kernel that is launched on another stream runs too early."""
    if REHEARSAL:
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        yield
    torch.cuda.synchronize()


def copied_step(model, compiled, embeddings, labels):
    """Unlike `step`, this never waits for the GPU."""
    model.zero_grad(set_to_none=True)
    embeddings = embeddings.detach().requires_grad_()
    outputs = compiled(embeddings, labels)
    outputs.loss.backward()
    gradients = [x.grad for x in (embeddings, *model.parameters()) if x.grad is not None]
    return [x.detach().clone() for x in (outputs.loss, outputs.logits, *gradients)]


@pytest.mark.parametrize("family", FAMILIES)
class TestStridedMisalignedOperands:
    """One graph for each family."""

    @pytest.fixture
    def models(self, family):
        model, before = FromEmbeddings(), gemm_launches()
        yield model, torch.compile(model, backend="coda", fullgraph=True, options={"coda.kernels": family})
        launches = gemm_launches() - before
        assert launches.keys() == {family}
        assert launches[family] % (LAYER + 1) == 0

    def test_a_step_is_as_exact_as_eager(self, models):
        assert_as_exact_as_eager(*models, *awkward_inputs())

    @pytest.mark.gpu
    def test_a_step_never_waits_for_the_gpu(self, models):
        inputs = awkward_inputs()
        copied_step(*models, *inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss, *_ = copied_step(*models, *inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert loss.isfinite()

    def test_runs_agree_bit_for_bit_on_any_stream(self, models):
        inputs, others = awkward_inputs(), awkward_inputs()
        first = copied_step(*models, *inputs)
        assert len(first) == 3 + 11
        for _ in range(1 if REHEARSAL else 20):
            assert not torch.equal(copied_step(*models, *others)[1], first[1])
            torch.testing.assert_close(copied_step(*models, *inputs), first, rtol=0, atol=0)
        for _ in range(2):
            with late_side_stream():
                aside = copied_step(*models, *inputs)
            torch.testing.assert_close(aside, first, rtol=0, atol=0)


def test_reduce_overhead_replays_with_new_batches_and_weights():
    model = llama(512 if REHEARSAL else 16648)
    compiled = torch.compile(model, backend="coda", fullgraph=True, mode="reduce-overhead")
    skips, launches = counters["inductor"]["cudagraph_skips"], []
    for _ in range(2 if REHEARSAL else 6):
        before = gemm_launches()
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_exact_as_eager(model, compiled, **batch(model, ROWS, LENGTH))
        launches.append(gemm_launches() - before)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    count = 0 if REHEARSAL else len(chunks.chunks(model.config.vocab_size, 8))
    assert launches[0] == {best_family(): LAYER + 1 + count}
    if not REHEARSAL:
        assert counters["inductor"]["cudagraph_skips"] == skips
        assert launches[-2:] == [{}, {}]  # A replay runs no Python.
        assert get_manager(0, create_if_none_exists=False)
        torch.compiler.reset()
        assert not get_manager(0, create_if_none_exists=False)


def bytes_held():
    if not REHEARSAL:
        return torch.cuda.memory_allocated()
    return sum(x.numel() * x.itemsize for x in gc.get_objects() if type(x) is torch.Tensor)


def test_two_thousand_steps_of_changing_lengths_keep_memory_flat():
    model, lengths = llama(), random.Random(0)
    compiled = torch.compile(model, backend="coda", fullgraph=True, dynamic=True)
    steps, longest = (4, 80) if REHEARSAL else (500, 700)

    def train(count):
        for _ in range(count):
            length = lengths.randint(longest // 5, longest)
            inputs = batch(model, lengths.randint(2, 4), length)
            mask = torch.ones_like(inputs["input_ids"])
            mask[0, (slice(length // 2, None), slice(length // 4), slice(0))[length % 3]] = 0
            loss = compiled(**inputs, attention_mask=mask).loss
            loss.backward()
            model.zero_grad(set_to_none=True)
        assert loss.isfinite()

    def state():
        return bytes_held(), len(op.kernels), counters["stats"]["unique_graphs"]

    # cuDNN would build a plan for each new shape, which takes longer than everything else here.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        train(steps // 10 + 1)
        gc.collect()
        gc.disable()  # A cycle that holds a step's tensors is a leak too.
        try:
            warm, before = state(), gemm_launches()
            for _ in range(4):
                train(steps)
                assert state() == warm
        finally:
            gc.enable()
    assert gemm_launches() - before == {best_family(): 4 * steps * (LAYER + 1)}

"""The documented features of ``torch.compile``, each through the real backend."""

import functools
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from stacks import block
from stacks.block import FUSED, results
from support import sweep
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from coda_inductor import backend as backend_module
from coda_inductor.attention.routes import served
from coda_inductor.lowering import op

aten = torch.ops.aten
CLOSE = {"rtol": 2e-4, "atol": 2e-5}
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="runs the Triton kernels in the interpreter")


@pytest.fixture
def coda(tmp_path):
    """Compiles, and afterwards tells what the first graph fused."""

    def compile_(function, kernels="reference", options=(), **settings):
        options = {"coda.dump": tmp_path, "coda.kernels": kernels, **dict(options)}
        return torch.compile(function, backend="coda", options=options, **settings)

    def fused():
        return Counter(
            site["kind"] for site in json.loads((tmp_path / "report.json").read_text())["graphs"][0]["fused"]
        )

    compile_.fused = fused
    return compile_


def launches():
    return sum(kernel.launches for kernel in op.kernels.values())


@pytest.mark.long
def test_compiled_autograd(coda):
    def trained(*inputs):
        loss, logits = block.model(*inputs)
        (loss + logits.square().mean()).backward()

    found, expected = block.inputs(), block.inputs()
    trained(*expected)
    with torch._dynamo.config.patch(compiled_autograd=True):
        coda(trained)(*found)
    assert_close([x.grad for x in found], [x.grad for x in expected], **CLOSE)
    assert coda.fused() == FUSED
    assert counters["compiled_autograd"]["captures"]


@on_the_cpu
@pytest.mark.long
def test_the_cpp_wrapper(coda):
    before = launches()
    assert_close(results(coda(block.model, "triton", {"cpp_wrapper": True})), results(block.model), **CLOSE)
    assert coda.fused() == FUSED and launches() > before


def test_nested_regions(coda):
    layer = torch.compiler.nested_compile_region(block.layer)

    def model(h, *others):
        return block.head(layer(layer(h, *others[:-1]), *others[:-1]), *others)

    assert_close(results(coda(model, fullgraph=True)), results(model), **CLOSE)
    assert coda.fused() == FUSED


@pytest.mark.long
def test_the_mega_cache(coda):
    with fresh_cache():
        expected = results(coda(block.model))
        artifacts, _ = torch.compiler.save_cache_artifacts()
    torch.compiler.reset()
    counters.clear()
    with fresh_cache():
        torch.compiler.load_cache_artifacts(artifacts)
        assert_close(results(coda(block.model)), expected, rtol=0, atol=0)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.parametrize("source", sweep(["marked", "data"], quick=["data"]))
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_unbacked_sizes(coda, tmp_path, source):
    def model(h, mask, gain, w, labels):
        h, labels = h.flatten(0, 1), labels.flatten()
        if source == "data":
            rows = (labels > 3).nonzero()[:, 0]
            h, labels = h[rows], labels[rows]
        torch._check(h.shape[0] == labels.shape[0])
        h = h + F.linear(F.gelu(F.linear(F.rms_norm(h, (16,), gain), w)), w)
        return F.cross_entropy(F.linear(h, w), labels % 16, reduction="none").sum(), h

    def marked(*inputs):
        for x in (inputs[0], inputs[-1]) if source == "marked" else ():
            torch._dynamo.decorators.mark_unbacked(x, 0)
        return compiled(*inputs)

    compiled = coda(model, fullgraph=True)
    assert_close(results(marked), results(model), **CLOSE)
    (graph,) = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert {site["kind"] for site in graph["fused"]} == {"rmsnorm", "activation", "residual", "loss", "rows"}


@pytest.mark.skipif(not hasattr(torch._dynamo, "override_cudagraphs"), reason="this PyTorch lacks it")
@pytest.mark.parametrize(("forced", "mode"), [(True, None), (False, "reduce-overhead")])
def test_the_pass_is_told_of_overridden_cuda_graphs(monkeypatch, forced, mode):
    told, transform = [], backend_module.transform
    monkeypatch.setattr(backend_module, "transform", lambda *x, **y: told.append(y["cudagraphs"]) or transform(*x, **y))
    model = torch._dynamo.override_cudagraphs(fwd=forced)(block.model)
    assert_close(results(torch.compile(lambda *x: model(*x), backend="coda", mode=mode)), results(block.model), **CLOSE)
    assert told == [forced]


@pytest.mark.long
def test_what_pytorch_saves_is_right_in_another_process(tmp_path):
    """With a gradient through the logits, and with a write to them, neither of which a wrapper is there for."""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[1])}
    for run in ("save", "load"):
        done = subprocess.run(
            [sys.executable, "-m", "stacks.block", run, tmp_path], env=environment, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()[-3000:]


def saved_values(compiled):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        found = results(compiled)
    assert_close(found, results(block.model), **CLOSE)
    return sum(sizes)


@on_the_cpu
@pytest.mark.long
def test_a_selective_checkpoint_saves_what_its_policy_says(coda):
    def saving(*names, every=1):
        def contexts():
            seen.clear()
            return create_selective_checkpoint_contexts(policy)

        def policy(context, op, *args, **kwargs):
            name = op.__name__.partition(".")[0]
            seen.extend([] if context.is_recompute else [op])
            saved = any(word in name for word in names) and seen.count(op) % every == 0
            return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

        def model(h, *others):
            h = checkpoint(block.layer, h, *others[:-1], use_reentrant=False, context_fn=functools.partial(contexts))
            return block.head(h, *others)

        torch.compiler.reset()
        seen, compiled = [], coda(model, "triton", fullgraph=True)
        results(compiled)
        before = launches(), served.total()
        saved_values(compiled)
        assert {each.namespace for each in seen} <= {"aten", "prim"}
        assert seen.count(aten.mm.default) == 7
        return launches() - before[0], served.total() - before[1]

    launched, attended = saving()
    assert attended == 2
    assert saving("mm") == (launched - 3, 2)  # The layer's last GEMM never runs again.
    assert saving("attention") == (launched, 1)
    assert saving("mm", every=4) == (launched - 1, 2)


@on_the_cpu
def test_the_flop_counter_sees_a_compiled_backward(coda):
    def flops(function):
        loss, _ = function(*block.inputs())
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_flop_counts()["Global"]

    found, expected = flops(coda(block.model, "triton")), flops(block.model)
    assert found.pop(torch.ops.coda.attention_backward) == 10 * 2 * 2 * block.LENGTH**2 * 8
    assert found[torch.ops.coda.launch] > 0
    assert sum(found.values()) == expected[aten.mm]


@on_the_cpu
@pytest.mark.long
def test_a_memory_budget_is_kept(coda):
    kept = []
    for budget in (1.0, 0.5):
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=budget):
            kept.append(saved_values(coda(block.model, "triton")))
    assert coda.fused() == FUSED
    assert kept[1] < 0.75 * kept[0]

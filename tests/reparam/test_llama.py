"""An unmodified Hugging Face Llama: what fuses, what is saved, and that it trains."""

from collections import Counter

import pytest
import torch
from support import Traced, batch, check, counting_batches, error, llama_counts, tiny_llama, traced_only, train

from coda_inductor.epilogue.program import Program
from coda_inductor.findings import EPILOGUE_KINDS
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam.rewrite import trial

SIZES = {"hidden_size": 64, "intermediate_size": 112, "head_dim": 16, "vocab_size": 1000}
ROWS, LENGTH = 2, 37
TRITON = Target("triton", 90)
LAUNCH = torch.ops.coda.launch.default


def test_training_with_biases_and_tied_embeddings(monkeypatch):
    trials, right = [], trial.Trials._run
    monkeypatch.setattr(trial.Trials, "_run", lambda *args: trials.append(args) or right(*args))
    model = tiny_llama(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    backend = check(model, **batch(model))
    assert (backend.fused, backend.declined) == (llama_counts(), [])
    assert len(trials) == 4
    assert sum(node.name.startswith("coda_table") for node in backend.graphs[0].graph.nodes) == 2


def test_prefill_with_a_cache():
    model = tiny_llama(use_cache=True)
    backend = check(model, context=torch.no_grad, input_ids=batch(model)["input_ids"])
    assert backend.fused == llama_counts(loss=False)


@pytest.mark.parametrize("kind", llama_counts())
def test_a_kind_disabled_alone(kind):
    model = tiny_llama(num_hidden_layers=1)
    backend = check(model, backend=Traced(disable=kind), **batch(model))
    assert backend.fused == {name: count for name, count in llama_counts(1).items() if name != kind}


def test_training_follows_eager():
    model, backend = tiny_llama(num_hidden_layers=1), Traced()
    batches = counting_batches(model, 30, 4, 12, tokens=16)
    (losses, updates), (eager_losses, eager_updates) = (
        train(model, batches, backend, 1e-2),
        train(model, batches, lr=1e-2),
    )
    assert backend.fused == llama_counts(1)
    assert eager_losses[-1] < eager_losses[0] / 2
    assert error(losses, eager_losses) < 1e-5
    assert max(error(updates[name], update) for name, update in eager_updates.items()) < 1e-3


def traced_with_kernels(model, target=TRITON, length=LENGTH):
    """The graphs of a step with real launches, which are not run."""
    return traced_only(model, target, **batch(model, ROWS, length))


def saved_activations(backend):
    """The width and dtype of each saved tensor that has more than a few numbers for each token."""
    inputs = backend.backwards[0].graph.find_nodes(op="placeholder")
    values = [node.meta["val"] for node in inputs if not node.name.startswith(("primals", "tangents"))]
    buffers = {value.untyped_storage(): value.dtype for value in values}
    widths = [(buffer.nbytes() / dtype.itemsize / (ROWS * LENGTH), dtype) for buffer, dtype in buffers.items()]
    return Counter((int(width), dtype) for width, dtype in widths if width.is_integer() and width > 4)


@pytest.mark.usefixtures("small_chunks")
def test_only_the_listed_activations_are_saved():
    backend = traced_with_kernels(tiny_llama(torch.bfloat16, **SIZES))
    assert {site.kernel for site in backend.results[0].fused if site.kind in EPILOGUE_KINDS} == {"triton"}
    saved = saved_activations(backend)
    assert {dtype for _, dtype in saved} == {torch.bfloat16}
    # h twice a layer and once more; q and attention's output; k, v and the two tables; gate and up; the logits.
    assert {width: count for (width, _), count in saved.items()} == {64: 5, 32: 4, 16: 4 + 2, 112: 4, 1000: 1}
    made = [node.meta.get("val") for graph in backend.forwards + backend.backwards for node in graph.graph.nodes]
    whole = [x for x in made if isinstance(x, torch.Tensor) and x.numel() == ROWS * LENGTH * 1000]
    assert len({x.untyped_storage() for x in whole}) <= 2  # the logits, in each graph
    assert {x.dtype for x in whole} == {torch.bfloat16}


def test_checkpointing_recomputes_one_layer_at_a_time():
    model = tiny_llama(torch.bfloat16, **SIZES)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        backend = traced_with_kernels(model.train())
    assert backend.fused == llama_counts()
    saved = {width: count for (width, _), count in saved_activations(backend).items() if width > 16}
    assert saved == {64: 3, 1000: 1}
    launches = backend.backwards[0].graph.find_nodes(op="call_function", target=LAUNCH)
    skipping = Counter(Program.loads(launch.args[1]).skips for launch in launches)
    # Each layer's forward but for its last GEMM. Then the head's backward and each layer's, and the weights' gradients.
    assert skipping == {None: 2 * 3, "rows": 4 + 2 * 5, "depth": 1 + 2 * 7}

"""The head: its chunks, its labels, and the logits that it returns."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from reparam.blocks import Function
from support import Traced, assert_same, check, dumping, error_ratios, fused_in, step

from coda_inductor.reparam.algebra.chunks import chunks

VOCABULARY = 1003
FUSED = {"rmsnorm": 1, "loss": 1}
FORMULAS = {
    "plain": lambda z: z,
    "scaled": lambda z: z / 3,
    "capped": lambda z: torch.tanh(z / 2) * 3,
    "squashed": lambda z: -5 * torch.sigmoid(z * 0.7),
    "curved": lambda z: F.softsign(z) * 3,
}


def stores(backend):
    """How many matrices of the logits' size the forward keeps."""
    return sum(output.sink == "store" for output in backend.regions[0].forward[0].program.parts[0].outputs)


def head(formula="plain", also=None, **options):
    def function(m, x, labels):
        logits = FORMULAS[formula](F.linear(F.rms_norm(x.sin(), (8,), m.gain, 1e-3), m.w, m.bias))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)
        return loss if also is None else loss + also(logits), logits

    return Function(function, w=(VOCABULARY, 8), bias=VOCABULARY, gain=8)


def inputs():
    x = torch.randn(2, 4, 8, dtype=torch.float64, requires_grad=True)
    return x, torch.tensor([[0, 255, 256, -100], [511, 512, 768, 999]])


@pytest.mark.parametrize(("size", "count"), [(96, 1), (8192, 1), (32001, 4), (50257, 7), (128256, 8), (262144, 8)])
def test_chunks_are_whole_tiles_of_one_size(size, count):
    spans, whole = chunks(size, 8), size - size % 8
    assert whole == size or spans.pop(0) == slice(whole, size)
    assert (len(spans), spans[0].start, spans[-1].stop) == (count, 0, whole)
    assert all(a.stop == b.start and a.stop % 256 == 0 for a, b in itertools.pairwise(spans))
    assert len({span.stop - span.start for span in spans[:-1]}) <= 1


@pytest.mark.parametrize(("rows", "count"), [(0, 1), (16, 1), (512, 2), (16384, 8)])
def test_few_rows_take_few_chunks(rows, count, monkeypatch):
    monkeypatch.undo()
    assert len(chunks(128256, rows)) == count
    assert len(chunks(128256, rows, fewest=4)) == max(count, 4)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("formula", FORMULAS)
def test_returned_logits_are_differentiable_alone_and_with_the_loss(formula):
    model, arguments, backend = head(formula, label_smoothing=0.1), inputs(), Traced()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for used in (slice(0, 1), slice(1, 2), slice(0, 2)):
        found, expected = (
            step(model, *arguments, call=lambda *x, f=f, used=used: f(*x)[used]) for f in (compiled, model)
        )
        assert_same(found, expected, 1e-12)
    assert backend.fused == FUSED
    tangents = [node for node in backend.backwards[0].graph.find_nodes(op="placeholder") if "tangent" in node.name]
    assert all(VOCABULARY not in node.meta["val"].shape for node in tangents)
    assert stores(backend) == (2 if formula == "curved" else 1)


@pytest.mark.parametrize(("cap", "copies"), [(30.0, 1), (29.95, 2)])
def test_a_soft_cap_in_bf16_is_as_exact_as_eagers(cap, copies):
    def function(m, x, labels):
        logits = torch.tanh(F.linear(F.rms_norm(x, (64,), m.gain), m.w * 16) / cap) * cap
        return F.cross_entropy(logits.float(), labels, reduction="none")

    model, backend = Function(function, torch.bfloat16, w=(VOCABULARY, 64), gain=64), Traced()
    x, labels = torch.randn(64, 64, dtype=torch.bfloat16, requires_grad=True), torch.randint(VOCABULARY, (64,))
    ratios = error_ratios(model, torch.compile(model, backend=backend), x, labels)
    assert backend.fused == FUSED
    assert stores(backend) == copies
    assert max(ratios.values()) <= 1.25


def test_logits_returned_in_fp32_are_differentiable_and_cost_no_tangent():
    def function(m, x, labels):
        logits = F.linear(x, m.w).float()
        return F.cross_entropy(logits, labels), logits

    model, backend = Function(function, torch.bfloat16, w=(VOCABULARY, 8)), Traced()
    x, labels = torch.randn(8, 8, dtype=torch.bfloat16, requires_grad=True), torch.arange(8)
    compiled = torch.compile(model, backend=backend)
    found, expected = (step(model, x, labels, call=lambda *x, f=f: f(*x)[1]) for f in (compiled, model))
    assert_same(found, expected, 2**-8)
    assert backend.fused == {"loss": 1}
    compiled(x, labels)[0].backward()
    inputs = [node.meta["val"] for node in backend.backwards[0].graph.find_nodes(op="placeholder")]
    assert [value.dtype for value in inputs if value.shape[-1:] == (VOCABULARY,)] == [torch.bfloat16]


@pytest.mark.usefixtures("small_chunks")
def test_logits_with_a_reader_in_the_graph():
    assert check(head("capped", lambda logits: logits.square().mean()), *inputs()).fused == FUSED


def test_returned_logits_under_dynamic_shapes():
    assert check(head(), *inputs(), dynamic=True).fused == FUSED


@pytest.mark.parametrize("also", [None, torch.sum], ids=["detached", "attached"])
def test_overwriting_the_logits_before_the_backward_raises(also):
    loss, logits = torch.compile(head(also=also), backend=(backend := Traced()))(*inputs())
    assert backend.fused == FUSED
    with torch.no_grad():
        logits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_backward_gives_the_same():
    model = head()
    loss, _ = torch.compile(model, backend=(backend := Traced()))(*inputs())
    assert backend.fused == FUSED
    first, second = (torch.autograd.grad(loss, model.w, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_all_labels_ignored():
    model, (x, labels) = head(), inputs()
    loss, _ = torch.compile(model, backend=(backend := Traced()))(x, torch.full_like(labels, -100))
    assert backend.fused == FUSED
    loss.backward()
    assert loss.isnan()
    assert not any(tensor.grad.any() for tensor in (x, *model.parameters()))


def test_a_label_outside_the_vocabulary_is_an_error_under_inductor(tmp_path):
    function = torch.compile(lambda x, w, labels: F.cross_entropy(F.linear(x, w), labels), **dumping(tmp_path))
    x, w = torch.randn(1, 8), torch.randn(16, 8)
    assert function(x, w, torch.tensor([15])).isfinite()
    assert fused_in(tmp_path) == [{"loss": 1}]
    for label in (16, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            function(x, w, torch.tensor([label]))


@pytest.mark.parametrize("flat", [False, True])
def test_each_shifted_tokens_loss_under_dynamic_shapes(flat):
    def function(m, x, labels):
        logits, labels = F.linear(x, m.w)[:, :-1], labels[:, 1:].clamp(min=0)
        if flat:
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return logits.log_softmax(-1).gather(-1, labels[..., None])

    assert check(Function(function, w=(VOCABULARY, 8)), *inputs(), dynamic=True).fused == {"loss": 1}

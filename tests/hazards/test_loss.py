"""What a loss that runs in chunks could lose with no error."""

import pytest
import torch
import torch.nn.functional as F
from reparam.blocks import Function
from support import Traced, error, step

from coda_inductor.reparam.algebra import chunks

VOCABULARY = 2048


@pytest.fixture(autouse=True)
def eight_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "NARROWEST", 256)


def head(dtype, scale=1.0, **options):
    def function(m, x, labels):
        return F.cross_entropy(F.linear(x, m.w).float(), labels, **options) * scale

    return Function(function, dtype, w=(VOCABULARY, 8))


def gradients(model, *inputs, **settings):
    backend = Traced()
    found = step(model, *inputs, call=torch.compile(model, backend=backend, fullgraph=True), **settings)
    assert backend.fused == {"loss": 1}
    return found, backend


def inputs(dtype, rows=64):
    return torch.randn(rows, 8, dtype=dtype, requires_grad=True), torch.randint(VOCABULARY, (rows,))


def test_chunks_add_no_rounding():
    model, (x, labels) = head(torch.bfloat16), inputs(torch.bfloat16)
    found, expected = gradients(model, x, labels)[0], step(model, x, labels)
    for name in ("d w", "d input 0"):  # Both round one fp32 sum, so they differ only where that is nearly a tie.
        assert (found[name] != expected[name]).float().mean() < 0.05, name


def test_a_loss_scale_is_applied_before_fp16_rounds():
    """No token has the first half of the vocabulary as its label, and each of its probabilities underflows fp16."""
    model, (x, labels) = head(torch.float16, scale=2.0**14, reduction="sum"), inputs(torch.float16, 2)
    with torch.no_grad():
        x[:, 0], model.w[:, 0], model.w[: VOCABULARY // 2, 0] = 1, 0, -12
    labels = labels.clamp(min=VOCABULARY // 2)
    found, expected = (
        result["d w"][: VOCABULARY // 2] for result in (gradients(model, x, labels)[0], step(model, x, labels))
    )
    assert expected.abs().median() > 0
    assert error(found, expected) < 0.01


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_logits_with_a_common_offset_leave_no_gradient_along_the_norms_input(norm):
    """A norm ignores its input's scale, so the true gradient has no such component."""

    def function(m, x, labels):
        return F.cross_entropy(F.linear(norm(x, (256,)), m.w).float(), labels)

    model, backend = Function(function, torch.bfloat16, w=(96, 256)), Traced()
    x, labels = torch.randn(32, 256), torch.randint(96, (32,))
    x[:, 0] = 30
    model.w.data[:, 0] = 64
    x = x.bfloat16().requires_grad_()
    direction = F.normalize(norm(x.detach().float(), (256,)))
    calls = model, torch.compile(model, backend=backend)
    eager, ours = ((step(model, x, labels, call=call)["d input 0"] * direction).sum(1).norm() for call in calls)
    assert sum(backend.fused.values()) == 2
    assert ours <= 2 * eager


@pytest.mark.parametrize("curve", [lambda z: z, lambda z: z * 0.5, F.softsign], ids=["plain", "scaled", "curved"])
def test_a_dropped_row_keeps_its_overflow(curve):
    def function(m, x, labels):
        return F.cross_entropy(curve(F.linear(x, m.w))[:-1].float(), labels[1:])

    model, (x, labels) = Function(function, torch.float16, w=(VOCABULARY, 8)), inputs(torch.float16)
    expected = step(model, x, labels)
    x.data[-1] = 6e4
    assert F.linear(x, model.w).isinf().any()
    found = gradients(model, x, labels)[0]
    assert all(error(found[name], expected[name]) < 2e-3 for name in ("d w", "d input 0"))


def test_uneven_micro_batches_equal_one_batch():
    model, (x, labels) = head(torch.float32, scale=1 / 40, reduction="sum"), inputs(torch.float32)
    labels[:24] = -100
    backend = Traced()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    total = sum(compiled(*piece) for piece in zip(x.chunk(2), labels.chunk(2), strict=True))
    whole = F.cross_entropy(F.linear(x, model.w), labels)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, (x, model.w))) for loss in (total, whole)))
    assert backend.fused == {"loss": 1}


def test_no_value_is_read_on_the_host():
    _, backend = gradients(head(torch.float32, label_smoothing=0.1), *inputs(torch.float32))
    nodes = [node for module in backend.forwards + backend.backwards for node in module.graph.nodes]
    assert len(nodes) > 100
    assert not [node for node in nodes if torch.Tag.data_dependent_output in getattr(node.target, "tags", ())]
    assert not [node for node in nodes if torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_negative_smoothing_is_ignored_as_in_eager(dynamic):
    def loss(x, weight, labels, smoothing):
        return F.cross_entropy(F.linear(x, weight), labels, label_smoothing=smoothing)

    operands, backend = (torch.randn(5, 8).double(), torch.randn(16, 8).double(), torch.arange(5)), Traced()
    compiled = torch.compile(loss, backend=backend, dynamic=dynamic, fullgraph=True)
    for smoothing in (0.1, -0.5):
        torch.testing.assert_close(compiled(*operands, smoothing), loss(*operands, smoothing))
    assert (backend.fused, backend.declined) == ({"loss": 1}, [("loss", "loss-options")])

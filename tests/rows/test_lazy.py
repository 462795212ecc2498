"""``coda.logits="lazy"``: logits exist only if they are read, and are then right."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from rows.chats import chat, counting, sites
from support import Rewritten, Traced, assert_same, step, tiny_llama, unsettle
from torch import nn

from coda_inductor.reparam.rewrite.lazy import LazyLogits


def lazily(model, kind=Traced):
    return torch.compile(model, backend=kind(logits="lazy"), fullgraph=True)


def test_no_tensor_of_tokens_by_vocabulary_exists():
    model, inputs = tiny_llama(vocab_size=1000, num_hidden_layers=1), chat((100, 50) * 4, vocabulary=1000)
    compiled = torch.compile(model, backend="coda", fullgraph=True, options={"coda.logits": "lazy"})
    loss = lambda call: lambda **given: call(**given).loss  # noqa: E731
    assert_same(step(model, call=loss(compiled), **inputs), step(model, call=loss(model), **inputs), 2e-5)
    result = compiled(**inputs)
    assert (result.logits.shape, result.logits.dtype, len(result.logits)) == ((8, 100, 1000), torch.float32, 8)
    assert result.logits.requires_grad
    with pytest.raises(RuntimeError, match="not read before their backward"):
        result.loss.backward() or result.logits.sum()

    torch.compiler.reset()
    compiled = lazily(model)
    compiled(**inputs).loss.backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(**inputs).loss.backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 800 * 1000 * 4 / 3


def test_the_forward_skips_ignored_labels():
    model, works = tiny_llama(), []
    compiled, scattered = lazily(model, Rewritten), chat((512,), prompt=0)
    scattered["labels"][:, ::2] = -100
    for inputs in (chat((512,), prompt=0), chat((512,), prompt=0.51), scattered):
        with counting() as work:
            compiled(**inputs)
        works.append(work.gemms)
    assert works[0] - works[1] == works[0] - works[2] == 256 * model.lm_head.weight.numel()


def reloaded(x):
    torch.save(x.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


READS = {
    "sliced": lambda x: x[:, :-1].argmax(-1),
    "view": lambda x: x.view(-1, 96).T,
    "listed": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "data": lambda x: x.data,
    "in-a-list": lambda x: torch.cat([x, x]),
    "keyword": lambda x: torch.add(torch.ones(96), other=x),
    "saved": reloaded,
    "in-place": lambda x: x.div_(2) + x,
    "function": Doubled.apply,
    "cast": lambda x: x.double(),
    "compiled": lambda x: torch.compile(lambda y: y.softmax(-1)[..., 0], backend="aot_eager")(x),
    "without-grad-first": lambda x: torch.no_grad()(x.sum)() + x,
}


def test_logits_that_are_read_are_right_and_take_a_second_loss():
    model, inputs = tiny_llama(num_hidden_layers=1), chat((9, 5))
    compiled = lazily(model)
    assert type(compiled(**inputs).logits) is LazyLogits
    assert repr(compiled(**inputs).logits).split("grad_fn")[0] == repr(model(**inputs).logits).split("grad_fn")[0]
    for read in READS.values():
        calls = (
            lambda call=call, read=read: ((out := call(**inputs)).loss * 1, read(out.logits))
            for call in (compiled, model)
        )
        found, expected = (step(model, call=call) for call in calls)
        assert type(found["output 1"]) is torch.Tensor
        assert_same(found, expected, 2e-5)


@pytest.mark.parametrize("change", ["data", "fused-optimizer", "freed"])
def test_logits_never_come_from_weights_that_have_changed(change):
    model, inputs = tiny_llama(num_hidden_layers=1), chat((9, 5))
    compiled = lazily(model, Rewritten)
    early, late, expected = compiled(**inputs).logits, compiled(**inputs).logits, model(**inputs).logits
    early.detach()
    if change == "data":
        model.lm_head.weight.data[3, 4] += 1
    elif change == "freed":
        model.lm_head.weight.untyped_storage().resize_(0)
    else:
        compiled(**inputs).loss.backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()
    torch.testing.assert_close(early, expected)
    with pytest.raises(RuntimeError, match="weights or their input changed"):
        late + 1


@pytest.mark.parametrize("inside", [False, True])
def test_accelerates_cast_to_fp32_is_no_read(inside):
    from accelerate.utils import convert_outputs_to_fp32

    model, inputs = tiny_llama(torch.bfloat16, num_hidden_layers=1), chat((9, 5))
    call = lazily(convert_outputs_to_fp32(model.forward)) if inside else convert_outputs_to_fp32(lazily(model))
    result = call(**inputs)
    assert (type(result.logits), result.logits.dtype) == (LazyLogits, torch.float32)
    promise, loss = weakref.ref(result.logits._promise), result.loss
    assert not promise()._value
    torch.testing.assert_close(result.logits, model(**inputs).logits.float(), atol=0.05, rtol=0.05)
    del result
    gc.collect()
    assert promise() is None
    loss.backward()


def test_a_cast_that_is_kept_outlives_the_backward():
    model, inputs = tiny_llama(num_hidden_layers=1), chat((9, 5))
    result = lazily(model, Rewritten)(**inputs)
    kept = result.logits.float()
    result.loss.backward()
    torch.testing.assert_close(kept, model(**inputs).logits)


def test_without_gradients_they_are_stored():
    model, inputs = tiny_llama(num_hidden_layers=1), chat((9, 5))
    with torch.no_grad():
        found = lazily(model, Rewritten)(**inputs).logits
        assert type(found) is torch.Tensor
        torch.testing.assert_close(found, model(**inputs).logits)


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.norm, self.head, self.loss = nn.LayerNorm(32), nn.Linear(32, 600), loss

    def forward(self, x, labels):
        return self.loss(self.head(self.norm(x)), labels)


LOSSES = {
    "smoothed": lambda z, y: F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten(), label_smoothing=0.1),
    "capped": lambda z, y: F.cross_entropy((3 * torch.tanh(z / 3)).flatten(0, 1), y.flatten(), reduction="none"),
    "curved": lambda z, y: F.cross_entropy(F.softplus(z).flatten(0, 1), y.flatten(), reduction="sum"),
    "z-loss": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()) + z.logsumexp(-1).square().mean(),
    "entropy": lambda z, y: ((log_p := (z / (y[..., None] % 3 + 1.0)).log_softmax(-1)).exp() * log_p).sum(-1),
    "log-probabilities": lambda z, y: (z / 0.7).log_softmax(-1).gather(-1, y.clamp_min(0)[..., None]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_every_kind_of_loss(name):
    model, backend = unsettle(Head(LOSSES[name])).double(), Rewritten(logits="lazy")
    x, labels = torch.randn(2, 140, 32).double().requires_grad_(), chat((140, 9), vocabulary=600)["labels"]
    assert_same(step(model, x, labels, call=torch.compile(model, backend=backend)), step(model, x, labels), 1e-11)
    (record,) = backend.regions
    assert all(output.sink != "store" for part in record.forward[0].program.parts for output in part.outputs)


def test_logits_that_the_graph_reads_are_stored_and_the_report_says_so():
    model, backend = Head(lambda z, y: (LOSSES["smoothed"](z, y), z.argmax(-1))), Rewritten(logits="lazy")
    x, labels = torch.randn(2, 9, 32), chat((9, 5))["labels"]
    assert_same(step(model, x, labels, call=torch.compile(model, backend=backend)), step(model, x, labels), 2e-5)
    assert sites(backend) == ["reference", "logits-stored"]


@pytest.mark.parametrize("label", [600, -1])
def test_a_label_outside_the_vocabulary_is_an_error(label):
    compiled = torch.compile(Head(LOSSES["capped"]), backend="coda", options={"coda.logits": "lazy"})
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        compiled(torch.randn(2, 9, 32), torch.full((2, 9), label))


def test_the_trainer_trains_and_evaluates(tmp_path):
    from transformers import Trainer, TrainingArguments

    inputs, base, results = chat((12, 7, 9, 4) * 2), tiny_llama(num_hidden_layers=1), []
    data = [{name: value[i] for name, value in inputs.items()} for i in range(8)]
    for model in (copy.deepcopy(base), base):
        if model is base:
            model.compile(backend=(backend := Traced(logits="lazy", padding="skip")))
        sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_steps": 2, "use_cpu": True}
        arguments = TrainingArguments(tmp_path, save_strategy="no", report_to=[], learning_rate=1e-2, **sizes)
        real = lambda p: {"mean": p.predictions[inputs["attention_mask"].bool()].mean()}  # noqa: E731
        trainer = Trainer(model, arguments, train_dataset=data, compute_metrics=real)
        loss, metrics = trainer.train().training_loss, trainer.evaluate(data)
        results.append((loss, metrics["eval_loss"], metrics["eval_mean"]))
    assert results[1] == pytest.approx(results[0], rel=1e-3, abs=1e-5)
    assert sites(backend) == ["reference"] * 2

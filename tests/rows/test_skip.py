"""``coda.padding="skip"``: live positions are eager's, the others hold zeros, and what cannot be shown is declined."""

import json
import logging

import pytest
import torch
import torch.nn.functional as F
from rows.chats import chat, counting, live, sites
from support import Rewritten, Traced, assert_same, error, step, sweep, tiny_llama
from torch import nn

from bench import tiny_models
from coda_inductor.attention import ops, routes

SKIPS = ["reference"]


def assert_live_rows_agree(model, compiled, inputs, kept=None, tolerance=2e-5):
    expected, found = step(model, **inputs), step(model, call=compiled, **inputs)
    kept = live(inputs) if kept is None else kept
    assert not found["logits"][~kept].any()
    expected["logits"] = expected["logits"] * kept[..., None]
    assert_same(found, expected, tolerance)


def test_one_graph_serves_every_pattern_with_one_sync(tmp_path, monkeypatch):
    model, fetches, fetch = tiny_llama(), [], ops._fetch
    monkeypatch.setattr(ops, "_fetch", lambda spans: fetches.append(1) or fetch(spans))
    compiled = torch.compile(
        model, backend="coda", fullgraph=True, options={"coda.padding": "skip", "coda.dump": tmp_path}
    )
    assert_live_rows_agree(model, compiled, chat((20, 7, 2)))
    batches = [chat((20, 7, 2), left=True), chat((20, 20, 20)), chat((0, 9, 1), 20), chat((0, 5, 0), 20, left=True)]
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in batches:
            assert_live_rows_agree(model, compiled, inputs)
        for inputs in (chat((0, 0, 0), 20), chat((0, 1, 0), 20)):  # No label is left, so the mean is NaN.
            found = step(model, call=compiled, **inputs)
            assert found["loss"].isnan()
            torch.testing.assert_close(found["logits"], model(**inputs).logits * live(inputs)[..., None])
            assert not any(value.any() for name, value in found.items() if name.startswith("d "))
    assert len(fetches) == 7
    (graph,) = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert [site["kernel"] for site in graph["fused"] if site["kind"] == "rows"] == SKIPS
    assert graph["declined"] == []


def test_the_forward_computes_and_saves_only_live_rows():
    model, inputs, works, saved = tiny_llama(), chat((256, 64, 64, 128)), {}, {}
    for padding in ("exact", "skip"):
        torch.compiler.reset()
        sizes, compiled = {}, torch.compile(model, backend=Rewritten(padding=padding))
        keep = lambda x, sizes=sizes: sizes.update({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes()}) or x  # noqa: E731
        compiled(**inputs)
        with counting() as work, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            compiled(**inputs)
        works[padding], saved[padding] = work.gemms, sum(sizes.values())
    head = model.lm_head.weight.numel()
    assert works["skip"] == (works["exact"] - 1024 * head) // 2 + 5 * 128 * head
    assert saved["skip"] < 0.72 * saved["exact"]


@pytest.mark.parametrize(
    "setup", sweep(["checkpointed", "lora", "dynamic", "spelled", "lazy", "by-layer"], quick=["checkpointed", "lora"])
)
def test_setups(setup):
    model, backend = tiny_llama(), Traced(padding="skip", logits="lazy" if setup == "lazy" else "stored")
    if setup == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    if setup == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if setup == "spelled":
        model.set_attn_implementation("eager")
    batches = [chat((20, 7, 2)), chat((11, 5, 14, 3), left=setup != "spelled")][: 1 + (setup in ("dynamic", "lazy"))]
    if setup == "by-layer":
        expected = step(model, **batches[0])
        for layer in model.model.layers:
            layer.compile(backend=backend)
        found = step(model, **batches[0])
        assert_same({**found, "logits": None}, {**expected, "logits": None}, 2e-5)
    else:
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=setup in ("dynamic", "lazy"))

        def read(**inputs):
            return (result := compiled(**inputs)).logits.detach().numel() and result

        with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
            for inputs in batches:
                assert_live_rows_agree(model, read, inputs)
    assert sites(backend) == SKIPS


@pytest.mark.parametrize("left", [False, True])
def test_prefill_with_a_cache_and_the_last_logits(left):
    model, backend, inputs = tiny_llama(), Traced(padding="skip"), chat((20, 7, 2), left=left)
    inputs = {**inputs, "labels": None, "use_cache": True, "logits_to_keep": 1}
    with torch.no_grad():
        expected, found = model(**inputs), torch.compile(model, backend=backend, fullgraph=True)(**inputs)
    assert sites(backend) == SKIPS
    assert error(found.logits, expected.logits) < 1e-5
    kept = live(inputs).index_fill(1, torch.tensor([19]), True)[:, None, :, None]
    for own, other in zip(found.past_key_values.layers, expected.past_key_values.layers, strict=True):
        torch.testing.assert_close((own.keys, own.values), (other.keys * kept, other.values * kept))


def test_a_padded_position_that_the_loss_reads_stays_live():
    model, inputs = tiny_llama(), chat((20, 7, 2))
    inputs["labels"][1, 12] = inputs["labels"][2, 2] = 5
    kept = live(inputs)
    kept[1, 11] = True
    assert_live_rows_agree(model, torch.compile(model, backend=Rewritten(padding="skip")), inputs, kept)


@pytest.mark.parametrize("case", ["holes", "no-key-reads-its-row"])
def test_masks_under_which_every_row_is_computed(case):
    model, inputs = tiny_llama(), chat((20, 7, 4), left=case != "holes")
    inputs["attention_mask"][0, 5] = case != "holes"
    model.set_attn_implementation("sdpa" if case == "holes" else "eager")
    everything = torch.ones(3, 20, dtype=torch.bool)
    assert_live_rows_agree(model, torch.compile(model, backend=Traced(padding="skip")), inputs, everything)


@pytest.mark.parametrize("what", ["logits", "lazy-logits", "hidden-states", "frozen-body"])
def test_a_gradient_that_reaches_a_skipped_row_is_an_error(what):
    model, inputs = tiny_llama(num_hidden_layers=1), chat((20, 7, 2))
    model.model.requires_grad_(what != "frozen-body")
    options = {"coda.padding": "skip", "coda.logits": "lazy" if what == "lazy-logits" else "stored"}
    settings = (
        {"backend": "coda", "options": options}
        if what == "hidden-states"
        else {"backend": Traced(**{k[5:]: v for k, v in options.items()})}
    )
    compiled = torch.compile(model.model if what == "hidden-states" else model, **settings)
    compiled(**inputs)[what != "hidden-states"][1, :7].sum().backward()
    with pytest.raises(RuntimeError, match="reached a padded position"):
        compiled(**inputs)[what != "hidden-states"][1, :8].sum().backward()


class Model(nn.Module):
    """One block, with a step `between` its attention and its MLP, one `after` it, and a `scale` of the MLP."""

    def __init__(self, between=lambda h: h, after=lambda h: h, scale=lambda y: y, causal=False, memory=False):
        super().__init__()
        self.between, self.after, self.scale, self.causal = between, after, scale, causal
        self.norms = nn.ModuleList(nn.RMSNorm(32) for _ in range(2))
        self.q, self.k, self.v, self.o, self.up, self.down = (nn.Linear(32, 32, bias=False) for _ in range(6))
        self.memory = nn.Parameter(torch.randn(3, 12, 32)) if memory else None

    def forward(self, x, real):
        n = self.norms[0](x)
        other = n if self.memory is None else self.memory
        q, k, v = (y.unflatten(2, (2, 16)).transpose(1, 2) for y in (self.q(n), self.k(other), self.v(other)))
        mask = real[:, None, None, :] & torch.ones(12, 12, dtype=torch.bool).tril(self.causal or 12)
        h = self.between(x + self.o(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)))
        return self.after(h + self.scale(self.down(F.gelu(self.up(self.norms[1](h))))))


def in_place(h):
    h = h.clone()
    h[:, 1:] = h[:, :-1].clone()
    return h


def hooked(h):
    h.register_hook(lambda gradient: gradient.flip(1))
    return h


WEIGHT = torch.randn(32, 32, 3) / 10
ROW_WISE = {
    "nothing": {},
    "elementwise": {"between": lambda h: torch.tanh(h) * 2 + torch.arange(12.0)[:, None]},
    "norm-by-hand": {"after": lambda h: h / (h.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt() + 1},
    "features": {"between": lambda h: torch.cat(h.chunk(2, -1)[::-1], -1).softmax(-1)},
    "transposed": {"between": lambda h: F.layer_norm(h.transpose(0, 1), (32,)).transpose(0, 1)},
    "scaled": {"scale": lambda y: y * WEIGHT[0, :, 0] * WEIGHT[:3, :12, :1]},
    "flattened": {"after": lambda h: (h.reshape(-1, 32) @ WEIGHT[..., 0]).view(3, 12, 32)},
}
MIXING = {
    "convolution": {"between": lambda h: F.conv1d(h.mT, WEIGHT, padding=1).mT},
    "linear-attention": {"between": lambda h: h @ (h.mT @ h) / 100},
    "cumsum": {"between": lambda h: h.cumsum(1)},
    "mean-pooling": {"after": lambda h: h - h.mean(1, keepdim=True)},
    "balancing": {"after": lambda h: h * h.softmax(-1).mean((0, 1))},
    "shift": {"between": lambda h: torch.cat((h[:, :2], h[:, :-2]), 1)},
    "roll": {"between": lambda h: h.roll(2, 1)},
    "along-the-length": {"between": lambda h: h.softmax(1)},
    "regrouped": {"between": lambda h: h.reshape(3, 32, 12).mT.contiguous()},
    "batch-for-length": {"between": lambda h: h + h.transpose(0, 1).reshape(h.shape)},
    "in-place": {"between": in_place},
    "drop-path": {"scale": lambda y: y * WEIGHT[:3, :1, :1]},
    "hooked": {"between": hooked},
    "not-finite-at-zero": {"after": lambda h: h / h.pow(2).sum(-1, keepdim=True).sqrt()},
}


def run(model, backend, left=True):
    real = chat((12, 7, 3), left=left)["attention_mask"].bool()
    x, compiled = torch.randn(3, 12, 32, requires_grad=True), torch.compile(model, backend=backend)
    calls = (lambda x, call=call: call(x, real) * real[..., None] for call in (compiled, model))
    assert_same(*(step(model, x, call=call) for call in calls), 2e-5)
    return compiled(x, real), live({"attention_mask": real})


@pytest.mark.parametrize("name", ROW_WISE)
def test_operations_on_single_rows(name):
    backend, before = Rewritten(padding="skip"), routes.served["blocks"]
    result, kept = run(Model(**ROW_WISE[name]), backend)
    assert sites(backend) == SKIPS
    assert backend.fused["residual"] == 2
    assert routes.served["blocks"] == before + 2
    assert not result[~kept].any()


@pytest.mark.parametrize("name", MIXING)
def test_operations_that_may_mix_rows_keep_every_row(name):
    backend = (Traced if name == "hooked" else Rewritten)(padding="skip")
    result, kept = run(Model(**MIXING[name]), backend)
    assert sites(backend) == [*SKIPS, "padding-read"]
    assert result[~kept].any()


def test_a_pooled_position_stays_live_even_if_it_is_padding():
    backend = Rewritten(padding="skip")
    run(Model(after=lambda h: h + h[:, 0][:, None]), backend)
    assert sites(backend) == SKIPS


def test_the_padding_of_another_sequence_says_nothing_of_the_queries():
    model, backend, real = Model(memory=True), Rewritten(padding="skip"), chat((12, 7, 3))["attention_mask"].bool()
    x = torch.randn(3, 12, 32, requires_grad=True)
    assert_same(step(model, x, real, call=torch.compile(model, backend=backend)), step(model, x, real), 2e-5)
    assert sites(backend) == [*SKIPS, "padding-unknown"]


def test_a_mask_that_hides_each_token_from_itself_is_no_padding():
    model = Model(causal=-1)
    result, _ = run(model, Rewritten(padding="skip"), left=False)
    assert result.any(-1).all()


@pytest.mark.parametrize("inner", [False, True])
def test_a_graph_break_may_hide_a_reader(inner):
    model, backend = Model(), Rewritten(padding="skip")

    def broken(x, real):
        for _ in range(inner):  # A break in a loop makes Dynamo compile each function that is called on its own.
            torch._dynamo.graph_break()
        h = model(x, real)
        torch._dynamo.graph_break()
        return h.cumsum(1)

    real, x = chat((12, 7, 3), left=True)["attention_mask"].bool(), torch.randn(3, 12, 32)
    torch.testing.assert_close(torch.compile(broken, backend=backend)(x, real), broken(x, real))
    assert sites(backend) == [*SKIPS, "padding-fragment"]


@pytest.mark.parametrize(("family", "code"), [("gemma2", None), ("gpt2", None), ("lfm2", "padding-read")])
def test_model_types(family, code):
    settings = {"layer_types": ["full_attention", "conv"]} if family == "lfm2" else {}
    model, backend = tiny_models.tiny_model(family, **settings), Rewritten(padding="skip")
    model.loss_type = "ForCausalLM"  # GPT-2 warns that it has none, which breaks the graph.
    inputs = chat((20, 7, 4), left=family != "gemma2", vocabulary=model.config.vocab_size)
    kept = torch.ones(3, 20, dtype=torch.bool) if code else None
    assert_live_rows_agree(model, torch.compile(model, backend=backend), {**inputs, "use_cache": False}, kept, 1e-4)
    assert sites(backend) == SKIPS + [code] * bool(code)


@pytest.mark.parametrize("padding", ["exact", "skip"])
def test_much_padding_is_mentioned_once_while_the_option_is_off(padding, caplog):
    compiled = torch.compile(tiny_llama(num_hidden_layers=1), backend=Rewritten(padding=padding))
    with caplog.at_level(logging.WARNING):
        for lengths in ((200, 190), (200, 40), (200, 20)):
            compiled(**chat(lengths))
    said = [record.getMessage()[:29] for record in caplog.records if "padding" in record.getMessage()]
    assert said == ["40% of this batch is padding."] * (padding == "exact")

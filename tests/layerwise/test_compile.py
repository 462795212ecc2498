"""`coda_inductor.compile`: one graph for all layers and one for the head, whatever is done with the model."""

import copy
import inspect
import io
import logging

import pytest
import torch
from rows.chats import chat, live, skipping
from support import LAYER, Rewritten, assert_same, step, sweep, tiny_llama
from torch import nn

import coda_inductor
from bench import tiny_models
from coda_inductor import torch_private
from coda_inductor.attention import ops
from coda_inductor.layerwise.structure import parts

HEAD = {"loss": 1}


@pytest.fixture
def syncs(monkeypatch):
    found, fetch = [], ops._fetch
    monkeypatch.setattr(ops, "_fetch", lambda spans: found.append(1) or fetch(spans))
    return found


def pair(compile, model, **options):
    return compile(copy.deepcopy(model), **options), model


def assert_same_step(models, **inputs):
    assert_same(*(step(model, **inputs) for model in models), 3e-5)


def test_three_layers_with_the_default_cache_are_one_graph_and_one_sync(really, syncs):
    model = tiny_llama(num_hidden_layers=3, use_cache=True)
    keys, signature, eager = list(model.state_dict()), inspect.signature(model.forward), copy.deepcopy(model)
    assert really(model) is model
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (keys, signature)
    inputs = chat((20, 7, 2))
    assert_same_step((model, eager), **inputs)
    assert (really.fused, really.declined, len(syncs)) == ([LAYER, HEAD], [], 1)
    found, expected = ([(x.keys, x.values) for x in cache_of(each(**inputs)).layers] for each in (model, eager))
    torch.testing.assert_close(found, expected)


def cache_of(result):
    return next(value for value in result.values() if hasattr(value, "layers"))


def test_fifty_steps_with_evaluation_compile_a_layer_four_times(quickly):
    model, eager = pair(quickly, tiny_llama(use_cache=True))
    for i in range(50):
        lengths = [5 + i] * (2 + i % 3) if i % 7 == 3 else (5 + i, 3, 4, 2)[: 2 + i % 3]
        with torch.set_grad_enabled(i % 10 < 8):
            inputs = chat(lengths)
            assert_same_step([each.train(i % 10 < 8) for each in (model, eager)], **inputs)
    assert 1 <= quickly.fused.count(LAYER) <= 4


@pytest.mark.parametrize("reentrant", sweep([False, True], quick=[False]))
def test_checkpointing_and_adapters_need_no_setting(coda, syncs, reentrant):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = tiny_llama(num_hidden_layers=3)
    models = [peft.get_peft_model(each, settings) for each in pair(coda, model)]
    models[0].load_state_dict(models[1].state_dict())
    for each in models:
        each.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(models, **chat((20, 7, 2)))
    assert HEAD in coda.fused
    assert (coda.fused[0], coda.declined, len(syncs)) == (LAYER, [], 1)
    assert coda.fused.count(LAYER) <= 1 + reentrant  # whose first pass takes no gradient


def test_the_first_layer_behind_a_frozen_embedding_needs_no_graph_of_its_own(quickly):
    model = tiny_llama()
    model.model.embed_tokens.requires_grad_(False)
    assert_same_step(pair(quickly, model), **chat((9, 9)))
    assert quickly.fused == [LAYER, HEAD]


def test_skipped_padding_and_lazy_logits(coda, syncs):
    (model, eager), inputs = (
        pair(coda, tiny_llama(num_hidden_layers=3), padding="skip", logits="lazy"),
        chat((20, 7, 2)),
    )
    found = step(model, call=lambda: (result := model(**inputs)).logits.detach().numel() and result)
    expected = step(eager, **inputs)
    assert_same(found, expected | {"logits": expected["logits"] * live(inputs)[..., None]}, 3e-5)
    assert (coda.declined, len(syncs)) == ([], 1)


def test_layers_of_several_kinds_keep_their_padding(quickly):
    model = tiny_models.tiny_model("lfm2", layer_types=["full_attention", "conv"])
    inputs = chat((20, 7, 4), left=True, vocabulary=model.config.vocab_size)
    assert_same_step(pair(quickly, model, padding="skip"), **inputs, use_cache=False)
    assert "padding-fragment" in quickly.declined


@pytest.mark.parametrize("write", sweep(["counted", "unseen"], quick=["unseen"]))
def test_a_mask_that_changes_between_steps_is_classified_again(quickly, write):
    models, mask = pair(quickly, tiny_llama()), torch.ones(2, 1, 9, 9, dtype=torch.bool).tril()
    for _ in range(2):
        assert_same_step(models, **chat((9, 9)) | {"attention_mask": mask})
        (mask if write == "counted" else mask.data)[1, :, :, 6:] = False
    assert "mask" in {site["kind"] for graph in quickly.graphs for site in graph["fused"]}


def test_copies_run_on_their_own_weights_with_the_same_graphs(quickly):
    model, eager = pair(quickly, tiny_llama())
    inputs = chat((9, 5))
    step(model, **inputs)
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for parameter in model.parameters():
        parameter.data.zero_()
    for each in copies:
        assert_same_step((each, eager), **inputs)
    assert quickly.fused == [LAYER, HEAD]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(quickly, cache):
    inputs = chat((7, 3), left=True)
    settings = {"attention_mask": inputs["attention_mask"], "max_new_tokens": 4, "cache_implementation": cache}
    found, expected = (
        each.eval().generate(inputs["input_ids"], **settings, output_logits=True, return_dict_in_generate=True).logits
        for each in pair(quickly, tiny_llama(use_cache=True))
    )
    torch.testing.assert_close(found, expected)
    assert cache == "static" or quickly.fused == [LAYER]


def test_two_prefills_that_overlap_as_threads_do_both_run_compiled(really, monkeypatch):
    ran, batches = [], [chat(lengths, left=True) for lengths in ((7, 3), (2, 7))]
    monkeypatch.setattr(
        torch_private, "compile_with_inductor", lambda graph, *_: lambda *x: ran.append(graph) or graph.forward(*x)
    )
    model, eager = pair(really, tiny_llama(use_cache=True).eval())
    found = []

    def between_two_layers(*_):
        hook.remove()
        found.append(model(**batches[0]))

    hook = model.model.layers[1].register_forward_pre_hook(between_two_layers)
    with torch.no_grad():
        found.append(model(**batches[1]))
        for ours, expected in zip(found, (eager(**inputs) for inputs in batches), strict=True):
            torch.testing.assert_close(*([x.keys for x in cache_of(each).layers] for each in (ours, expected)))
    assert (really.fused.count(LAYER), ran.count(ran[0])) == (1, 4)


def test_a_compilation_around_it_sees_the_plain_model(coda):
    (model, eager), backend, inputs = pair(coda, tiny_llama()), Rewritten(), chat((9, 5))
    whole = torch.compile(lambda **given: model(**given), backend=backend, fullgraph=True)
    assert_same(step(model, call=whole, **inputs), step(eager, **inputs), 3e-5)
    assert backend.fused["gated"] == 2


@pytest.mark.long
def test_hooks_that_are_added_later_run(quickly):
    models, inputs = pair(quickly, tiny_llama(num_hidden_layers=3)), chat((9, 5))
    assert_same_step(models, **inputs)
    for each in models:
        each.model.layers[1].mlp.register_forward_hook(lambda module, args, result: 2 * result)
    assert_same_step(models, **inputs)
    torch.testing.assert_close(*(each(**inputs, output_hidden_states=True).hidden_states for each in models))
    assert quickly.fused[0] == LAYER


@pytest.mark.parametrize("family", sweep(["gpt2", "gemma3_text", "mixtral", "opt"], quick=["mixtral", "opt"]))
def test_model_types(quickly, family):
    settings = {"enable_bias": False} if family == "opt" else {}  # Its keys' bias has no gradient but rounding.
    model = tiny_models.tiny_model(family, **settings).eval()
    assert_same_step(pair(quickly, model), **chat((20, 7, 4), vocabulary=model.config.vocab_size))
    assert quickly.fused[0]["residual"] in (1, 2) and HEAD in quickly.fused


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.RMSNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.c(self.b(self.a(x)).relu())


def test_layers_are_found_by_structure(coda):
    model = nn.Sequential(nn.Linear(8, 16), *(Block() for _ in range(9)), nn.Linear(16, 4))
    x = torch.randn(3, 5, 8)
    assert_same(*(step(each, x) for each in pair(coda, model)), 3e-5)
    assert coda.fused == [{"rmsnorm": 1, "activation": 1, "residual": 1}]


def test_a_model_with_no_repeated_layers_is_compiled_whole(coda):
    x = torch.randn(3, 16)
    assert_same(*(step(each, x) for each in pair(coda, Block())), 3e-5)
    assert coda.fused == [{"rmsnorm": 1, "activation": 1, "residual": 1}]


def test_an_encoder_and_a_decoder_are_two_stacks():
    from transformers import T5Config, T5ForConditionalGeneration

    model = T5ForConditionalGeneration(T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2))
    found = parts(model)
    assert [stack.layers for stack in found.stacks] == [list(model.encoder.block), list(model.decoder.block)]
    assert (found.head, found.bodies) == (model, [model.encoder, model.decoder])


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"paddng": "skip"}, TypeError, "no option 'paddng'. The valid ones are kernels"),
        ({"padding": "none"}, ValueError, "exact, skip"),
        ({"mode": "quick"}, RuntimeError, "quick"),
    ],
)
def test_a_bad_option_is_an_error_and_changes_nothing(arguments, error, words):
    model = Block()
    with pytest.raises(error, match=words):
        coda_inductor.compile(model, **arguments)
    assert "forward" not in vars(model)


def test_layers_compiled_by_hand_with_a_cache_get_a_warning(coda, caplog):
    model = tiny_llama(use_cache=True)
    for layer in model.model.layers:
        layer.compile(backend="coda")
    with caplog.at_level(logging.WARNING):
        model(**chat((9, 9)))
    assert sum("use_cache=False" in record.getMessage() for record in caplog.records) == 1


def test_a_reset_lets_a_warning_come_again(quickly, caplog):
    for _ in range(2):
        quickly(nn.Sequential(Block(), Block()))(torch.randn(3, 5, 16))
        torch.compiler.reset()
    assert len(quickly.fused) == 2 and caplog.text.count("not for speed") == 2


def test_a_warning_of_transformers_breaks_no_graph_and_dynamo_logs_no_error(coda, caplog):
    from transformers.utils.logging import get_logger

    logger, dynamos = get_logger("transformers.block"), logging.getLogger("torch._dynamo.metrics_context")

    class Warns(Block):
        def forward(self, x):
            logger.warning_once("a warning")
            return super().forward(x)

    dynamos.addHandler(caplog.handler)
    coda(nn.Sequential(Warns(), Warns()), fullgraph=True)(torch.randn(3, 5, 16))
    dynamos.removeHandler(caplog.handler)
    assert len(coda.fused) == 1 and not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_a_classifier_reads_its_last_real_token_and_gets_no_warning(quickly, caplog):
    from transformers import LlamaForSequenceClassification

    model, inputs = LlamaForSequenceClassification(tiny_llama(pad_token_id=0).config), chat((20, 9, 3))
    inputs |= {
        "input_ids": inputs["input_ids"].clamp_min(1) * inputs["attention_mask"],
        "labels": torch.tensor([0, 1, 1]),
    }
    with skipping() as skipped:
        assert_same_step(pair(quickly, model, padding="skip"), **inputs)
    assert len(skipped) == 1
    assert quickly.fused == [LAYER] and "fused nothing" not in caplog.text

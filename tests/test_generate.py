"""Decoding through ``model.generate``: on the GPU, and in Triton's interpreter."""

import copy
import re
from collections import Counter

import pytest
import torch
from support import Rewritten, Traced, error, llama_counts, pretrained, sweep, tiny_llama
from torch._inductor.utils import run_and_get_code

from coda_inductor.lowering import op

transformers = pytest.importorskip("transformers")

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
WIDE = {"hidden_size": 1024, "intermediate_size": 8192, "head_dim": 64, "num_attention_heads": 16, "vocab_size": 1000}


def prompts(model, rows, length):
    """Left-padded, each row by another amount."""
    ids = torch.randint(1, model.config.vocab_size, (rows, length), device=model.device)
    padding = torch.arange(rows, device=model.device) % (length - 1)
    return {"input_ids": ids, "attention_mask": (torch.arange(length, device=model.device) >= padding[:, None]).long()}


def static(backend="coda", **settings):
    settings = transformers.CompileConfig(backend=backend, **settings)
    settings._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": settings}


def replayed(model, inputs, sequences):
    """The logits of each step of `sequences`, from one uncached forward."""
    mask = torch.ones_like(sequences)
    length = inputs["input_ids"].shape[1]
    mask[:, :length] = inputs["attention_mask"]
    with torch.no_grad():
        logits = model(sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0), use_cache=False).logits
    return logits[:, length - 1 : -1]


def launched():
    return Counter({key: kernel.launches for key, kernel in op.kernels.items()})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_a_layer_decodes_in_four_launches_and_its_attention(monkeypatch):
    monkeypatch.setenv("CODA_KERNELS", "triton")
    model = tiny_llama(num_attention_heads=4, num_key_value_heads=2, use_cache=True).eval()
    settings = static()

    def twice():
        for rows, length in ((2, 7), (3, 12)):  # the second makes the batch size and the cache's length symbolic
            inputs = prompts(model, rows, length) | GREEDY | {"max_new_tokens": 4}
            found, expected = model.generate(**inputs, **settings), model.generate(**inputs)
            torch.testing.assert_close(found.logits, expected.logits, rtol=1e-5, atol=1e-5)

    _, modules = run_and_get_code(twice)
    assert len(modules) == 2
    for code in modules:
        calls = re.findall(
            r"^ +(?:\w+ = )?(torch\.ops\.\w+\.\w+|coda_\w+|cpp_fused|extern_kernels)", code, re.MULTILINE
        )
        steps = ["attention" if "attention" in name else name.removeprefix("coda_") for name in calls]
        layer = ["launch_into", "attention", "launch", "launch", "launch"]
        assert steps[steps.index("launch_into") :] == [*layer, *layer, "launch", "cpp_fused"]


@pytest.mark.parametrize("cache", sweep(["DynamicCache", "StaticCache"], quick=["StaticCache"]))
def test_a_compiled_forward_fills_a_cache_and_decodes_from_it(cache):
    model = tiny_llama(use_cache=True).eval()
    backend, ids = Traced(), torch.randint(96, (2, 10))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    state = getattr(transformers, cache)(config=model.config, **({"max_cache_len": 12} if "Static" in cache else {}))
    with torch.no_grad():
        found = [compiled(piece, past_key_values=state).logits for piece in ids.split([7, 1, 1, 1], 1)]
        assert error(torch.cat(found, 1), model(ids).logits) < 2e-6
    graphs = len(backend.results)
    assert backend.fused == {"rmsnorm": 5 * graphs, "residual": 4 * graphs, "gated": 2 * graphs, "rope": 2 * graphs}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.long
def test_a_real_model_says_what_it_says_in_eager(dtype):
    model, tokenizer = pretrained(CHAT, dtype)
    chats = [[{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Write two lines about a ferry.")]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    assert not inputs["attention_mask"].all()
    backend = Rewritten()
    settings = static(lambda *graph: backend(*graph), mode=None)  # transformers copies all but a function
    found = model.generate(**inputs, **GREEDY, **settings, max_new_tokens=16)
    assert backend.fused == llama_counts(30, loss=False)
    if dtype == torch.float32:
        assert torch.equal(found.sequences, model.generate(**inputs, **GREEDY, max_new_tokens=16).sequences)
        return
    eager = replayed(model, inputs, found.sequences)
    exact = replayed(model.float(), inputs, found.sequences)
    assert error(torch.stack(found.logits, 1), exact) <= 1.25 * error(eager, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("batches", [(1, 1), (5, 64)], ids=str)
def test_graph_replays_are_as_exact_as_eager_with_any_prompt(batches):
    model = tiny_llama(torch.bfloat16, **WIDE, num_key_value_heads=4, initializer_range=0.03, use_cache=True)
    model = model.cuda().eval()
    exact, settings, before = copy.deepcopy(model).float(), static(), launched()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for rows, length in ((batches[0], 9), (batches[0], 9), (batches[1], 40), (batches[0], 23)):
        inputs = prompts(model, rows, length)
        found = model.generate(**inputs, **GREEDY, **settings, max_new_tokens=12)
        reference, eager = (replayed(each, inputs, found.sequences) for each in (exact, model))
        assert error(torch.stack(found.logits, 1), reference) <= 1.25 * error(eager, reference)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    plans = [op.kernels[key].plan for key in launched() - before]
    assert {plan.family for plan in plans} == {"triton"}
    assert any(dict(plan.options)["slots"] for plan in plans)
    assert any(dict(plan.options)["splits"] > 1 for plan in plans)

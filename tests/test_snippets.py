"""Runs the Python of the README and of docs/training.md through the real backend. A tiny model stands for the Hub's."""

import functools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from stacks.trainers import SETTINGS, examples, texts, tokenizer
from support import LAYER, fused_in, llama_counts, tiny_llama
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import coda_inductor

trl, datasets, peft = (pytest.importorskip(name) for name in ("trl", "datasets", "peft"))
ROOT = Path(__file__).parent.parent
HEAD = {"loss": 1}
SNIPPETS = {  # by a word that only one has: what fuses in each graph
    'padding="skip"': [LAYER, HEAD],
    "four_bits": [LAYER, HEAD],
    "DistributedDataParallel": [LAYER, HEAD],
    "fully_shard": [LAYER, HEAD],
    "optimize_ddp": [llama_counts(1)],
    "entropy": [llama_counts(1)],
}


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def name(tmp_path, monkeypatch):
    """A saved model, whose graphs are dumped beside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CODA_DUMP", str(tmp_path / "dump"))
    tiny_llama(num_hidden_layers=1, hidden_size=64, intermediate_size=128, use_cache=True).save_pretrained("tiny")
    tokenizer().save_pretrained("tiny")
    return "tiny"


def fused():
    return [own for own in fused_in(Path("dump")) if own]


def test_the_readmes_fine_tuning(name, monkeypatch):
    (code,) = snippets("README.md")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_dict({"text": texts(8)}))
    monkeypatch.setattr(trl, "SFTConfig", functools.partial(trl.SFTConfig, use_cpu=True))
    exec(re.sub(r'(?<=from_pretrained\()"[^"]*"', repr(name), code), scope := {})
    assert len(code.splitlines()) == 10
    assert (scope["trainer"].state.global_step, fused()) == (3, [LAYER])


def test_every_snippet_of_the_page_is_listed():
    assert [[word for word in SNIPPETS if word in code] for code in snippets("docs/training.md")] == [
        [x] for x in SNIPPETS
    ]


@pytest.mark.long
@pytest.mark.parametrize("word", SNIPPETS)
def test_a_snippet(word, name, request, monkeypatch):
    (code,) = (code for code in snippets("docs/training.md") if word in code)
    data = [example | {"attention_mask": [1] * 13 + [0] * 3} for example in examples()]
    data = [example | {"labels": example["labels"][:13] + [-100] * 3} for example in data]
    scope = {"torch": torch, "coda_inductor": coda_inductor, "name": name, "dtype": torch.float32, "data": data}
    scope |= {x: getattr(transformers, x) for x in ("Trainer", "BitsAndBytesConfig", "AutoModelForCausalLM")}
    scope |= {x.__name__: x for x in (peft.get_peft_model, peft.LoraConfig, DistributedDataParallel)}
    scope["model"] = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    scope["arguments"] = transformers.TrainingArguments("out", save_strategy="no", **SETTINGS)
    if word in ("DistributedDataParallel", "fully_shard"):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
        scope["fully_shard"] = functools.partial(fully_shard, mesh=dist.init_device_mesh("cpu", (1,)))
    ids = torch.randint(96, (2, 9))
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False, optimize_ddp=True):
        exec(code, scope)
        if "objective" in scope:
            scope["objective"](ids, torch.tensor(0.7)).sum().backward()
        elif "Trainer(" not in code:
            scope["model"](input_ids=ids, labels=ids).loss.backward()
    assert fused() == SNIPPETS[word]

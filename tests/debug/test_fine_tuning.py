"""The command line on what people fine-tune: adapters, 4-bit checkpoints, padded batches, vision-language models."""

import json

import pytest
from rows.chats import skipping
from support import llama_counts, sweep
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, LlavaConfig

from coda_inductor.cli.checkpoint import Checkpoint
from coda_inductor.findings import EPILOGUE_KINDS

peft = pytest.importorskip("peft")
SMALL = ("--batch", 3, "--length", 24)


def fused(command, *arguments):
    """Asserts that nothing was declined."""
    status, out, errors = command(*arguments, *SMALL, "--json")
    assert status == 0, out + errors
    kinds = json.loads(out)["kinds"]
    assert not any(row["declined"] for row in kinds)
    return {row["kind"]: row["fused"] for row in kinds if row["kind"] in EPILOGUE_KINDS}


def saved(folder):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def test_the_version(command):
    status, out, _ = command("--version")
    assert (status, out.startswith("coda-inductor 0.")) == (0, True)


@pytest.mark.long
def test_all_flags_on_a_4_bit_checkpoint(command, configured, tmp_path):
    folder = configured(num_hidden_layers=1, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    flags = ("--lora", 8, "--padding", "exact", "--checkpointing", "--dtype", "BF16", "--dump", tmp_path / "dump")
    assert fused(command, "explain", folder, *flags) == llama_counts(1)
    code = "".join(path.read_text() for path in (tmp_path / "dump").rglob("before.py"))
    assert all(word in code for word in ("lora_A", "attention_mask", "tag_activation_checkpoint", "bfloat16"))


@pytest.mark.parametrize("mode", sweep(["--train", "--inference"], quick=["--train"]))
def test_compare_with_skipped_padding(command, configured, no_code, mode):
    flags = ("--lora", 4, "--padding", "skip", "--random-weights", "--steps", 1, mode)
    with skipping() as skipped:
        assert fused(command, "compare", configured(num_hidden_layers=1), *flags)["gated"] == 1
    assert len(skipped) == 1


def test_an_adapters_folder(command, configured, no_code, tmp_path):
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, init_lora_weights=False)
    peft.get_peft_model(saved(base := configured(num_hidden_layers=1)), settings).save_pretrained(tmp_path / "adapter")
    assert fused(command, "explain", tmp_path / "adapter") == llama_counts(1)
    assert fused(command, "compare", tmp_path / "adapter", "--steps", 1, "--checkpointing") == llama_counts(1)
    assert "leave --lora out" in command("explain", tmp_path / "adapter", "--lora", 4)[2]
    base.rename(tmp_path / "moved")
    status, _, errors = command("explain", tmp_path / "adapter")
    assert (status, errors.count("\n"), "cannot find the model that" in errors) == (2, 1, True)


def test_compare_loads_4_bit_weights(command, configured, no_code, tmp_path):
    pytest.importorskip("bitsandbytes")
    saved(base := configured(num_hidden_layers=1))
    settings = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    AutoModelForCausalLM.from_pretrained(base, **settings).save_pretrained(tmp_path / "packed")
    assert fused(command, "compare", tmp_path / "packed", "--lora", 4, "--steps", 1) == llama_counts(1)


def test_a_vision_language_model_runs_on_text(command, configured, tmp_path):
    text = json.loads((configured(num_hidden_layers=1) / "config.json").read_text())
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlavaConfig(text_config=text, vision_config=sizes).save_pretrained(tmp_path / "llava")
    assert fused(command, "explain", tmp_path / "llava") == llama_counts(1)


def test_a_type_that_has_a_class_for_text_alone_gets_it(tmp_path):
    AutoConfig.for_model("llama4").save_pretrained(tmp_path)
    assert not Checkpoint(str(tmp_path)).sees_images

import json
import os
import subprocess
import sys

import pytest
from support import llama_counts

from coda_inductor.findings import EPILOGUE_KINDS

SIZES = ("--batch", 4, "--length", 512)


def explained(command, *arguments):
    status, out, _ = command("explain", *arguments, "--json")
    assert status == 0
    return json.loads(out)


def by_kind(result, key):
    return {row["kind"]: row[key] for row in result["kinds"] if row[key] and row["kind"] in EPILOGUE_KINDS}


def assert_one_line(result, *words):
    status, out, errors = result
    assert (status, out, errors.count("\n")) == (2, "", 1), errors
    assert all(word in errors for word in words), errors


def test_counts_and_estimates_a_model_too_large_to_hold(command, configured):
    d, f, v, layers, rows = 65536, 262144, 131072, 2, 4 * 512
    sizes = {"hidden_size": d, "intermediate_size": f, "vocab_size": v, "num_hidden_layers": layers}
    model = configured(**sizes, num_attention_heads=512, num_key_value_heads=512, tie_word_embeddings=True)
    result = explained(command, model, *SIZES, "--gpu", "H100")

    assert by_kind(result, "fused") == llama_counts(layers)
    assert set(map(tuple, by_kind(result, "kernels").values())) == {("cute",)}
    # Columns of bf16 that each kernel of a layer reads and writes. Tables and row statistics are within the tolerance.
    unfused = (3 * d + 3 * d) + 4 * d + 2 * d + 4 * d + (2 * d + 2 * f) + 3 * f + (f + d) + 4 * d
    fused = (d + 3 * d) + 4 * d + (d + 2 * f) + (f + 3 * d)
    # Beside the layers are the first norm and the head. Unfused, the last sum is only normalised, and never written.
    assert result["estimate"] == {
        "forward_traffic_before": pytest.approx(2 * rows * (2 * d + layers * unfused - d + d + 2 * v), rel=1e-3),
        "forward_traffic_after": pytest.approx(2 * rows * (2 * d + layers * fused + d + v), rel=1e-3),
        "saved_activations_removed": 2 * rows * (layers * (2 * d + f) + d),
    }


def test_inference_on_another_gpu_has_no_loss_and_saves_nothing(command, configured):
    model = configured(num_hidden_layers=1, hidden_size=2048, intermediate_size=8192, num_attention_heads=32)
    result = explained(command, model, *SIZES, "--inference", "--gpu", "sm_80")
    assert by_kind(result, "fused") == llama_counts(1, loss=False)
    assert set(map(tuple, by_kind(result, "kernels").values())) == {("triton",)}
    assert result["estimate"]["saved_activations_removed"] == 0


def test_the_table_gives_each_decline_its_line_its_fact_and_a_remedy(command, configured, tmp_path):
    model = configured(num_hidden_layers=1, attention_dropout=1.0)
    status, out, _ = command("explain", model, "--dtype", "Float16", "--gpu", "cpu", "--dump", tmp_path / "dump")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0
    assert ["mask", "0", "1", "mask-dropout"] in rows
    assert ["gated", "1", "reference", "0"] in rows
    for expected in ("sdpa_attention.py:", "mask declined", "dropout_p is 1.0", "dropout to 0", "Estimated"):
        assert expected in out
    assert "forward traffic" in out and "The backward's traffic is not estimated." in out
    assert (tmp_path / "dump" / "index.html").is_file()


@pytest.mark.parametrize("name", ["explain", "compare"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "no folder with a config.json"),
        ("{", "cannot read the config.json"),
        ('{"model_type": "llama",\n}', "Expecting property name enclosed in double quotes: line 2 column 1"),
        ('\ufeff{"model_type": "llama"}', "BOM"),
        ('{"model_type": "llama", "vocab_size": "128"}', "expected int"),
        ("[]", "cannot read the config.json"),
        ('{"model_type": "unheard-of"}', "unheard-of"),
        ('{"model_type": "vit"}', "no causal language or vision-language model"),
    ],
)
def test_a_missing_or_broken_config(command, tmp_path, name, text, words):
    if text is not None:
        (tmp_path / "config.json").write_text(text, "utf-8")
    assert_one_line(command(name, tmp_path), words)


@pytest.mark.parametrize(
    ("spared", "fused"),
    [([], {"rmsnorm": 1, "loss": 1}), (["model.layers.*.mlp"], {"rmsnorm": 2, "residual": 1, "gated": 1, "loss": 1})],
)
def test_quantised_layers_are_not_promised_a_fusion(command, configured, spared, fused):
    settings = {"quant_method": "fp8", "modules_to_not_convert": spared}
    result = explained(command, configured(num_hidden_layers=1, quantization_config=settings))
    assert (result["quantisation"], by_kind(result, "fused")) == ("fp8", fused)
    assert by_kind(result, "declined")["rope"] == {"quantised-layer": 1}


def test_a_gpu_without_kernels_is_not_called_slower(command, configured):
    result = explained(command, configured(num_hidden_layers=1), "--gpu", "t4")
    assert {code for codes in by_kind(result, "declined").values() for code in codes} == {"kernel-device"}


def test_a_config_that_builds_no_model(command, configured):
    assert_one_line(command("explain", configured(hidden_act="unheard-of")), "config.json", "unheard-of")


def test_a_missing_folder(command, tmp_path):
    assert_one_line(command("explain", tmp_path / "absent"), "does not exist")


@pytest.mark.long
def test_an_unknown_model(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    arguments = [sys.executable, "-m", "coda_inductor.cli", "explain", "nobody/nothing"]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "no readable Hub model named nobody/nothing" in result.stderr.splitlines()[-1]


def test_a_missing_transformers(command, configured, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        result = command("explain", configured())
    assert_one_line(result, "pip install transformers")


def test_an_unwritable_directory(command, configured):
    model = configured()
    assert_one_line(command("explain", model, "--dump", model / "config.json" / "dump"), "Cannot write the dump")


def test_an_unknown_gpu_or_setting(command, configured, monkeypatch):
    assert_one_line(command("explain", configured(), "--gpu", "abacus"), "abacus", "h100")
    monkeypatch.setenv("CODA_KERNELS", "cute")
    assert_one_line(command("explain", configured(), "--gpu", "a100"), "Hopper")


def test_a_norm_before_a_sum_is_charged_one_pass(command, configured):
    d, f, v, rows = 4096, 8192, 16384, 4 * 512
    sizes = {"hidden_size": d, "intermediate_size": f, "vocab_size": v, "num_hidden_layers": 1, "head_dim": 32}
    heads = {"num_attention_heads": 128, "num_key_value_heads": 128, "attn_logit_softcapping": None}
    result = explained(command, configured(model_type="gemma2", **sizes, **heads), *SIZES, "--gpu", "H100")
    layer = (d + 3 * d) + 2 * d + 4 * d + (d + 2 * f) + (f + d) + 4 * d
    assert result["estimate"]["forward_traffic_after"] == pytest.approx(2 * rows * (2 * d + layer + d + v), rel=5e-3)


def test_it_tells_which_sites_are_in_fp8(command, configured, monkeypatch):
    monkeypatch.setenv("CODA_PRECISION", "fp8")
    status, out, _ = command("explain", configured(num_hidden_layers=1), "--gpu", "cpu")
    assert status == 0
    assert "6 sites are in FP8." in out
    assert "1 x loss not in FP8 [fp8-scores]" in out

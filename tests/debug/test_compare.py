import json

import torch
from support import llama_counts
from transformers import AutoConfig, AutoModelForCausalLM

from coda_inductor.findings import EPILOGUE_KINDS

SIZES = ("--batch", 2, "--length", 16, "--steps", 2, "--dtype", "float32")


def test_a_saved_model_agrees_with_eager(command, configured, no_code, monkeypatch):
    monkeypatch.setenv("CODA_KERNELS", "reference")
    folder = configured(num_hidden_layers=1)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    status, out, errors = command("compare", folder, *SIZES, "--json")

    result = json.loads(out)
    assert (status, result["agrees"], list(result["contenders"])) == (0, True, ["eager", "inductor", "coda"])
    assert {row["kind"]: row["fused"] for row in result["kinds"] if row["kind"] in EPILOGUE_KINDS} == llama_counts(1)
    ours = result["contenders"]["coda"]
    assert 0 < ours["error"]["worst_gradient"] < 1e-4
    assert ours["median_ms"] > 0
    assert "Compiling with coda" in errors


def test_a_wrong_gradient_fails_and_is_named(command, configured, monkeypatch):
    def faulty_compile(model, backend="inductor", **_):
        def call(**inputs):
            output, weight = model(**inputs), model.model.norm.weight
            if backend == "coda":
                output.loss = output.loss + (weight - weight.detach()).sum()
            return output

        return call

    monkeypatch.setattr(torch, "compile", faulty_compile)
    status, out, _ = command("compare", configured(), *SIZES, "--random-weights")
    assert status == 1
    assert "coda DISAGREES with eager. The worst gradient is model.norm.weight's.\n" in out


def test_the_table_of_an_agreeing_run(command, configured, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    status, out, _ = command("compare", configured(), *SIZES, "--random-weights", "--inference")
    assert status == 0
    for expected in ("Error of the logits", "Step (ms)", "Peak memory", "coda agrees with eager"):
        assert expected in out


def test_missing_weights_point_at_the_option_that_needs_none(command, configured):
    status, _, errors = command("compare", configured())
    assert (status, errors.count("\n")) == (2, 1)
    assert "--random-weights" in errors

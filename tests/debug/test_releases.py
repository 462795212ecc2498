"""What a program that was written against an earlier release may rely on."""

import json
from pathlib import Path

from coda_inductor.options import split

FIELDS = Path(__file__).with_name("fields_of_0.1.0.txt").read_text().splitlines()
"""What `fields` gives for that release's outputs of the commands below."""
SIZES = ("--train", "--batch", 2, "--length", 16, "--dtype", "float32", "--json")


def fields(value, path):
    if isinstance(value, dict):
        return {line for key, item in value.items() for line in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {line for item in value for line in fields(item, f"{path}[]")}
    return set() if value is None else {f"{path}: {type(value).__name__}"}


def test_every_field_of_the_json_outputs_keeps_its_place_and_type(command, configured, no_code, tmp_path):
    folder, dump = configured(num_hidden_layers=1), tmp_path / "dump"
    explained = json.loads(command("explain", folder, *SIZES, "--gpu", "h100", "--dump", dump)[1])
    report = json.loads((dump / "report.json").read_text())
    compared = json.loads(command("compare", folder, *SIZES, "--steps", 1, "--random-weights")[1])
    found = fields(explained, "explain") | fields(compared, "compare") | fields(report, "report")
    assert (sorted(set(FIELDS) - found), report["version"], explained["version"]) == ([], 1, 1)


def test_the_options_and_their_variables(monkeypatch, tmp_path):
    kinds = "rmsnorm,layernorm,residual,gated,activation,rope,loss,mask"
    for kernels in ("auto", "cute", "triton", "reference"):
        given = {"kernels": kernels, "disable": kinds, "dump": str(tmp_path)}
        options, others = split({f"coda.{name}": value for name, value in given.items()})
        assert (options.kernels, options.disable, options.dump, others) == (kernels, {*kinds.split(",")}, tmp_path, {})
        with monkeypatch.context() as patch:
            for name, value in given.items():
                patch.setenv(f"CODA_{name.upper()}", value)
            assert split(None)[0] == options

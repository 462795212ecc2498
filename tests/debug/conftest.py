import functools
import json

import pytest
import torch

from coda_inductor import torch_private
from coda_inductor.cli.main import main

LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("CODA_KERNELS", "CODA_DISABLE", "CODA_DUMP", "RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def configured(tmp_path):
    """Makes a model folder that holds only a small Llama's config.json, with the given changes."""

    def make(**changes):
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(LLAMA | changes))
        return folder

    return make


@pytest.fixture
def no_code(monkeypatch):
    """The pass runs, but no C++ is built, which would take minutes."""
    monkeypatch.setattr(torch_private, "compile_with_inductor", lambda module, *_: module.forward)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))


@pytest.fixture
def command(capsys, tiny_steps_skip):
    """Runs the command line, and gives its status, its output and its errors."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main([str(argument) for argument in arguments])
        return exited.value.code or 0, *capsys.readouterr()

    return run

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import LAYER, fused_in

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_example_fuses_and_both_runs_learn_alike(tmp_path):
    result = subprocess.run([sys.executable, EXAMPLES / "train_llama.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r"\d+ x (\w+) \(", result.stdout)) >= {"rmsnorm", "residual", "gated", "rope", "loss"}
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", result.stdout, re.MULTILINE)
    eager, ours = ([float(loss) for loss in losses] for losses in zip(*rows, strict=True))
    assert ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(eager, abs=0.1 if torch.cuda.is_available() else 2e-3)
    assert ("as fast as Inductor" in result.stdout) == torch.cuda.is_available()


@pytest.mark.long
def test_the_fine_tune_fuses_and_follows_eager(tmp_path, monkeypatch):
    """On the real weights, but only the first layer's: a CPU is slow over all thirty."""
    pytest.importorskip("accelerate")
    hub = pytest.importorskip("huggingface_hub")
    example = runpy.run_path(str(EXAMPLES / "finetune_smollm.py"))
    try:
        hub.hf_hub_download(example["NAME"], "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    monkeypatch.setenv("CODA_DUMP", str(tmp_path))

    def run(*arguments):
        history = example["main"](["--layers=1", "--steps=3", *arguments])
        return [row[key] for row in history if "loss" in row for key in ("loss", "grad_norm")]

    eager = run("--eager")
    assert len(eager) == 6
    assert run() == pytest.approx(eager, rel=2e-2 if torch.cuda.is_available() else 1e-4)
    assert [own for own in fused_in(tmp_path) if own] == [LAYER, {"loss": 1}]

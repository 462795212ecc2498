import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parent.parent / "examples" / "train_llama.py"


def test_the_example_fuses_and_both_runs_learn_alike(tmp_path):
    result = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r"\d+ x (\w+) \(", result.stdout)) >= {"rmsnorm", "residual", "gated", "rope", "loss"}
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", result.stdout, re.MULTILINE)
    eager, ours = ([float(loss) for loss in losses] for losses in zip(*rows, strict=True))
    assert ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(eager, abs=0.1 if torch.cuda.is_available() else 2e-3)
    assert ("as fast as Inductor" in result.stdout) == torch.cuda.is_available()

"""The package as a user gets it: built, installed, and used far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from support import sweep

from coda_inductor.findings import EPILOGUE_KINDS

ROOT = Path(__file__).parent.parent

MAIN_JOB = """
import sys, torch
from torch import nn

model, x = nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 128), nn.SiLU()), torch.randn(16, 64)
results = []
for each in (torch.compile(model, backend="coda"), model):
    loss = each(x).mean()
    loss.backward()
    results.append([loss, *(parameter.grad for parameter in model.parameters())])
    model.zero_grad()
torch.testing.assert_close(*results)
print(sys.modules["coda_inductor"].__file__)
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("build")
    source = tmp_path_factory.mktemp("source")  # a build leaves files beside its sources
    shutil.copytree(ROOT / "coda_inductor", source / "coda_inductor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "coda_inductor").rglob("*") if path.is_file() and path.suffix != ".pyc")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}


@pytest.fixture
def git_url():
    """Of the last commit."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.skipif(os.name == "nt", reason="lays a virtual environment out as POSIX does")
@pytest.mark.parametrize("origin", sweep(["wheel", "git_url"], quick=["wheel"]))
def test_the_main_job_runs_from_an_installation_with_no_import(origin, request, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    install = sys.executable, "-m", "pip", "--python", python, "install", "--no-deps"
    run(*install, request.getfixturevalue(origin), cwd=tmp_path)
    # This borrows the dependencies. Python reads no .pth file in a folder that one names, so the checkout stays out.
    packages = next(home.glob("lib/python*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    location = run(python, "-c", MAIN_JOB, cwd=tmp_path, CODA_DUMP="dump")

    assert Path(location.splitlines()[-1]).is_relative_to(packages)
    [graph] = json.loads((tmp_path / "dump" / "report.json").read_text())["graphs"]
    kinds = Counter(site["kind"] for site in graph["fused"] if site["kind"] in EPILOGUE_KINDS)
    assert kinds == {"rmsnorm": 1, "activation": 1}
    assert "explain" in run(home / "bin" / "coda-inductor", "--help", cwd=tmp_path)

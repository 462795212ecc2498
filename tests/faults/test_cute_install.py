"""CuTe DSL is missing, another package has replaced half of it, or it cannot run here."""

import functools
import importlib
import logging
import sys

import pytest
import torch
import torch.nn.functional as F

import coda_inductor.lowering.cute
from coda_inductor.lowering import choice
from coda_inductor.lowering.choice import HOPPER, KernelUnavailable, Target
from coda_inductor.options import Options
from coda_inductor.transform import transform
from tests.kernels import cases

pytest.importorskip("triton")

HALF = "raise AttributeError(\"module '_cutlass_ir' has no attribute 'populate'\")"
CAUSES = {
    "missing": "ModuleNotFoundError: import of cutlass",
    "broken": "has no attribute 'populate'",
    "old driver": "driver 575.51 or later, and this one is for CUDA 12.8",
}


def modules():
    return [name for name in sys.modules if name.startswith(("cutlass", "coda_inductor.lowering.cute"))]


@pytest.fixture(autouse=True)
def no_known_problem(monkeypatch):
    monkeypatch.setattr(choice, "_cute_problems", [])


@pytest.fixture(params=CAUSES)
def cause(request, tmp_path, monkeypatch):
    """Lets this process import the library afresh, and gives the words that should explain its failure."""
    monkeypatch.setattr(coda_inductor.lowering, "cute", coda_inductor.lowering.cute)
    for name in modules():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(choice, "_broken", functools.cache(choice._broken.__wrapped__))
    if request.param == "missing":
        sys.modules["cutlass"] = None
    elif request.param == "old driver":
        monkeypatch.setattr(importlib.import_module("coda_inductor.lowering.cute.library"), "_driver", lambda: 12080)
    else:
        (tmp_path / "cutlass.py").write_text(HALF)
        monkeypatch.syspath_prepend(tmp_path)
    yield CAUSES[request.param]
    for name in modules():
        del sys.modules[name]


def sites_on_hopper(kernels):
    sites = []

    def backend(module, inputs):
        original = torch.fx.GraphModule(module, module.graph.__deepcopy__({}))
        sites.extend(transform(module, Options(kernels), Target(kernels, HOPPER)).fused)
        return original.forward

    def block(x, up, down):
        return x + F.linear(F.silu(F.linear(x, up)), down)

    torch.compiler.reset()
    torch.compile(block, backend=backend)(*torch.randn(3, 256, 256, dtype=torch.bfloat16).unbind())
    return [(site.kind, site.kernel) for site in sites]


def test_a_whole_install_is_used():
    pytest.importorskip("cutlass")
    assert sites_on_hopper("auto") == [("activation", "cute"), ("residual", "cute")]


def test_auto_falls_back_to_triton_with_one_warning(cause, caplog):
    with caplog.at_level(logging.WARNING, "coda_inductor"):
        for _ in range(2):
            assert sites_on_hopper("auto") == [("activation", "triton"), ("residual", "triton")]
    (record,) = caplog.records
    assert "Triton" in record.message and cause in record.message


def test_forcing_it_is_an_error_that_names_the_cause(cause):
    with pytest.raises(KernelUnavailable, match=cause):
        choice.require(Target("cute", HOPPER))


@pytest.mark.parametrize("name", ["head", "norm-backward-ragged"])
def test_a_first_launch_that_fails_runs_in_triton(name, monkeypatch, caplog):
    def launcher(program, plan):
        raise RuntimeError("cudaErrorInsufficientDriver")

    pytest.importorskip("cutlass")
    monkeypatch.setattr(choice.family("cute"), "launcher", launcher)
    case = next(case for case in cases.CASES if case.name == name)
    program, operands = case.build("cuda" if torch.cuda.is_available() else "cpu")
    automatic, forced = (choice.choose(program, None, Target(kernels, HOPPER)) for kernels in ("auto", "cute"))
    assert automatic.family == "cute"
    for _ in range(2):
        cases.check(program, operands, automatic)
    (record,) = caplog.records
    assert "Triton" in record.message and "InsufficientDriver" in record.message
    assert choice.choose(program, None, Target("auto", HOPPER)).family == "triton"
    with pytest.raises(RuntimeError, match="InsufficientDriver"):
        cases.check(program, operands, forced)

"""CuTe DSL is missing, or another package has replaced half of it."""

import functools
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

pytest.importorskip("triton")

HALF = "raise AttributeError(\"module '_cutlass_ir' has no attribute 'populate'\")"


def modules():
    return [name for name in sys.modules if name.startswith(("cutlass", "coda_inductor.lowering.cute"))]


@pytest.fixture(params=["missing", "broken"])
def cause(request, tmp_path, monkeypatch):
    """Lets this process import the library afresh, and gives the words that should explain its failure."""
    monkeypatch.setattr(coda_inductor.lowering, "cute", coda_inductor.lowering.cute)
    for name in modules():
        monkeypatch.delitem(sys.modules, name)
    for name in ("_broken", "_cute_works"):
        monkeypatch.setattr(choice, name, functools.cache(getattr(choice, name).__wrapped__))
    if request.param == "missing":
        sys.modules["cutlass"] = None
    else:
        (tmp_path / "cutlass.py").write_text(HALF)
        monkeypatch.syspath_prepend(tmp_path)
    yield "ModuleNotFoundError: import of cutlass" if request.param == "missing" else "has no attribute 'populate'"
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

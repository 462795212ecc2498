"""Runs the code of docs/adding-a-fusion.md, and the roles of operands that the page names but does not use."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from reparam.blocks import Function
from support import Traced, check, traced_only, unsettle

from coda_inductor.epilogue.language import argument, call, formula
from coda_inductor.graph.barriers import Cover
from coda_inductor.lowering.choice import Target
from coda_inductor.patterns import branches
from coda_inductor.patterns.matches import Map

PAGE = Path(__file__).parents[1] / "docs" / "adding-a-fusion.md"


def sites(kernel):
    return [*[("rmsnorm", kernel)] * 3, ("attention", "torch"), ("rows", kernel)]


@pytest.fixture
def page(monkeypatch):
    """What the page defines, with its list of patterns in place of the package's."""
    names = {"__name__": __name__} | {pattern.__name__: pattern for pattern in branches.PATTERNS}
    for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE):
        exec(block, names)
    assert names["PATTERNS"][1:] == branches.PATTERNS
    monkeypatch.setattr(branches, "PATTERNS", names["PATTERNS"])
    return SimpleNamespace(**names)


def test_the_pages_test_passes(page):
    page.test_head_norms()


def test_it_fails_without_the_pattern(page):
    page.PATTERNS.remove(page.find_head_norms)
    with pytest.raises(AssertionError):
        page.test_head_norms()


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton's interpreter is off")
def test_triton_runs_it(page):
    pytest.importorskip("triton")
    h = torch.randn(2, 5, 32, requires_grad=True)
    backend = check(unsettle(page.Attention()), h, backend=Traced(kernels="triton"))
    assert [(site.kind, site.kernel) for site in backend.results[0].fused] == sites("triton")


def on_hopper(model, width, kernels):
    pytest.importorskip("cutlass")
    h = torch.randn(2, 64, width, dtype=torch.bfloat16, requires_grad=True)
    return traced_only(model.bfloat16(), Target(kernels, 90), h=h)


def test_cute_plans_it(page, tiny_steps_skip):
    backend = on_hopper(page.Attention(256, 64), 256, "auto")
    assert [(site.kind, site.kernel) for site in backend.results[0].fused] == sites("cute")
    ((program, plan, _),) = backend.regions[0].forward
    assert plan.family == "cute"
    assert [part.period for part in program.parts] == [64, 64, 1]


def test_a_head_that_cute_cannot_take_leaves_the_first_norm_fused(page):
    backend = on_hopper(page.Attention(48, 12), 48, "cute")
    assert (backend.fused, backend.declined) == ({"rmsnorm": 1}, [("rmsnorm", "pair-crosses-tile")] * 2)


@pytest.mark.parametrize(("role", "shape"), [("column", (8,)), ("row", (2, 4, 1)), ("tile", (2, 4, 8)), ("tile", None)])
def test_an_operand_in_each_role_gets_its_gradient(role, shape, monkeypatch):
    def find_gates(survey, layers, norms):
        (layer,) = layers
        sigmoid = survey.sole_reader(layer.output)
        product = survey.sole_reader(sigmoid)
        if product is None:
            return []
        other = survey[product]["other"]
        program = formula(call("sigmoid", argument(0)) * argument(1))
        cover = layer.cover | Cover.of([sigmoid, product], [other])
        return [Map("gated", (layer,), program, product, layer.source, cover, ((role, other),))]

    def gated(m, x):
        gate = F.linear(F.rms_norm(x, (8,), m.gain, 1e-3), m.w).sigmoid()
        return F.linear(gate * (m.other if shape else x), m.v)

    monkeypatch.setattr(branches, "PATTERNS", [find_gates])
    model = Function(gated, w=(8, 8), v=(8, 8), gain=(8,), **({"other": shape} if shape else {}))
    backend = check(model, torch.randn(2, 4, 8, dtype=torch.float64, requires_grad=True))
    assert backend.fused == {"rmsnorm": 1, "gated": 1}

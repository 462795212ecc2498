from pathlib import Path

import pytest

from coda_inductor.options import Options, split


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("CODA_KERNELS", "CODA_DISABLE", "CODA_DUMP"):
        monkeypatch.delenv(name, raising=False)


def test_defaults():
    assert split(None) == (Options("auto", frozenset(), None), {})


def test_values_in_any_case_and_with_stray_spaces():
    given = {"coda.kernels": " Triton ", "CODA.Disable": " ROPE, loss,,", "coda.dump": " Out ", "max_autotune": True}
    assert split(given) == (Options("triton", {"rope", "loss"}, Path("Out").absolute()), {"max_autotune": True})


def test_variables_in_any_case_and_with_stray_spaces(monkeypatch):
    for name, value in {"CODA_KERNELS": "\tReference\n", "CODA_DISABLE": " Mask ,GATED ", "CODA_DUMP": "  "}.items():
        monkeypatch.setenv(name, value)
    assert split({})[0] == Options("reference", {"mask", "gated"}, None)


def test_kinds_as_a_list():
    assert split({"coda.disable": ["Mask", "gated"]})[0].disable == {"mask", "gated"}


def test_an_option_beats_its_variable(monkeypatch):
    monkeypatch.setenv("CODA_KERNELS", "CUTE")
    monkeypatch.setenv("CODA_DISABLE", "rope")
    assert split({})[0] == Options("cute", {"rope"})
    assert split({"coda.kernels": "reference", "coda.disable": ""})[0] == Options("reference")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"coda.kernel": "cute"}, "'coda.kernel'.*coda.kernels, coda.disable, coda.dump"),
        ({"coda.kernels": "cuda"}, "coda.kernels: 'cuda'.*auto, cute, triton, reference"),
        ({"coda.disable": "rope,swiglu"}, "coda.disable: 'swiglu'.*rmsnorm, .*mask"),
        ({"coda.dump": True}, "coda.dump is the path of a directory"),
    ],
)
def test_a_mistake_lists_what_is_valid(given, message):
    with pytest.raises(ValueError, match=message):
        split(given)


def test_a_mistake_in_a_variable_names_it(monkeypatch):
    monkeypatch.setenv("CODA_KERNELS", "fast")
    with pytest.raises(ValueError, match="CODA_KERNELS"):
        split({})

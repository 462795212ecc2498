"""The search for a tiling under ``mode="max-autotune"``, and the race of a Triton GEMM against cuBLAS."""

import functools
import json

import pytest
import torch
from support import batch, dumping, error_ratios, tiny_llama, traced_only

from coda_inductor import files
from coda_inductor.lowering import choice, op, search
from coda_inductor.lowering.choice import Target, family
from coda_inductor.lowering.run import recording, run
from tests.kernels import cases

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESIDUAL = cases.Case("residual", lambda d: cases.residual(d, 2048, 2048), 16384)
BY_NAME = {case.name: case for case in cases.CASES}


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(search.files, "directory", lambda: tmp_path)
    monkeypatch.setattr(search, "fastest", functools.cache(search.fastest.__wrapped__))


@pytest.mark.parametrize(("gain", "winner"), [(0.9, 1), (0.99, 0)])
def test_a_clear_winner_is_kept_for_its_bucket_of_rows(gain, winner, tmp_path, monkeypatch):
    program, _ = RESIDUAL.build("meta")
    plans, searches = tuple(family("cute").candidates(program, 4096, 90)), []

    def measure(program, rows, plans):
        searches.append(rows)
        return {plan: {0: 1.0, 1: gain}.get(i, 2.0) for i, plan in enumerate(plans)}

    monkeypatch.setattr(search, "_measure", measure)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    assert [search.fastest(program, rows, plans) for rows in (4096, 4000, 5000)] == [plans[winner]] * 3
    assert searches == [4096, 5000]

    for file in tmp_path.glob("*.plan"):
        file.write_bytes(file.read_bytes()[1:])
    assert search.fastest(program, 3000, plans) == plans[winner]
    assert searches == [4096, 5000, 3000]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("name", ["rope-64", "norm-backward-square"])
def test_tritons_candidates_agree_with_the_reference(name):
    program, operands = BY_NAME[name].build("cpu")
    plans = family("triton").candidates(program, 16384, 90)
    assert len(set(plans)) >= 3
    for plan in plans:
        cases.check(program, operands, plan)


@pytest.mark.gpu
def test_max_autotune_searches_without_touching_live_data(tmp_path):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("cuda"):
            layer, x, h = torch.nn.Linear(512, 256, bias=False), torch.randn(1000, 512), torch.randn(1000, 256)
    finally:
        torch.set_default_dtype(torch.float32)
    before, random = (x.clone(), h.clone()), torch.cuda.get_rng_state()
    with torch.no_grad():
        found = torch.compile(lambda x, h: h + layer(x), backend="coda", mode="max-autotune-no-cudagraphs")(x, h)
        torch.testing.assert_close(found, (h.float() + x.float() @ layer.weight.float().T).bfloat16())
        torch.testing.assert_close((x, h), before, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), random)
    (kept,) = tmp_path.glob("*.plan")
    assert any(plan == search.files.read(kept).decode() and k.launches for (_, plan), k in op.kernels.items())


def test_only_max_autotune_searches(monkeypatch):
    monkeypatch.setattr(search, "fastest", lambda program, rows, plans: plans[-1])
    parts = RESIDUAL.write(cases.Data(4096, torch.bfloat16, "contiguous", "meta"))
    with recording() as launches:
        for searching in (False, True):
            run(Target("auto", 90, searching), *parts)
    default, searched = launches
    assert default.plan == family("cute").plan(default.program, 4096, 90)._replace(replaceable=True) != searched.plan
    assert searched.plan.replaceable


@pytest.mark.parametrize(
    "name", ["residual-ragged", "rope-64", "gated-ragged", "head", "modulated", "norm-backward-ragged"]
)
def test_the_second_lowering_agrees_with_the_reference(name):
    program, operands = BY_NAME[name].build(DEVICE)
    cases.check(program, operands, family("cublas").plan(program, BY_NAME[name].rows, 80), noise=2e-2)


@pytest.fixture
def raced(monkeypatch):
    """Runs a Llama's step on a card where cuBLAS always wins. It gives the programs that were timed, and the sites."""
    timed = []

    def measure(program, rows, plans):
        timed.append(program)
        return {plan: 1.0 - (plan.family == "cublas") / 2 for plan in plans}

    monkeypatch.setattr(search, "_measure", measure)
    monkeypatch.setattr(choice, "_cute_works", lambda: False)
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
        monkeypatch.setattr(Target, "on", lambda device, kernels: Target(kernels, 80))

    def run(dump, **options):
        model, settings = tiny_llama(torch.bfloat16, num_hidden_layers=1).to(DEVICE), dumping(dump)
        settings["options"] |= {"coda.disable": "mask"} | options
        ratios = error_ratios(model, torch.compile(model, **settings), **batch(model, 2, 40))
        assert sorted(ratios.values())[len(ratios) // 2] < 1.25
        return timed, json.loads((dump / "report.json").read_text())["graphs"][0]["fused"]

    return run


def test_an_untimed_card_races_each_gemm_that_skips_no_rows(raced, tmp_path, tiny_steps_skip):
    timed, sites = raced(tmp_path / "dump")
    assert (len(timed), any(program.skips for program in timed)) == (5, False)
    assert {(site["kernel"], site.get("gemm")) for site in sites if site["kind"] != "rows"} == {("triton", "cublas")}
    assert any(kernel.plan.family == "cublas" and kernel.launches for kernel in op.kernels.values())


@pytest.mark.parametrize("how", ["forced", "deterministic"])
def test_nothing_is_timed(how, monkeypatch, request, tiny_steps_skip):
    monkeypatch.setattr(search, "fastest", lambda *_: pytest.fail("plans were timed"))
    monkeypatch.setattr(Target, "on", lambda device, kernels: Target(kernels, 80))
    torch.use_deterministic_algorithms(how == "deterministic")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    model = tiny_llama(torch.bfloat16, num_hidden_layers=1)
    backend = traced_only(
        model, None, options={"kernels": "triton" if how == "forced" else "auto"}, **batch(model, 2, 40)
    )
    assert {launch.family for launch in backend.results[0].launches} == {"triton"}


def test_a_kept_file_travels_in_the_mega_cache(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "here"))
    files.write(files.path("facts", ".so"), b"\x00 kernel")
    files.export(files.path("facts", ".so"))
    saved, _ = torch.compiler.save_cache_artifacts()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "there"))
    assert not files.read(files.path("facts", ".so"))
    torch.compiler.load_cache_artifacts(saved)
    assert files.read(files.path("facts", ".so")) == b"\x00 kernel"
    assert files.path("facts", ".so").read_bytes().startswith(b"\x00 kernel")

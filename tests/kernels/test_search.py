"""The search for a tiling under ``mode="max-autotune"``."""

import functools

import pytest
import torch

from coda_inductor.lowering import op, search
from coda_inductor.lowering.choice import Target, family
from coda_inductor.lowering.run import recording, run
from tests.kernels import cases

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

    for file in tmp_path.iterdir():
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

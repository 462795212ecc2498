"""Warps keep nearly in step, which can hide a missing barrier. Here each naps at random wherever it waits."""

import pytest
import torch

from coda_inductor.lowering.choice import family
from coda_inductor.lowering.cute.tiling import Placement, Tiling
from tests.kernels import cases

cute = pytest.importorskip("cutlass.cute")
cache = pytest.importorskip("coda_inductor.lowering.cute.cache")
dsl = pytest.importorskip("coda_inductor.lowering.cute.dsl")

NAP = """{
    .reg .u32 t;
    mov.u32 t, %clock;
    mul.lo.u32 t, t, 2654435761;
    shr.u32 t, t, 20;
    shfl.sync.idx.b32 t, t, 0, 31, -1;
    nanosleep.u32 t;
}"""
"""Up to 4 µs, the same for the whole warp."""
# The GEMMs are short, so that the next tile's epilogue is always ready to start.
CASES = [
    cases.Case("plain", lambda d: cases.plain(d, 1480, 64), 9001),
    cases.Case("accumulate", lambda d: cases.accumulate(d, 1480, 64), 9001),
    cases.Case("norm-backward", lambda d: cases.norm_backward(d, 1480, (64, 72)), 9001),
]
SCHEDULES = {"pingpong": Tiling(64, 64, 1, 1, 2), "cooperative": Tiling(64, 128, 0, 2, 1)}
SCHEDULES["overlap"] = SCHEDULES["pingpong"]._replace(overlap=1)


def add_naps(monkeypatch):
    def napping(call):
        def wrapper(*args, **kwargs):
            dsl.ptx(NAP, [], memory=True)
            call(*args, **kwargs)
            dsl.ptx(NAP, [], memory=True)

        return wrapper

    for name in ("barrier", "barrier_arrive", "mbarrier_wait", "fence_proxy"):
        monkeypatch.setattr(cute.arch, name, napping(getattr(cute.arch, name)))
    monkeypatch.setattr(cache, "_loaded", {})


@pytest.mark.hopper
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_late_warps_change_no_bit(case, schedule, monkeypatch, tmp_path):
    program, operands = case.build("cuda")
    plan = Placement(program, SCHEDULES[schedule]).plan()
    punctual = cases.check(program, operands, plan)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    add_naps(monkeypatch)
    for _ in range(20):
        torch.testing.assert_close(cases.check(program, operands, plan), punctual, rtol=0, atol=0)
    assert "2654435761" in family("cute").source(program, plan)[1]

import pytest
import torch

from coda_inductor.findings import Refusal
from coda_inductor.lowering.choice import family
from coda_inductor.lowering.cute.tiling import Placement, Tiling
from tests.kernels import cases

pytest.importorskip("cutlass")
cute = family("cute")
cache = cute.cache

BY_NAME = {case.name: case for case in cases.CASES}
MISALIGNED = [case for case in cases.UNRULY if "misaligned" in case.name or "odd" in case.name]
MANY_TILES = [
    cases.Case("residual", lambda d: cases.residual(d, 1480, 328), 9001),
    cases.Case("rope", lambda d: cases.rope(d, cases.Pairing(32, 64, 64), 200, (13, 3)), 9001),
    cases.Case("odd-head", lambda d: cases.head(d, 1477, 72), 9001),
    cases.Case("dropout", lambda d: cases.dropout(d, 1480, 72), 9001),
    cases.Case("gated", lambda d: cases.gated(d, 840, 72), 9001),
    cases.Case("norm-backward", lambda d: cases.norm_backward(d, 1480, (264, 72)), 9001),
]
SCHEDULES = [
    Tiling(128, 192, 1, 2, 1, prefetch=1),
    Tiling(192, 128, 1, 1, 2, load_slots=3, store_slots=1, group=3),
    Tiling(64, 256, 0, 2, 1, step=16, prefetch=2),
    Tiling(64, 256, 0, 2, 1, load_slots=1, store_slots=1, streaming=1),
    Tiling(128, 128, 0, 1, 2),
    Tiling(128, 128, 1, 2, 1, overlap=1),
    Tiling(128, 128, 1, 2, 1, load_slots=4, overlap=1),
    Tiling(192, 128, 1, 1, 2, step=64, load_slots=1, store_slots=1),
    Tiling(64, 128, 1, 1, 1, step=64),
]


@pytest.mark.hopper
@pytest.mark.parametrize("case", cases.ALIGNED + MISALIGNED, ids=str)
def test_agrees_with_the_reference(case):
    program, operands = case.build("cuda")
    cases.check(program, operands, cute.plan(program, case.rows, 90))


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", SCHEDULES, ids=lambda tiling: "-".join(map(str, tiling)))
@pytest.mark.parametrize("case", MANY_TILES, ids=str)
def test_every_schedule_is_right_and_repeats_bit_for_bit(case, tiling):
    program, operands = case.build("cuda")
    plan = Placement(program, tiling).plan()
    first, second = (cases.check(program, operands, plan) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("plain-fp32", "kernel-dtype"),
        ("three-accumulators", "kernel-program"),
        ("norm-pass-square", "kernel-program"),
    ],
)
def test_refuses_what_it_cannot_take(name, code):
    program, _ = BY_NAME[name].build("meta")
    with pytest.raises(Refusal) as refusal:
        cute.plan(program, None, 90)
    assert refusal.value.code.name == code


def test_a_table_keeps_its_width_though_one_part_is_no_wider():
    program, _ = BY_NAME["rope-misaligned"].build("meta")
    general = cache.placement_of(program, SCHEDULES[0]).program
    assert [part.width for part in program.parts] == [96, 32, 32]
    assert [operand.width for operand in general.operands if operand.role == "tile"] == [32, 32]

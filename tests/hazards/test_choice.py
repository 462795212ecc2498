"""``auto`` leaves to Inductor what its kernels would run more slowly, and chooses alike every time."""

import random

import pytest

from coda_inductor.findings import Refusal
from coda_inductor.lowering.choice import Target, choose
from coda_inductor.lowering.cute import defaults
from tests.kernels import cases

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("dtype", "capability", "code"), [(cases.FP32, 90, "kernel-dtype"), (cases.BF16, 75, "kernel-device")]
)
def test_a_slower_kernel_is_declined(dtype, capability, code):
    program, _ = cases.Case("", lambda d: cases.residual(d, 2048, 2048), 4096, dtype).build("meta")
    with pytest.raises(Refusal) as refusal:
        choose(program, 4096, Target("auto", capability))
    assert refusal.value.code.name == code


@pytest.mark.parametrize("capability", [80, 90])
def test_a_plan_does_not_depend_on_what_was_planned_before(capability):
    programs = [(case.build("meta")[0], rows) for case in cases.FULL_SIZE for rows in (8, 512, 16384)]

    def plans(seed):
        defaults.plan.cache_clear()
        shuffled = random.Random(seed).sample(programs, len(programs))
        return {key: choose(*key, Target("auto", capability)) for key in shuffled}

    assert plans(0) == plans(1)

"""A fixed sample of generated programs on the CuTe kernels. It needs no Hypothesis."""

import os

import pytest

from coda_inductor.lowering.choice import family
from coda_inductor.lowering.cute.tiling import SHARED_BYTES
from tests.kernels import cases
from tests.properties.programs import for_cute

pytest.importorskip("cutlass")
EXAMPLES = int(os.environ.get("CODA_EXAMPLES", "0"))


@pytest.mark.hopper
@pytest.mark.parametrize("number", range(EXAMPLES or 16))
def test_agrees_with_the_reference(number):
    cases.check(*for_cute(number, "cuda"))


@pytest.mark.parametrize("number", range(EXAMPLES or 2))
def test_compiles_and_fits(number):
    program, _, plan = for_cute(number, "cpu")
    binary = family("cute").binary(program, plan, 90)
    assert "wgmma" in binary.ptx
    assert binary.shared_bytes <= SHARED_BYTES

"""Generated programs and shapes: Triton's reading against the reference, in the interpreter or on the GPU."""

import pytest
import torch

from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.choice import Target, family
from tests.kernels import cases
from tests.properties.programs import generate, is_well_conditioned

pytest.importorskip("triton")
pytest.importorskip("hypothesis")
import hypothesis

from tests.properties.effort import examples, picks

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@examples(40)
@hypothesis.given(picks())
def test_triton_agrees_with_the_reference(pick):
    program, operands = generate(pick, DEVICE, unruly=True)
    hypothesis.assume(is_well_conditioned(program, operands))
    rows = pick([None, operands[program.row_operand].shape[0]])
    plan = family("triton").plan(program, rows, Target.on(DEVICE, "triton").capability or pick([90, 80, 86]))
    hypothesis.note(f"{program}\n{plan}\n{[(tuple(x.shape), x.stride()) for x in operands]}")
    assert Program.loads(program.dumps()) == program
    cases.check(program, operands, plan)

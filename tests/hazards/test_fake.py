"""Inductor plans its reads from the fake op's strides, which `opcheck` does not compare."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from coda_inductor.lowering import op  # noqa: F401 (registers coda::launch)
from coda_inductor.lowering.choice import Target, family
from tests.kernels import cases

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("write", [lambda d: cases.residual(d, 24, 8), lambda d: cases.norm_backward(d, 24, (8,))])
def test_the_fake_launch_has_the_real_ones_layout(write):
    program, operands = cases.Case("", write, 19, layout="strided").build(DEVICE)
    plan = family("triton").plan(program, None, Target.on(DEVICE, "triton").capability or 90)

    def layouts(tensors):
        return [(x.shape, x.stride(), x.dtype) for x in torch.ops.coda.launch(tensors, program.dumps(), plan.dumps())]

    with FakeTensorMode() as mode:
        fake = layouts([mode.from_tensor(operand) for operand in operands])
    assert fake == layouts(operands) == layouts(operands)  # A second launch allocates in a shorter way.

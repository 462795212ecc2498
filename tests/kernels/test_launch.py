"""What both families owe to the code around a launch."""

import pytest
import torch

from coda_inductor.epilogue import reference
from coda_inductor.lowering.choice import Target, family
from coda_inductor.lowering.op import Kernel, finish
from tests.kernels import cases

pytestmark = pytest.mark.parametrize(
    "name", [pytest.param("cute", marks=pytest.mark.hopper), pytest.param("triton", marks=pytest.mark.gpu)]
)
RESIDUAL = cases.Case("residual", lambda d: cases.residual(d, 328, 136), 141)


def prepared(name, case):
    program, operands = case.build("cuda")
    kernel = Kernel(program, family(name).plan(program, None, Target.on(operands[0].device, name).capability))
    return kernel, operands, kernel.allocate(operands)


def test_a_graph_captured_on_a_side_stream_replays_with_new_inputs(name):
    kernel, operands, outputs = prepared(name, RESIDUAL)
    kernel.fill(operands, outputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel.fill(operands, outputs)
    stale = outputs[0].clone()
    operands[0].neg_()
    graph.replay()
    assert not torch.equal(outputs[0], stale)
    torch.testing.assert_close(outputs, cases.check(kernel.program, operands, kernel.plan), rtol=0, atol=0)


def test_each_launch_sees_what_the_one_before_it_wrote(name):
    kernel, operands, _ = prepared(name, RESIDUAL._replace(rows=4096))
    stream = [operand.role for operand in kernel.program.operands].index("tile")

    def chain(between):
        inputs = list(operands)
        for _ in range(50):
            outputs = kernel.allocate(inputs)
            kernel.fill(inputs, outputs)
            inputs[stream] = outputs[0]
            between()
        return outputs

    torch.testing.assert_close(chain(lambda: None), chain(torch.cuda.synchronize), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [5, 141])
def test_each_call_reads_its_own_operands_however_they_lie(name, rows):
    program, operands = cases.Case("residual", lambda d: cases.residual(d, 328, 16384), rows).build("cuda")
    kernel = Kernel(program, family(name).plan(program, rows, Target.on(operands[0].device, name).capability))

    def laid(x, spare, offset):
        memory = x.new_empty(offset + x[..., 0].numel() * (x.shape[-1] + spare))
        return (
            memory[offset:].view(*x.shape[:-1], -1)[..., : x.shape[-1]].copy_(x.roll(int(torch.randint(100, ())), -1))
        )

    for spare, offset in [(0, 0), (0, 0), (0, 1), (8, 0), (8, 0), (3, 0), (3, 0), (0, 0)]:
        own = [laid(x, spare, offset) for x in operands]
        expected = finish(program, cases.check(program, own, kernel.plan))
        torch.testing.assert_close(finish(program, kernel(own)), expected, rtol=0, atol=0)
    assert sum(again is not None for _, again in kernel._seen.values()) == {"cute": 2, "triton": 3}[name]


def test_an_output_of_more_than_two_billion_elements(name):
    kernel, operands, outputs = prepared(name, cases.Case("head", lambda d: cases.head(d, 128256, 64), 17000))
    assert outputs[0].numel() > 2**31
    kernel.fill(operands, [output.fill_(torch.nan) for output in outputs])
    results = finish(kernel.program, outputs)
    for rows in (slice(0, 64), slice(16700, None)):
        roles = (operand.role for operand in kernel.program.operands)
        sliced = [x[rows] if role in ("a", "row") else x for role, x in zip(roles, operands, strict=True)]
        torch.testing.assert_close([result[rows] for result in results], reference.evaluate(kernel.program, sliced))

"""The Triton kernels against the reference: in the interpreter where there is no GPU, and on the GPU where there is."""

import os

import pytest
import torch

from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.language import gemm, partner, row_sum, store, tile
from coda_inductor.epilogue.program import Pairing
from coda_inductor.findings import Refusal
from coda_inductor.lowering.choice import Target, family
from coda_inductor.lowering.op import Kernel
from coda_inductor.lowering.run import run
from coda_inductor.lowering.triton.tiling import Tiling
from tests.kernels import cases

pytest.importorskip("triton")
kernels = family("triton")

BY_NAME = {case.name: case for case in cases.CASES}
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton's interpreter is off")
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def plan(program, rows, device):
    """The interpreter follows Hopper's plans, which take the most routes through the generator."""
    return kernels.plan(program, rows, Target.on(torch.device(device), "triton").capability or 90)


@on_each_device
@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_agrees_with_the_reference(case, device):
    program, operands = case.build(device)
    cases.check(program, operands, plan(program, None, device))


@on_each_device
@pytest.mark.parametrize("rows", [3, 50, 300])
@pytest.mark.parametrize("name", ["rope-64", "gated-ragged", "norm-backward-ragged", "head-odd"])
def test_plans_for_few_rows_agree_with_the_reference(name, rows, device):
    program, operands = BY_NAME[name].build(device, min(rows, 70))
    cases.check(program, operands, plan(program, rows, device))


def split_plan(program, rows, device):
    return Tiling.of(plan(program, rows, device))._replace(splits=4).plan()


LONG = [
    cases.Case("residual", lambda d: cases.residual(d, 40, 2120), 3),
    cases.Case("rope", lambda d: cases.rope(d, Pairing(32, 64, 64), 1024, (2, 1), head_norm=True), 1),
    cases.Case("gated", lambda d: cases.gated(d, 40, 1096), 21, layout="strided"),
    cases.Case("norm-backward", lambda d: cases.norm_backward(d, 72, (1160, 40)), 70),
]


@on_each_device
@pytest.mark.parametrize("case", LONG, ids=str)
def test_blocks_that_split_k_agree_with_the_reference_and_repeat_bit_for_bit(case, device):
    program, operands = case.build(device)
    split = split_plan(program, min(case.rows, 64), device)
    first, *others = (cases.check(program, operands, split) for _ in range(2 if device == "cpu" else 50))
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("leftover", [0, -1, 1, 3, 2**63 - 1])
def test_a_split_needs_no_cleared_memory(leftover, device, monkeypatch):
    program, operands = LONG[0].build(device)
    allocate = torch.Tensor.new_empty

    def dirty(self, *sizes, **settings):
        tensor = allocate(self, *sizes, **settings)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else leftover)

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)
    cases.check(program, operands, split_plan(program, 3, device))


@on_each_device
@pytest.mark.parametrize("name", ["rope-64", "norm-backward-fp32-stream"])
def test_many_tiles_are_each_visited_and_repeat_bit_for_bit(name, device):
    program, operands = BY_NAME[name].build(device, 1200 if device == "cpu" else 40001)
    first, second = (cases.check(program, operands, plan(program, None, device)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@on_each_device
def test_one_kernel_takes_any_row_count_and_alignment(device):
    case = BY_NAME["residual-square"]
    program, _ = case.build("meta")
    kernel = Kernel(program, plan(program, None, device))
    for rows, layout in [(16, "contiguous"), (1, "contiguous"), (131, "misaligned"), (129, "strided")]:
        _, operands = case._replace(layout=layout).build(device, rows)
        outputs = kernel.allocate(operands)
        kernel.fill(operands, outputs)
        torch.testing.assert_close(outputs, cases.check(program, operands, kernel.plan), rtol=0, atol=0)


@on_each_device
def test_an_expanded_operand_has_stride_zero(device):
    data = cases.Data(70, torch.bfloat16, "contiguous", device)
    a, residual = (data.matrix(1, 64, 8, 1).expand(70, 64) for _ in range(2))
    program, operands = build([store(gemm((a, data.b(64, 64))) + tile(residual), torch.bfloat16)])
    cases.check(program, operands, plan(program, None, device))


@on_each_device
def test_no_rows_give_empty_results(device):
    x = torch.empty(0, 32, device=device)
    [[copy, sums]] = run(Target.on(x.device, "triton"), [store(tile(x), x.dtype), row_sum(tile(x))])
    assert (copy.shape, sums.shape) == ((0, 32), (0,))


@on_each_device
def test_the_op_agrees_with_its_fake(device):
    program, operands = BY_NAME["norm-backward-square"].build(device)
    arguments = (operands, program.dumps(), plan(program, None, device).dumps())
    results = torch.library.opcheck(torch.ops.coda.launch, arguments, test_utils=("test_schema", "test_faketensor"))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("setting", "precision"), [("ieee", '"ieee"'), ("tf32", '"tf32"')])
def test_fp32_follows_the_tf32_setting(setting, precision):
    program, _ = BY_NAME["plain-fp32"].build("meta")
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = setting
    try:
        assert precision in kernels.source(program, kernels.plan(program, None, 90))[1]
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_row_counts_share_a_few_plans():
    program, _ = cases.FULL_SIZE[0].build("meta")
    assert len({kernels.plan(program, rows, 90) for rows in range(1, 70000, 7)}) <= 5


@pytest.mark.parametrize(
    ("dtype", "period", "code"), [(torch.float64, 64, "kernel-dtype"), (torch.bfloat16, 512, "pair-crosses-tile")]
)
def test_refuses_what_it_cannot_take(dtype, period, code):
    a, b = torch.empty(4, 16, dtype=dtype), torch.empty(512, 16, dtype=dtype)
    program, _ = build([store(partner(gemm((a, b)), Pairing(period // 2, period, period)), dtype)])
    with pytest.raises(Refusal) as refusal:
        kernels.plan(program, None, 90)
    assert refusal.value.code.name == code


@pytest.mark.parametrize("case", [x for x in cases.FULL_SIZE if x not in cases.FULL_GEMMS], ids=str)
def test_a_shipped_pass_agrees_with_the_reference_on_a_few_rows(case):
    program, operands = case.build("cuda" if torch.cuda.is_available() else "cpu", 5)
    cases.check(program, operands, kernels.plan(program, None, 90))


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases.FULL_SIZE, ids=str)
def test_full_size_agrees_with_the_reference(case):
    program, operands = case.build("cuda", min(case.rows, 2500))
    cases.check(program, operands, plan(program, None, "cuda"))


@pytest.mark.gpu
def test_fp32_is_not_rounded_to_tf32():
    a, b = torch.randn(200, 256, device="cuda"), torch.randn(136, 256, device="cuda")
    program, operands = build([store(gemm((a, b)), torch.float32)])
    cases.check(program, operands, plan(program, None, "cuda"))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    rows, width, target = 16800, 128256, Target.on(torch.device("cuda"), "triton")
    data = cases.Data(rows, torch.bfloat16, "contiguous", "cuda")
    a, b = data.a(16), data.b(width, 16)
    [[product]] = run(target, [store(gemm((a, b)), torch.bfloat16)])
    [[negated]] = run(target, [store(-tile(product), torch.bfloat16)])
    expected = (a[-200:].float() @ b.float().T).bfloat16()
    assert product.numel() > 2**31
    assert torch.equal(product[-200:], expected)
    assert torch.equal(negated[-200:], -expected)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_changed_inputs():
    program, operands = BY_NAME["residual-square"].build("cuda")
    kernel = Kernel(program, plan(program, None, "cuda"))
    outputs, graph = kernel.allocate(operands), torch.cuda.CUDAGraph()
    kernel.fill(operands, outputs)
    with torch.cuda.graph(graph):
        kernel.fill(operands, outputs)
    operands[0].neg_()
    graph.replay()
    torch.testing.assert_close(outputs, cases.check(program, operands, kernel.plan), rtol=0, atol=0)


@on_each_device
def test_gelu_errs_far_less_than_its_rounding(device):
    x = torch.cat((torch.linspace(-6, 6, 4090), torch.tensor([-1e30, -40.0, -0.0, 40.0, 1e30, torch.inf])))
    x = x.view(-1, 64).to(device)
    ((found,),) = run(Target.on(x.device, "triton"), [store(cases.gelu(tile(x)), torch.float32)])
    exact = x.double() * torch.erfc(-x.double() * 0.5**0.5) / 2
    torch.testing.assert_close(found.double(), exact, rtol=1e-4, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["residual-ragged", "rope-64", "gated-ragged", "head", "norm-backward-ragged"])
def test_amperes_code_runs_through_its_ptx(name, monkeypatch):
    def for_ampere(program, tiling, aligned, _):
        compiled = build_kernel(program, tiling, aligned, 80)
        assert ".target sm_80" in compiled.asm["ptx"]
        compiled.kernel = compiled.asm["ptx"].encode() + b"\0"  # The driver compiles that for this GPU.
        return compiled

    build_kernel = kernels.compiler.build
    monkeypatch.setattr(kernels.compiler, "build", for_ampere)
    program, operands = BY_NAME[name].build("cuda", 2100)
    cases.check(program, operands, kernels.plan(program, 16384, 80))

"""Launches that skip dead blocks, along M and along K. Whatever a dead block holds, it is NaN here."""

import math

import pytest
import torch

from coda_inductor.epilogue import blocks, reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.language import gemm, store
from coda_inductor.epilogue.program import BLOCK
from coda_inductor.lowering import op, plain_ops
from coda_inductor.lowering.choice import Target, family
from coda_inductor.lowering.cute.tiling import Placement, Tiling
from tests.kernels import cases

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_DEVICE = pytestmark = [pytest.mark.gpu] * (DEVICE == "cuda")
"""For tests that run on a GPU if there is one, and else in the interpreter."""
FAMILIES = [pytest.param("cute", marks=pytest.mark.hopper), "triton"]
PATTERNS = {"all": "1111", "none": "0000", "one": "0100", "last": "0001", "holes": "1011"}
ROWS = 3 * BLOCK + 21
BY_NAME = {case.name: case for case in cases.CASES}


def listed(pattern, rows):
    live = torch.tensor([x == "1" for x in pattern], device=DEVICE).repeat_interleave(BLOCK)[:rows]
    return blocks.nonzero([live]), ~live


def skipping_rows(case, pattern, rows=ROWS):
    live, dead = listed(pattern, rows)
    program, operands = build(*case.write(cases.Data(rows, case.dtype, case.layout, DEVICE)), blocks=live)
    for operand, tensor in zip(program.operands, operands, strict=True):
        if operand.role in ("a", "tile", "row"):
            tensor[dead] = math.nan
    return program, operands


def skipping_depth(pattern, height, width, shares, depth=ROWS, layout="contiguous"):
    (live, dead), d = listed(pattern, depth), cases.Data(height, cases.BF16, layout, DEVICE)
    a, b = d.a(depth, transposed=True), d.b(width, depth, transposed=True)
    a[:, dead], b[:, dead] = math.nan, math.inf
    program, operands = build(
        [store(gemm((a, b)), cases.BF16 if shares == 1 else cases.FP32)], blocks=live, along="depth"
    )
    return program._replace(shares=shares), operands


def planned(kernels, program, rows):
    return family(kernels).plan(program, rows, Target.on(torch.device(DEVICE), kernels).capability or 90)


def assert_right(program, operands, plan):
    first = cases.check(program, operands, plan)
    assert not any(buffer.isnan().any() for buffer in first)
    if DEVICE == "cuda":
        torch.testing.assert_close(first, cases.check(program, operands, plan), rtol=0, atol=0)


def assert_right_in_any_legs(program, operands, plan, monkeypatch):
    """With 50, most legs have no tile."""
    assert_right(program, operands, plan)
    whole = cases.check(program, operands, plan)
    for count in (3, 50):
        with monkeypatch.context() as patch:
            patch.setattr(family("cute"), "legs", lambda *_, count=count: count)
            torch.testing.assert_close(cases.check(program, operands, plan), whole, rtol=0, atol=0)


def test_the_reference_gives_zeros_in_dead_rows_and_leaves_them_out_of_sums():
    program, operands = skipping_rows(BY_NAME["norm-backward-ragged"], "1011")
    dead = listed("1011", ROWS)[1]
    pairs = zip(program.operands, operands, strict=True)
    zeroed = [x.nan_to_num(0.0) if operand.role != "blocks" else x for operand, x in pairs]
    found = reference.evaluate(program, operands)
    torch.testing.assert_close(found, reference.evaluate(program._replace(skips=None), zeroed))
    assert not found[0][dead].any()
    assert found[0][~dead].any(1).all()


@pytest.mark.parametrize("kernels", FAMILIES)
@pytest.mark.parametrize("name", ["head", "norm-backward-ragged", "rope-64"])
def test_a_gemm_skips_rows(name, kernels):
    for pattern in PATTERNS.values() if DEVICE == "cuda" or name == "head" else ["1011"]:
        program, operands = skipping_rows(BY_NAME[name], pattern)
        assert_right(program, operands, planned(kernels, program, None))


def with_scratch(program):
    """The first output of each part."""
    parts = (x._replace(outputs=(x.outputs[0]._replace(scratch=True), *x.outputs[1:])) for x in program.parts)
    return program._replace(parts=tuple(parts))


@pytest.mark.parametrize("kernels", FAMILIES)
@pytest.mark.parametrize("name", ["norm-backward-ragged", "rope-64"])
def test_scratch_is_not_written_in_dead_rows(name, kernels):
    program, operands = skipping_rows(BY_NAME[name], "0101")
    program = with_scratch(program)
    first, *_ = cases.check(program, operands, planned(kernels, program, None))
    assert torch.equal(first.isnan().any(1), listed("0101", ROWS)[1])


@pytest.mark.parametrize("name", ["norm-backward-pass", "loss-backward-odd", "rope-backward-partial"])
def test_a_pass_skips_rows(name):
    for pattern in PATTERNS.values() if DEVICE == "cuda" else ["01"]:
        program, operands = skipping_rows(BY_NAME[name], pattern, ROWS if DEVICE == "cuda" else BLOCK + 5)
        assert_right(program, operands, planned("triton", program, None))


@pytest.mark.parametrize("kernels", FAMILIES)
@pytest.mark.parametrize(("height", "width", "shares"), [(136, 72, 1), (48, 264, 3), (144, 16, 16)])
def test_a_product_skips_depth(height, width, shares, kernels):
    for pattern in PATTERNS.values():
        program, operands = skipping_depth(pattern, height, width, shares)
        assert_right(program, operands, planned(kernels, program, height))


@pytest.mark.parametrize("kernels", FAMILIES)
def test_a_product_of_misaligned_operands_skips_depth(kernels):
    program, operands = skipping_depth("1011", 45, 72, 1, layout="misaligned")
    assert_right(program, operands, planned(kernels, program, 45))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "tiling", [Tiling(128, 192, 1, 2, 1), Tiling(64, 256, 0, 2, 1, prefetch=2), Tiling(64, 256, 0, 1, 2)]
)
def test_many_tiles_for_each_multiprocessor(tiling, monkeypatch):
    pattern = "".join(str(int(x)) for x in torch.rand(141) < 0.6)
    case, rows = cases.Case("norm-backward", lambda d: cases.norm_backward(d, 1480, (264, 72)), 0), 140 * BLOCK + 9
    for program, operands in (skipping_rows(case, pattern, rows), skipping_depth(pattern, 2064, 2312, 3, rows)):
        assert_right_in_any_legs(program, operands, Placement(program, tiling).plan(), monkeypatch)


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "count"),
    [(8192, 28672, 4096, 1), (16384, 128256, 2048, 1), (8192, 128256, 4096, 7), (65536, 28672, 8192, 28)],
)
def test_only_a_long_gemm_with_a_deep_k_runs_in_legs(rows, columns, depth, count):
    assert family("cute").legs(rows, columns, depth) == count


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_kernel_lists_the_blocks_that_the_reference_does(dtype):
    rows = (300 if DEVICE == "cuda" else 6) * BLOCK + 3
    wide, narrow, vector = (torch.zeros(rows, *shape, dtype=dtype, device=DEVICE) for shape in ((643,), (3,), ()))
    wide[BLOCK - 1, -1], wide[BLOCK], narrow[2 * BLOCK, 0], vector[-1] = 1e-38, -0.0, math.nan, -math.inf
    wide[4 * BLOCK + 17, 600] = 1
    found = plain_ops.nonzero_blocks([wide, narrow, vector], True, None)
    assert found[:5].tolist() == [4, 0, 2, 4, rows // BLOCK]
    assert torch.equal(found, blocks.nonzero([wide, narrow, vector]))
    assert torch.equal(plain_ops.nonzero_blocks([wide], True, blocks.nonzero([narrow, vector])), found)
    for some in (wide[:, 592:608], wide[:, :600], wide[:, 601:]):
        assert torch.equal(plain_ops.nonzero_blocks([some], True, None), blocks.nonzero([some]))


@pytest.mark.parametrize("kernels", FAMILIES)
def test_a_sum_over_no_rows_is_zero_after_one_over_some(kernels):
    """As in a head on the labelled rows, for a batch that has none. No descriptor can describe an empty matrix."""
    program, operands = skipping_depth("1011", 48, 72, 1)
    kernel = op.Kernel(program, planned(kernels, program, 48))
    torch.testing.assert_close(kernel(operands), kernel(operands), rtol=0, atol=0)
    (found,) = kernel([*(x[:, :0] for x in operands[:2]), blocks.everything(0, DEVICE)])
    assert (found.shape, bool(found.any()), kernel.launches) == ((48, 72), False, 2)

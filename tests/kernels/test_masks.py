"""Narrow GEMMs, those whose A has a mask, and the kernel that draws one. Whatever a mask hides is NaN here."""

import math

import pytest
import torch

from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.language import gemm, store
from coda_inductor.lowering import plain_ops
from coda_inductor.lowering.choice import Target, choose
from tests.kernels import cases
from tests.kernels.test_skipping import DEVICE, ON_DEVICE, PATTERNS, ROWS, assert_right, listed, planned

pytest.importorskip("triton")
from coda_inductor.lowering.triton import draws

pytestmark = ON_DEVICE


def masked(d, depth, transposed=False):
    a, keep = d.a(depth, transposed), d.a(depth, transposed) > -0.6
    return a.masked_fill_(~keep, math.nan), keep


def along_rows(rows, width, depth, layout="contiguous"):
    d = cases.Data(rows, cases.BF16, layout, DEVICE)
    a, keep = masked(d, depth)
    return build([store(gemm((a, d.b(width, depth)), keep=keep) * d.row(), d.dtype)])


def along_depth(pattern, height, width, shares):
    (live, dead), d = listed(pattern, ROWS), cases.Data(height, cases.BF16, "contiguous", DEVICE)
    (a, keep), b = masked(d, ROWS, transposed=True), d.b(width, ROWS, transposed=True)
    a[:, dead], b[:, dead] = math.nan, math.inf
    program, operands = build([store(gemm((a, b), keep=keep), cases.FP32)], blocks=live, along="depth")
    return program._replace(shares=shares), operands


def test_the_reference_counts_hidden_elements_as_zero():
    program, operands = along_rows(9, 4, 24)
    a, b, _, scale = operands
    expected = a.float().nan_to_num(0.0) @ b.float().T * scale[:, None]
    torch.testing.assert_close(reference.evaluate(program, operands), [expected.bfloat16()])


@pytest.mark.parametrize(
    ("rows", "width", "depth", "layout"),
    [(5, 4, 72, "strided"), (141, 16, 208, "contiguous"), (70, 40, 67, "misaligned")],
)
def test_a_masked_gemm(rows, width, depth, layout):
    program, operands = along_rows(rows, width, depth, layout)
    for known in (rows, None):
        assert_right(program, operands, planned("triton", program, known))


@pytest.mark.parametrize(("height", "width", "shares"), [(144, 16, 3), (72, 4, 1)])
def test_a_masked_product_skips_depth(height, width, shares):
    for pattern in PATTERNS.values() if DEVICE == "cuda" else ["1011", "0000"]:
        program, operands = along_depth(pattern, height, width, shares)
        assert_right(program, operands, planned("triton", program, height))


def narrow_products(rows=ROWS, depth=264, pattern="1011"):
    """An adapter's two, which read a gradient and have no mask."""
    (live, dead), d = listed(pattern, rows), cases.Data(rows, cases.BF16, "contiguous", DEVICE)
    dz, low = d.a(depth), d.a(16)
    dz[dead], low[dead] = math.nan, math.inf
    program, operands = build([store(gemm((dz.t(), low.t())), cases.FP32)], blocks=live, along="depth")
    return build([store(gemm((dz, d.b(16, depth, transposed=True))), d.dtype)], blocks=live), (program, operands)


def test_narrow_products_skip():
    for pattern in PATTERNS.values() if DEVICE == "cuda" else ["1011"]:
        for program, operands in narrow_products(pattern=pattern):
            assert_right(program, operands, planned("triton", program, None))


@pytest.mark.parametrize("kernels", ["auto", "cute"])
def test_hopper_leaves_them_to_triton(kernels):
    pytest.importorskip("cutlass")
    for program, _ in (along_rows(141, 16, 64), *narrow_products()):
        assert choose(program, 8192, Target(kernels, 90)).family == "triton"


def test_a_mask_that_fits_no_lone_operand_is_an_error():
    a, b = torch.ones(4, 8), torch.ones(2, 8)
    for product in (gemm((a, b), keep=a[:, :4] > 0), gemm((a, b), (a * 2, b), keep=a > 0), gemm((a, b), keep=a)):
        with pytest.raises(ValueError, match="mask"):
            build([store(product, a.dtype)])


@pytest.mark.parametrize(
    "draw", [draws.drawn, lambda seed, count, p: plain_ops.draws(seed, 1, count, p)[0]], ids=["kernel", "op"]
)
def test_draws_are_independent_and_follow_from_their_seed(draw):
    count, p = 2**17 - 3, 0.3
    first, again, other = (draw(torch.tensor(x, device=DEVICE), count, p) for x in (2**40, 2**40, 2**41))
    assert first.shape == (count,) and first.view(torch.uint8).max() == 1
    assert torch.equal(first, again)
    for place in range(8):  # Each is made of other bits.
        assert abs(first[place::8].float().mean() - (1 - p)) < 4.5 * math.sqrt(p * (1 - p) * 8 / count)
    neighbours = torch.stack([other, *(first.roll(shift) for shift in (*range(9), 4096))]).float()
    assert (neighbours.corrcoef() - torch.eye(11, device=DEVICE)).abs().max() < 4.5 / math.sqrt(count)
    seed = torch.tensor(7, device=DEVICE)
    assert (draw(seed, 999, 0.0).all(), draw(seed, 999, 1.0).any(), len(draw(seed, 0, p))) == (True, False, 0)

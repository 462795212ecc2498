"""GEMMs in e4m3, the peaks that give their scales, and the passes that cast."""

import math

import pytest
import torch

from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.language import column_peak, gemm, row_peak, store, tile
from coda_inductor.epilogue.program import BLOCK
from coda_inductor.lowering import plain_ops
from coda_inductor.lowering.choice import Target
from coda_inductor.lowering.cute.tiling import Placement, Tiling
from coda_inductor.lowering.op import Kernel, finish
from coda_inductor.reparam.runtime import fp8
from coda_inductor.reparam.runtime.fp8 import E4M3
from coda_inductor.reparam.runtime.rows import Rows
from coda_inductor.reparam.runtime.runner import Runner
from tests.kernels import cases
from tests.kernels.test_segments import COUNT, lists
from tests.kernels.test_skipping import DEVICE, FAMILIES, ON_DEVICE, PATTERNS, ROWS, assert_right, listed, planned

pytestmark = ON_DEVICE


def narrow(matrix):
    return matrix.contiguous().to(E4M3)


def data(rows):
    return cases.Data(rows, cases.BF16, "contiguous", DEVICE)


def two_terms_and_an_adapter(d, n=80):
    rows, low = [narrow(d.a(k)) for k in (272, 48)], d.a(16)
    gate, up = (gemm(*((a, narrow(d.b(n, a.shape[1]))) for a in rows), (low, d.b(n, 16))) for _ in range(2))
    y = (gate * d.row() * d.column(n) + up).round(d.dtype)
    return [store(y, d.dtype), row_peak(y), column_peak(y), row_peak(up), column_peak(d.tile(n))]


def along_depth(pattern, height, width, shares=1, **segments):
    (live, dead), d = listed(pattern, len(pattern) * BLOCK), data(height)
    a, b = d.a(len(dead)), d.b(width, len(dead))
    a[:, dead], b[:, dead] = math.nan, math.nan
    product = gemm((narrow(a), narrow(b))) * d.row() * d.column(width)
    program, operands = build([store(product, cases.FP32)], blocks=live, along="depth", **segments)
    return program if segments else program._replace(shares=shares), operands


def runner(kernels):
    return Runner(Target.on(torch.device(DEVICE), kernels)._replace(fp8=True))


@pytest.mark.parametrize("kernels", FAMILIES)
@pytest.mark.parametrize("rows", [5, 200])
def test_terms_in_fp8_and_in_bf16_share_an_accumulator(rows, kernels):
    program, operands = build(two_terms_and_an_adapter(data(rows)))
    cases.check(program, operands, planned(kernels, program, rows), noise=2e-3 if DEVICE == "cuda" else 1e-5)


@pytest.mark.parametrize("kernels", FAMILIES)
def test_a_peak_is_nan_if_its_line_holds_one_and_dead_rows_enter_none(kernels):
    d, (live, dead) = data(ROWS), listed("1011", ROWS)
    x = d.matrix(ROWS, 72, 128, 2)
    x[dead], x[3, 5], x[-1, -1], x[7, 9] = math.inf, math.nan, -math.inf, -77
    y = (gemm((d.a(16), d.b(72, 16))) + tile(x)).round(d.dtype)
    program, operands = build([row_peak(y), column_peak(y)], blocks=live)
    rows, columns = finish(program, cases.check(program, operands, planned(kernels, program, None)))
    assert (rows.isnan().nonzero().tolist(), columns.isnan().nonzero().tolist()) == ([[3]], [[5]])
    assert (rows.isinf().nonzero().tolist(), columns.isinf().nonzero().tolist()) == ([[ROWS - 1]], [[71]])
    assert not rows[dead].any()
    assert min(rows[7], columns[9]) > 64


@pytest.mark.parametrize("kernels", FAMILIES)
@pytest.mark.parametrize(("height", "width", "shares"), [(144, 80, 1), (48, 272, 3)])
def test_a_scaled_product_skips_depth(height, width, shares, kernels):
    for pattern in PATTERNS.values() if DEVICE == "cuda" else ["1011"]:
        program, operands = along_depth(pattern, height, width, shares)
        assert_right(program, operands, planned(kernels, program, height))


@pytest.mark.parametrize("kernels", FAMILIES)
def test_a_scaled_product_for_each_segment(kernels):
    program, operands = along_depth("101111", 48, 32, segments=lists("0-0233")[3])
    assert program.shares == COUNT
    assert_right(program, operands, planned(kernels, program, 48))


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", [Tiling(64, 256, 0, 2, 1), Tiling(64, 128, 1, 1, 2)])
def test_many_promoted_tiles_for_each_multiprocessor(tiling):
    program, operands = along_depth("1101" * 9 + "1", 2064, 2320)
    cases.check(program, operands, Placement(program, tiling).plan(), noise=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", FAMILIES)
def test_a_long_sum_of_one_sign_does_not_stall(kernels):
    """The tensor cores alone would drop every product once the sum is 2^14 times as large."""
    dz, x = (torch.rand(2**16, 256, device=DEVICE).bfloat16() for _ in range(2))
    found = Rows.of(runner(kernels), dz).sum_with(0, Rows.of(runner(kernels), x), swapped=False)
    torch.testing.assert_close(found.float(), dz.float().T @ x.float(), rtol=0.04, atol=0)


@pytest.mark.parametrize("rows", [1, BLOCK + 21])
def test_a_pass_casts_both_ways_as_pytorch_does(rows):
    every = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16)
    every = every[(every.abs() <= 448) & (every.abs() > 2**-13) | (every == 0)]
    x = every[torch.arange(rows * 48) % len(every)].view(rows, 48).to(DEVICE)
    x[0, 0] = math.nan
    program, operands = build([store(tile(x), E4M3), store(tile(x), E4M3, transposed=True)])
    found = Kernel(program, planned("triton", program, rows))(operands)
    expected = [x.to(E4M3), torch.nn.functional.pad(x.T, (0, -rows % BLOCK)).to(E4M3)]
    for results in (found, reference.evaluate(program, operands)):
        torch.testing.assert_close(
            *([y.float() for y in own] for own in (results, expected)), rtol=0, atol=0, equal_nan=True
        )


def test_a_scale_takes_the_peak_to_448():
    peaks = torch.tensor([448.0, 1.0, 3.3e38, 1e-40, 0.0, math.inf, math.nan])
    expected = torch.tensor([1.0, 1 / 448, 3.3e38 / 448, 2.0**-126, 1.0, math.nan, math.nan])
    torch.testing.assert_close(fp8.scale_of(peaks), expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("kernels", ["reference", *FAMILIES])
def test_no_row_is_flushed_and_none_spoils_another(kernels):
    sizes = torch.tensor([0.0, 1e-36, 1e-20, 1.0, 1e20, 1e34, 1.0, 1.0], device=DEVICE).repeat(10)
    x, weight = (torch.randn(80, 64, device=DEVICE) * sizes[:, None]).bfloat16(), torch.randn(48, 64, device=DEVICE)
    x[3, 7], x[6, 0], x[7, 1] = 3e4, math.inf, math.nan
    expected = x.double() @ weight.bfloat16().double().T
    for stored in (weight.bfloat16(), weight.bfloat16().T.contiguous().T):
        found = Rows.of(runner(kernels), x).linear(stored, None)
        assert not found[6:8].isfinite().any()
        errors, norms = (y.norm(dim=1)[[*range(6), *range(8, 80)]] for y in (found - expected, expected))
        assert (errors <= 0.07 * norms).all()
    found = Rows.of(runner(kernels), x[8:].T.contiguous()[:, :64]).sum_with(
        0, Rows.of(runner(kernels), stored.T), swapped=False
    )
    assert ((found - expected[8:72]).norm(dim=1) <= 0.07 * expected[8:72].norm(dim=1)).all()


@pytest.mark.parametrize("kernels", ["reference", *FAMILIES])
@pytest.mark.parametrize(("width", "count"), [(272, 16), (512, 32)])
def test_outliers_are_a_term_in_bf16_beside_an_adapters(width, count, kernels):
    x, weight, low, up = (
        torch.randn(*shape, device=DEVICE) for shape in ((70, width), (48, width), (70, 16), (48, 16))
    )
    x[:, [5, width - 1]] -= 100
    x[3, 9], x[4, 5], x[5] = math.nan, math.inf, 0
    x, weight, low, up = (y.bfloat16() for y in (x, weight, low, up))
    columns = fp8.outliers_of(x).tolist()
    assert (len(set(columns)), width - 1 in columns) == (count, True)
    expected = x.double() @ weight.double().T + low.double() @ up.double().T
    for stored in (weight, weight.T.contiguous().T):
        found = runner(kernels).one(store(Rows.of_input(runner(kernels), x).times([stored], (low, up)), torch.float32))
        assert not found[3:5].isfinite().any()
        errors, norms = (y.norm(dim=1)[[0, 1, 2, *range(5, 70)]] for y in (found - expected, expected))
        assert (errors <= 0.012 * norms).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_a_weights_rounding_does_not_follow_its_rows_peak(transposed):
    weight = torch.randn(32, 32).clamp(-2, 2)
    weight = weight.t() if transposed else weight
    weight[:, 0], weight[1, 1], weight[2] = 2.5, torch.inf, 0
    before = fp8.of_weights(Runner(Target("reference", None)), [weight])
    weight[3:, 0] = 3
    after = fp8.of_weights(Runner(Target("reference", None)), [weight])
    torch.testing.assert_close(after.scale, torch.tensor([2**-7, torch.nan, 1, *[2**-7] * 29]), equal_nan=True)
    assert torch.equal(*(cast.matrices[0][3:, 1:].float() for cast in (before, after)))


@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width", "start"),
    [(torch.bfloat16, 48, 0), (torch.float16, 272, 16), (torch.bfloat16, 14336, 0), (torch.float32, 512, 1)],
)
def test_one_kernel_casts_whole_rows_to_the_references_bits(dtype, width, start, is_weight):
    sizes = torch.tensor([0, 1e-4, 1, 1, 1, 9e3, 1e-36, 1e30][: 6 if dtype == torch.float16 else 8])
    wide = (torch.randn(len(sizes), start + width) * sizes[:, None]).to(dtype)
    wide[:, :start], wide[2, -1], wide[3, -7] = math.nan, math.nan, -math.inf
    x, plain = wide[:, start:], Runner(Target("reference", None))
    columns = fp8.outliers_of(x[4:])
    expected = fp8.of_weights(plain, [x], columns) if is_weight else fp8.of_input(plain, x, columns)
    moved = wide.to(DEVICE)[:, start:], None if columns is None else columns.to(DEVICE)
    matrix, scale, apart = plain_ops.cast_rows(*moved, is_weight)
    assert scale.isnan().nonzero().tolist() == [[2], [3]]
    finite = ~expected.scale.isnan()
    torch.testing.assert_close(scale.cpu(), expected.scale, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(matrix.float().cpu()[finite], expected.matrices[0].float()[finite])
    assert apart.numel() == 0 if columns is None else torch.equal(apart.cpu()[finite], expected.apart[finite])

"""Launches whose live blocks lie in segments. Whatever lies in a dead block or beside a matrix is NaN here."""

import math

import pytest
import torch

from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.language import column, gathered, gemm, row_sum, store
from coda_inductor.epilogue.program import BLOCK
from coda_inductor.findings import Refusal
from coda_inductor.lowering import op
from coda_inductor.lowering.cute import defaults
from coda_inductor.lowering.cute.tiling import Placement, Tiling
from tests.kernels import cases
from tests.kernels.test_skipping import (
    DEVICE,
    FAMILIES,
    ON_DEVICE,
    assert_right,
    assert_right_in_any_legs,
    listed,
    planned,
)

pytestmark = ON_DEVICE
COUNT = 4
PATTERNS = {"gaps": "0-0233", "one": "22--", "none": "--", "full": "0123", "last-empty": "0112"}
"""Each block's segment, or a dash for a dead one."""
QUICK = PATTERNS.values() if DEVICE == "cuda" else [PATTERNS["gaps"]]


def lists(pattern):
    """The blocks, the dead rows, each live block's segment, and the segments' edges."""
    live, dead = listed("".join("0" if x == "-" else "1" for x in pattern), len(pattern) * BLOCK)
    own = [int(x) for x in pattern if x != "-"]
    edges = [sum(x < segment for x in own) for segment in range(COUNT + 1)]
    own += [-(2**30)] * pattern.count("-")
    return live, dead, *(torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in (own, edges))


def stack(d, n, k, transposed):
    """With eight rows of NaN between the matrices."""
    height, width = (k, n) if transposed else (n, k)
    matrices = d.matrix(COUNT * (height + 8), width, 8, 0.5).unflatten(0, (COUNT, -1))
    matrices[:, height:] = math.nan
    return matrices[:, :height].mT if transposed else matrices[:, :height]


def gate(d, n, k, transposed):
    a = d.a(k)
    z, up = (gemm((a, stack(d, n, k, transposed))) + column(d.matrix(COUNT, n, 8, 1)) for _ in range(2))
    return [store(z, d.dtype), store(cases.silu(z) * up * d.column(n), d.dtype)]


def two_terms(d, n, k, transposed):
    z = gemm(*((d.a(depth), stack(d, n, depth, transposed)) for depth in (k, 64)))
    return [store(z * d.row(), d.dtype), row_sum(z * d.tile(n))]


def along_rows(write, pattern, n=72, k=40, transposed=False, layout="contiguous"):
    live, dead, segments, _ = lists(pattern)
    part = write(cases.Data(len(dead), cases.BF16, layout, DEVICE), n, k, transposed)
    program, operands = build(part, blocks=live, segments=segments)
    for operand, tensor in zip(program.operands, operands, strict=True):
        if operand.role in ("a", "tile", "row"):
            tensor[dead] = math.nan
    return program, operands


def along_depth(pattern, height=136, width=72):
    (live, dead, _, edges), d = lists(pattern), cases.Data(height, cases.BF16, "contiguous", DEVICE)
    a, b = d.a(len(dead), transposed=True), d.b(width, len(dead), transposed=True)
    a[:, dead], b[:, dead] = math.nan, math.inf
    return build([store(gemm((a, b)), cases.BF16)], blocks=live, along="depth", segments=edges)


def test_the_reference_multiplies_each_block_by_its_segments_matrix():
    (live, _, segments, edges), pattern = lists(PATTERNS["gaps"]), PATTERNS["gaps"]
    x, weight, bias = (torch.randn(*shape).double() for shape in ((6, BLOCK, 5), (COUNT, 3, 5), (COUNT, 3)))
    x, weight, bias = x.to(DEVICE), weight.to(DEVICE), bias.to(DEVICE)
    rows = x.flatten(0, 1)
    part = [store(gemm((rows, weight)) + column(bias), x.dtype)]
    (found,) = reference.evaluate(*build(part, blocks=live, segments=segments))
    for own, given, result in zip(pattern, x, found.split(BLOCK), strict=True):
        expected = 0 * result if own == "-" else given @ weight[int(own)].T + bias[int(own)]
        torch.testing.assert_close(result, expected)

    part = [store(gemm((found.t(), rows.t())), x.dtype)]
    (sums,) = reference.evaluate(*build(part, blocks=live, along="depth", segments=edges))
    products = found.view(6, BLOCK, 3).mT @ x
    torch.testing.assert_close(
        sums, torch.stack([products[[x == str(i) for x in pattern]].sum(0) for i in range(COUNT)])
    )


@pytest.mark.parametrize("kernels", FAMILIES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("write", [gate, two_terms])
def test_a_block_reads_its_segments_operands(write, transposed, kernels):
    for pattern in QUICK:
        program, operands = along_rows(write, pattern, transposed=transposed)
        assert_right(program, operands, planned(kernels, program, None))


@pytest.mark.parametrize("width", [24, 600])
def test_a_gather_goes_down_one_strip_of_columns_after_another(width):
    for pattern in (PATTERNS["gaps"], PATTERNS["none"]):
        live, dead, segments, _ = lists(pattern)
        x = cases.Data(50, cases.BF16, "contiguous", DEVICE).matrix(50, width, 8, 1)
        taken = gathered(x, torch.randint(50, dead.shape, device=DEVICE))
        program, operands = build([store(taken, x.dtype), row_sum(taken)], blocks=live, segments=segments)
        plan = planned("triton", program, None)
        assert (dict(plan.options)["downwards"], plan.columns) == (1, 32 if width == 24 else 128)
        assert_right(program, operands, plan)


@pytest.mark.parametrize(
    ("depth", "width", "tile"),
    [(768, 2048, (64, 256, 0)), (5760, 2880, (64, 256, 0)), (2880, 5760, (128, 192, 1))],
)
def test_a_grouped_tile_is_cooperative_unless_its_pairs_would_overhang(depth, width, tile):
    program, _ = along_rows(lambda d, n, k, _: [store(gemm((d.a(k), stack(d, n, k, False))), d.dtype)], "0", 8, 8)
    operands = tuple(x._replace(width=depth) if x.role in ("a", "b") else x for x in program.operands)
    program = program._replace(operands=operands, parts=(program.parts[0]._replace(width=width),))
    tiling = Tiling.of(defaults.plan(program, 36736))
    assert (tiling[:3], tiling.cluster_m, tiling.cluster_n) == (tile, 1, 2)


@pytest.mark.parametrize("kernels", FAMILIES)
def test_misaligned_stacks(kernels):
    program, operands = along_rows(gate, "1-3", transposed=True, layout="misaligned")
    assert_right(program, operands, planned(kernels, program, 3 * BLOCK))


@pytest.mark.parametrize("kernels", FAMILIES)
def test_each_segment_has_its_own_sum_and_an_empty_one_has_zeros(kernels):
    for pattern in PATTERNS.values():
        program, operands = along_depth(pattern)
        assert_right(program, operands, planned(kernels, program, 136))


@pytest.mark.parametrize("kernels", FAMILIES)
@pytest.mark.parametrize("axis", [-2, -1])
def test_the_sums_go_into_a_stretch_of_a_larger_stack(axis, kernels):
    program, operands = along_depth(PATTERNS["gaps"], 40, 24)
    plan = planned(kernels, program, 40)
    (alone,) = op.launch(operands, program.dumps(), plan.dumps())
    out = torch.cat([alone] * 3, axis).fill_(7)
    op.launch_at(out, axis, alone.shape[axis], operands, program.dumps(), plan.dumps())
    assert torch.equal(out, torch.cat([alone * 0 + 7, alone, alone * 0 + 7], axis))


def test_tiles_of_two_segments_never_share_their_weights():
    program, _ = along_rows(gate, "01")
    with pytest.raises(Refusal, match="different segments"):
        Placement(program, Tiling(128, 192, 1, 2, 1)).plan()


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", [Tiling(128, 192, 1, 1, 1), Tiling(128, 192, 1, 1, 2), Tiling(64, 256, 0, 1, 2)])
def test_many_tiles_of_uneven_segments_for_each_multiprocessor(tiling, monkeypatch):
    pattern = "".join("-" if torch.rand(()) < 0.2 else x for x in "0" * 3 + "2" * 121 + "3" * 17)
    for program, operands in (along_rows(gate, pattern, 1480, 264), along_depth(pattern, 2056, 2312)):
        assert_right_in_any_legs(program, operands, Placement(program, tiling).plan(), monkeypatch)
    assert_right(program, operands, Placement(program, tiling._replace(cluster_m=2, cluster_n=1)).plan())


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", FAMILIES)
def test_the_last_segment_lies_beyond_32_bits(kernels):
    live, dead, segments, _ = lists("03")
    d = cases.Data(len(dead), cases.BF16, "contiguous", DEVICE)
    weight = torch.empty_strided((COUNT, 64, 64), (2**30, 64, 1), dtype=d.dtype, device=DEVICE)
    weight.copy_(stack(d, 64, 64, False))
    program, operands = build([store(gemm((d.a(64), weight)), d.dtype)], blocks=live, segments=segments)
    for rows in (None, 256):
        assert_right(program, operands, planned(kernels, program, rows))

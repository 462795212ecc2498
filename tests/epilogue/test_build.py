import math

import pytest
import torch

from coda_inductor.epilogue import language as e
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.program import Pairing, Program
from tests.kernels import cases

FP32 = torch.float32
X, W = torch.ones(4, 8), torch.ones(6, 8)


def stored(value):
    return [e.store(value, FP32)]


def test_a_program_reads_as_its_equations():
    h = e.gemm((X, W)) + e.tile(torch.ones(4, 6))
    program, _ = build([e.store(h, torch.bfloat16), e.row_sum(h * h)])
    assert str(program).splitlines() == [
        "a0: float32[M, 8]",
        "b1: float32[N, 8]",
        "tile2: float32[M, 6]",
        "with part(N=6):",
        "    v0 = a0 @ b1.T",
        "    v1 = load(tile2)",
        "    v2 = add(v0, v1)",
        "    v3 = mul(v2, v2)",
        "    store(v2, bfloat16)",
        "    row_sum(v3, float32)",
    ]


def test_equal_expressions_and_operands_are_kept_once():
    r = torch.ones(4)
    program, operands = build(stored(e.gemm((X, W)) * e.row(r) + e.gemm((X, W)) * e.row(r)))
    assert [op.name for op in program.parts[0].ops] == ["accumulator", "row", "mul", "add"]
    assert [id(operand) for operand in operands] == [id(X), id(W), id(r)]


def test_zeros_of_either_sign_stay_apart():
    program, _ = build(stored(e.tile(X) * 0.0 + e.tile(X) * -0.0))
    assert [math.copysign(1, op.attrs[0]) for op in program.parts[0].ops if op.name == "constant"] == [1, -1]


def test_one_vector_can_take_both_roles_in_a_square_launch():
    vector = torch.ones(4)
    program, _ = build(stored(e.row(vector) * e.column(vector)))
    assert [operand.role for operand in program.operands] == ["row", "column"]


def test_a_transposed_weight_and_a_column_slice_are_read_in_place():
    weight, sliced = torch.ones(8, 6).t(), torch.ones(4, 20)[:, 3:9]
    program, operands = build(stored(e.gemm((X, weight)) + e.tile(sliced)))
    assert [operand.transposed for operand in program.operands] == [False, True, False]
    assert operands[1] is weight
    assert operands[2] is sliced


def test_a_tile_without_a_unit_stride_is_copied():
    strided = torch.randn(4, 12)[:, ::2]
    _, [operand] = build(stored(e.tile(strided)))
    assert operand.is_contiguous()
    assert torch.equal(operand, strided)


def test_the_row_count_is_no_part_of_a_program():
    assert cases.CASES[0].build("meta", 3)[0] == cases.CASES[0].build("meta", 300)[0]


def test_a_part_starts_its_tiles_where_all_its_groups_start():
    x = e.tile(torch.ones(2, 24))
    program, _ = build(stored(e.partner(x, Pairing(2, 4, 4)) + e.group_sum(x, 6)))
    assert program.parts[0].period == 12


def test_programs_survive_as_text():
    programs = [case.build("meta")[0] for case in cases.CASES]
    programs.append(build(stored(e.call("maximum", e.tile(X), -math.inf)))[0])
    assert [Program.loads(program.dumps()) for program in programs] == programs


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "at least one part"),
        ([stored(e.gemm((X, W))), stored(e.tile(X))], "same number of accumulators"),
        ([stored(e.gemm((X, W))), stored(e.gemm((X.clone(), W)))], "same A operands"),
        ([stored(e.gemm((X, torch.ones(6, 9))))], "cannot multiply"),
        ([stored(e.gemm((X, W.half())))], "cannot multiply"),
        ([stored(e.gemm((X, W)) * e.row(torch.ones(6)))], "has 6 rows"),
        ([stored(e.gemm((X, W)) * e.column(torch.ones(4)))], "agree on its width"),
        ([stored(e.gemm((X, W)) * e.table(torch.ones(4, 4)))], "whole number of groups"),
        ([stored(e.group_sum(e.tile(X), 3))], "whole number of groups"),
        ([stored(e.tile(X) * e.row(torch.ones(4, 1)))], "rank 1"),
        ([stored(e.tile(X.long()))], "float tensor"),
        ([stored(e.tile(X) + e.argument(0))], "apply a formula"),
    ],
)
def test_operands_must_fit_their_roles(parts, message):
    with pytest.raises(ValueError, match=message):
        build(*parts)

import pytest
import torch

from coda_inductor.epilogue import language as e
from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.program import Pairing

FP64 = torch.float64


def randn(*shape):
    return torch.randn(shape, dtype=FP64)


def evaluate(*parts):
    return reference.evaluate(*build(*parts))


def test_operands_lie_side_by_side_along_k_and_parts_along_n():
    x, y, weights = randn(5, 3), randn(5, 4), [(randn(n, 3), randn(4, n)) for n in (6, 2)]
    got = evaluate(*([e.store(e.gemm((x, u), (y, v.t())), FP64)] for u, v in weights))
    torch.testing.assert_close(got, [x @ u.T + y @ v for u, v in weights])


def test_loads_follow_their_roles_in_a_square_tile():
    x, table, r, c = randn(6, 6), randn(6, 2), randn(6), randn(6)
    [got] = evaluate([e.store(e.tile(x) * e.row(r) + e.column(c) * e.table(table) + e.column_index(), FP64)])
    expected = [[x[m, n] * r[m] + c[n] * table[m, n % 2] + n for n in range(6)] for m in range(6)]
    torch.testing.assert_close(got, torch.tensor(expected))


def test_sinks_reduce_along_their_own_axis():
    x = randn(6, 6)
    value = e.tile(x)
    got = evaluate([e.row_sum(value), e.column_sum(value), e.row_logsumexp(value), e.row_sum(e.lift(2.0))])
    torch.testing.assert_close(got, [x.sum(1), x.sum(0), x.exp().sum(1).log(), torch.full((6,), 12.0, dtype=FP64)])


@pytest.mark.parametrize(
    ("pairing", "order"),
    [
        (Pairing(3, 6, 6), [3, 4, 5, 0, 1, 2]),
        (Pairing(1, 6, 6), [1, 0, 3, 2, 5, 4]),
        (Pairing(2, 4, 6), [2, 3, 0, 1, 4, 5]),
    ],
)
def test_partner_permutes_each_group(pairing, order):
    x, order = randn(3, 12), order + [6 + n for n in order]
    assert [pairing.partner(n) for n in range(12)] == order
    assert torch.equal(evaluate([e.store(e.partner(e.tile(x), pairing), FP64)])[0], x[:, order])


def test_group_sum_reaches_every_column_of_its_group():
    [got] = evaluate([e.store(e.group_sum(e.tile(torch.arange(6.0)[None]), 3), FP64)])
    assert got.tolist() == [[3, 3, 3, 12, 12, 12]]


def test_values_are_fp32_between_narrow_loads_and_stores():
    x = e.tile(torch.ones(1, 1, dtype=torch.bfloat16))
    stored, summed = evaluate([e.store((x + 2.0**-12) - x, torch.bfloat16), e.row_sum(x)])
    assert (stored.item(), stored.dtype, summed.dtype) == (2.0**-12, torch.bfloat16, torch.float32)


def test_a_stored_operand_is_a_copy():
    x = randn(2, 3)
    assert evaluate([e.store(e.tile(x), FP64)])[0].data_ptr() != x.data_ptr()


def test_rounding_is_that_of_a_store_also_under_inductor():
    x = torch.randn(4, 32)
    program, operands = build([e.store(e.tile(x).round(dtype) * 3, x.dtype) for dtype in (torch.bfloat16, torch.half)])
    expected = [x.bfloat16().float() * 3, x.half().float() * 3]
    for function in (reference.evaluate, torch.compile(reference.evaluate)):
        torch.testing.assert_close(function(program, operands), expected, rtol=0, atol=0)

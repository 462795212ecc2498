import pytest
import torch

from coda_inductor.epilogue import language as e
from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.program import Op, Pairing


def evaluate(expr):
    return reference.evaluate(*build([e.store(expr, torch.float64)]))[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y - 3,
        lambda x, y: 2 + x * y,
        lambda x, y: 2 - x / y,
        lambda x, y: 3 / x - 0.5 * y,
        lambda x, y: -x * 1 + 1 * y,
    ],
)
def test_operators_mean_what_they_mean_for_tensors(function):
    x, y = torch.randn(2, 3, 4, dtype=torch.float64)
    torch.testing.assert_close(evaluate(function(e.tile(x), e.tile(y))), function(x, y))


def test_a_product_with_one_adds_no_operation():
    x = e.argument(0)
    assert x * 1.0 is x


@pytest.mark.parametrize(("name", "count"), [("softplus", 1), ("exp", 2), ("where", 2)])
def test_an_unknown_map_or_a_wrong_arity_is_an_error(name, count):
    with pytest.raises(ValueError, match=name):
        e.call(name, *[1.0] * count)


@pytest.mark.parametrize("pairing", [Pairing(3, 8, 8), Pairing(8, 16, 8)])
def test_a_pairing_must_give_every_column_a_partner(pairing):
    with pytest.raises(ValueError, match="without its partner"):
        e.partner(e.argument(0), pairing)


def test_ordered_lists_a_shared_expression_once_and_before_its_readers():
    x = e.argument(0)
    square = x * x
    total = square + x
    assert e.ordered([total, square]) == [x, square, total]


def test_a_formula_is_plain_data_that_applies_to_other_inputs():
    formula = e.formula(e.call("tanh", e.argument(1)) * e.argument(0))
    assert formula == (Op("argument", (), (1,)), Op("tanh", (0,)), Op("argument", (), (0,)), Op("mul", (1, 2)))
    x, y = torch.randn(2, 3, 4, dtype=torch.float64)
    torch.testing.assert_close(evaluate(e.apply(formula, [e.tile(x), e.tile(y)])), y.tanh() * x)


def test_a_formula_captures_no_tensor():
    with pytest.raises(ValueError, match="no tensor"):
        e.formula(e.argument(0) * e.row(torch.ones(3)))

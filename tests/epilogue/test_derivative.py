"""Derived gradients against autograd's, through the reference in fp64."""

import pytest
import torch

from coda_inductor.epilogue import language as e
from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.derivative import gradients
from coda_inductor.epilogue.program import ARITY, Pairing

FP64 = torch.float64
COMPARISONS = ("lt", "le", "eq")


def evaluate(*values):
    return reference.evaluate(*build([e.store(value, FP64) for value in values]))


def assert_agrees_with_autograd(function, *inputs):
    upstream = torch.randn_like(inputs[0])
    tiles = [e.tile(x.requires_grad_()) for x in inputs]
    result = function(*tiles)
    expected = torch.autograd.grad(evaluate(result), inputs, upstream, materialize_grads=True)
    *got, _ = evaluate(*gradients(result, e.tile(upstream), tiles), e.tile(upstream))
    torch.testing.assert_close(got, list(expected), rtol=1e-12, atol=1e-13)


def randn(count):
    return [torch.randn(5, 12, dtype=FP64) for _ in range(count)]


@pytest.mark.parametrize("name", [name for name in ARITY if name not in (*COMPARISONS, "where")])
def test_every_map(name):
    inputs = [x.abs() + 0.1 if name in ("log", "log1p", "sqrt", "rsqrt") else x for x in randn(ARITY[name])]
    assert_agrees_with_autograd(lambda *args: e.call(name, *args), *inputs)


@pytest.mark.parametrize("name", ["abs", "maximum", "minimum"])
def test_kinks_and_ties(name):
    assert_agrees_with_autograd(lambda *args: e.call(name, *args), *(x.round() for x in randn(ARITY[name])))


@pytest.mark.parametrize("name", COMPARISONS)
def test_where_sends_the_gradient_down_one_branch(name):
    inputs = (x.round() for x in randn(2))
    assert_agrees_with_autograd(lambda x, y: e.call("where", e.call(name, x, y), x * y, y + 2), *inputs)


@pytest.mark.parametrize("pairing", [Pairing(3, 6, 6), Pairing(1, 4, 4), Pairing(2, 4, 6)])
def test_partner(pairing):
    assert_agrees_with_autograd(lambda x, cos, sin: x * cos + e.partner(x, pairing) * sin, *randn(3))


def test_group_sum():
    assert_agrees_with_autograd(lambda x, gain: x * e.call("rsqrt", e.group_sum(x * x, 4) + 1e-6) * gain, *randn(2))


def test_an_input_that_is_not_read_gets_zero():
    assert_agrees_with_autograd(lambda x, _: x * e.call("sigmoid", x), *randn(2))


def test_rounding_passes_the_gradient_through():
    x, upstream = randn(2)
    value = e.tile(x)
    [got] = evaluate(*gradients(value.round(torch.bfloat16) * 2, e.tile(upstream), [value]))
    assert torch.equal(got, upstream * 2)

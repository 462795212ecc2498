"""Elementwise operations of a graph, as expressions of the epilogue language.

Each is written so that its derived gradient is PyTorch's, at the kinks too.
"""

import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Node

from coda_inductor.epilogue.language import Expr, Value, argument, call, formula, lift
from coda_inductor.epilogue.program import UNARY, Formula
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, hint, is_number, is_tensor, number, same_shape, shape

_COMPARISONS = ("lt", "le", "gt", "ge")
_EXPONENTS = (-2, -1, -0.5, 0.5, 1, 2, 3, 4)
_COEFFICIENTS = {"softplus": "beta", "leaky_relu": "negative_slope", "elu": "alpha"}
"""Each multiplies a branch. Were it infinite, the zero gradient of a branch that is not taken would turn into NaN."""
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _relu(input: Expr) -> Expr:
    return call("where", call("le", input, 0.0), 0.0, input)


def _limit(x: Expr, low: Value | None, high: Value | None, test: str) -> Expr:
    if low is not None:
        x = call("where", call(test, x, low), low, x)
    return x if high is None else call("where", call(test, high, x), high, x)


def _hardtanh(input: Expr, min_val: float, max_val: float) -> Expr:
    return _limit(input, min_val, max_val, "le")


def _clamp(input: Expr, min: float | None, max: float | None) -> Expr:
    return _limit(input, min, max, "lt" if _clamp_passes_gradient_at_bound() else "le")


@functools.cache
def _clamp_passes_gradient_at_bound() -> bool:
    """PyTorch's versions disagree. A new thread is free of the caller's inference mode and fake tensors."""

    def probe() -> bool:
        x = torch.zeros((), requires_grad=True, device="cpu")
        return bool(torch.autograd.grad(x.clamp(min=0.0), x)[0])

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(probe).result()


def _gelu(input: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 * u), which costs an epilogue half as much.
        scale = 2 * math.sqrt(2 / math.pi)
        return input * call("sigmoid", input * (input * input * (0.044715 * scale) + scale))
    return input * call("ndtr", input)


def _add(input: Value, other: Value, alpha: float) -> Expr:
    """A GELU that is written out has ``1 + erf(u)``, which costs more than ``2 * ndtr(sqrt(2) * u)``."""
    for one, curve in ((input, other), (other, input)):
        if one == alpha == 1 and isinstance(curve, Expr) and curve.name == "erf":
            return call("ndtr", curve.args[0] * math.sqrt(2)) * 2.0
    return input + lift(other) * alpha


def _elu(input: Expr, alpha: float) -> Expr:
    # The branch that is not taken must stay finite, or its zero gradient turns into NaN.
    positive = call("lt", 0.0, input)
    return call("where", positive, input, alpha * call("expm1", call("where", positive, 0.0, input)))


def _softplus(input: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    linear = call("lt", threshold, input * beta)
    curve = call("log1p", call("exp", call("where", linear, 0.0, input * beta)))
    return call("where", linear, input, curve * (1 / beta))


def _power(input: Expr, exponent: float) -> Expr:
    if exponent in (0.5, -0.5):
        return call("sqrt" if exponent > 0 else "rsqrt", input)
    product = functools.reduce(Expr.__mul__, [input] * abs(int(exponent)))
    return product if exponent > 0 else 1.0 / product


def _hardsigmoid(input: Expr) -> Expr:
    return _hardtanh(input + 3.0, 0.0, 6.0) / 6.0


def _primitive(name: str) -> Callable[..., Expr]:
    def apply(**args: Value) -> Expr:
        return call(name, *args.values())

    return apply


_RULES: dict[str, Callable[..., Expr]] = {
    **{name: _primitive(name) for name in (*UNARY, "mul", "maximum", "minimum", "lt", "le")},
    "gt": lambda input, other: call("lt", other, input),
    "ge": lambda input, other: call("le", other, input),
    "add": _add,
    "sub": lambda input, other, alpha: input - lift(other) * alpha,
    "div": lambda input, other, rounding_mode: call("div", input, other),
    "where": lambda condition, input, other: call("where", condition, input, other),
    "reciprocal": lambda input: 1.0 / input,
    "silu": lambda input: input * call("sigmoid", input),
    "mish": lambda input: input * call("tanh", _softplus(input)),
    "relu6": lambda input: _hardtanh(input, 0.0, 6.0),
    "leaky_relu": lambda input, negative_slope: call("where", call("lt", 0.0, input), input, input * negative_slope),
    "selu": lambda input: _elu(input, _SELU_ALPHA) * _SELU_SCALE,
    "hardswish": lambda input: input * _hardsigmoid(input),
    "logsigmoid": lambda input: -_softplus(-input, threshold=40.0),
    "softsign": lambda input: input / (1.0 + call("abs", input)),
    "tanhshrink": lambda input: input - call("tanh", input),
    "relu": _relu,
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "clamp": _clamp,
    "pow": _power,
}


def is_elementwise(survey: Survey, node: Node, known: Mapping[Node, Any], broadcast: Container[Node] = ()) -> bool:
    """Whether we can express `node` from constants, `known` tensors of its shape, and any that are `broadcast`."""
    spelled = survey[node]
    if spelled.name not in _RULES and not survey.is_identity(node):
        return False
    if not (dtype(node).is_floating_point or spelled.name in _COMPARISONS):
        return False
    for parameter, value in spelled.args.items():
        if is_tensor(value):
            # A truth value can only choose, and a bound or an exponent is a constant.
            fits = (dtype(value) == torch.bool) == (parameter == "condition")
            if not (fits and parameter in ("input", "other", "condition")):
                return False
            if value not in broadcast and (value not in known or not same_shape(shape(value), shape(node))):
                return False
        elif not (value is None or isinstance(value, str) or is_number(value)):
            return False
    if spelled.name in _COEFFICIENTS and not math.isfinite(hint(spelled[_COEFFICIENTS[spelled.name]])):
        return False
    if spelled.name == "softplus":
        return number(spelled["beta"]) != 0
    return spelled.name != "pow" or (is_tensor(spelled.input) and number(spelled["exponent"]) in _EXPONENTS)


def express(survey: Survey, inputs: Iterable[Node], nodes: Iterable[Node]) -> Formula:
    """The last of `nodes` as a function of `inputs`. A node that is no arithmetic passes its input on."""
    values = {node: argument(i) for i, node in enumerate(inputs)}
    for node in nodes:
        spelled = survey[node]
        if spelled.name in _RULES:
            args = {name: _value(value, values) for name, value in spelled.args.items()}
            values[node] = _RULES[spelled.name](**args)
        else:
            values[node] = values[spelled.input]
    return formula(next(reversed(values.values())))


def _value(value: Any, values: Mapping[Node, Expr]) -> Any:
    if is_tensor(value):
        return values[value]
    return number(value) if is_number(value) else value


def differentiated(function: Formula) -> frozenset[int]:
    """The arguments that get a gradient. The others are only compared."""
    reached: list[frozenset[int]] = []
    for name, args, attrs in function:
        passing = () if name in _COMPARISONS else args
        reached.append(frozenset(attrs if name == "argument" else ()).union(*(reached[i] for i in passing)))
    return reached[-1]


def is_affine(survey: Survey, nodes: Iterable[Node]) -> bool:
    """Whether these elementwise nodes only scale and add, which is no activation."""
    return all(
        survey[node].name in ("add", "sub") or survey.is_scaling(node) or survey.is_identity(node) for node in nodes
    )

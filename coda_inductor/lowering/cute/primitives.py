"""The elementwise maps, on one fp32 register each. The approximate instructions are good to about two units of fp32."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from cutlass import Float32, cute

from coda_inductor.lowering.cute.dsl import ptx, select
from coda_inductor.lowering.plan import NORMAL_TAIL

LOG2_E = math.log2(math.e)


def _instruction(name: str) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        operands = ", ".join(f"${i}" for i in range(len(args) + 1))
        return ptx(f"{name}.f32 {operands};", [Float32], *args)[0]

    return apply


exp2 = _instruction("ex2.approx.ftz")
log2 = _instruction("lg2.approx")
absolute = _instruction("abs")
largest = _instruction("max")
"""Skips a NaN, unlike the map ``maximum``."""
_reciprocal = _instruction("rcp.approx.ftz")


def _tanh(x: Any) -> Any:
    """The hardware's own tanh has only 11 good bits, which a soft cap of 30 would turn into an error of 0.015."""
    square = x * x
    near_zero = x + x * square * (square * (square * (-17 / 315) + 2 / 15) - 1 / 3)
    return select(square < 0.04, near_zero, 1.0 - 2.0 * _reciprocal(exp2(x * (2 * LOG2_E)) + 1.0))


def _expm1(x: Any) -> Any:
    near_zero = x + x * x * (x * (x * (x * (x * (1 / 720) + 1 / 120) + 1 / 24) + 1 / 6) + 1 / 2)
    return select(absolute(x) < 0.25, near_zero, exp2(x * LOG2_E) - 1.0)


def _ndtr(x: Any) -> Any:
    size = absolute(x)
    tail = exp2(functools.reduce(lambda total, coefficient: size * total + coefficient, NORMAL_TAIL))
    return select(x < 0.0, tail, 1.0 - tail)


MAPS: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    "abs": absolute,
    "exp": lambda x: exp2(x * LOG2_E),
    "expm1": _expm1,
    "log": cute.math.log,
    "log1p": cute.math.log1p,
    "sqrt": _instruction("sqrt.approx"),
    "rsqrt": _instruction("rsqrt.approx"),
    "sigmoid": lambda x: _reciprocal(exp2(x * -LOG2_E) + 1.0),
    "tanh": _tanh,
    "erf": cute.math.erf,
    "ndtr": _ndtr,
    "sin": cute.math.sin,
    "cos": cute.math.cos,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _instruction("div.full"),
    "maximum": _instruction("max.NaN"),
    "minimum": _instruction("min.NaN"),
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "where": select,
}

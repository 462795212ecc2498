"""Formulas whose slope follows from their result, so that the backward needs no argument."""

import math
from typing import NamedTuple

import torch

from coda_inductor.epilogue.language import Expr
from coda_inductor.epilogue.program import Formula


class Scaling(NamedTuple):
    """``outer * curve(inner * x)``, where the curve is ``tanh``, ``sigmoid`` or none."""

    outer: float
    curve: str | None = None
    inner: float = 1.0

    def slope(self, result: Expr) -> Expr | float:
        """The derivative at the argument that gave `result`."""
        if self.curve is None:
            return self.outer
        y = result * (1 / self.outer)
        return (1.0 - y * y if self.curve == "tanh" else y - y * y) * (self.outer * self.inner)


def as_scaling(formula: Formula, dtype: torch.dtype) -> Scaling | None:
    """`formula` as a `Scaling`, if its result in `dtype` tells its slope as well as eager's own backward knows it."""
    values: list[Scaling | float | None] = []
    for name, args, attrs in formula:
        values.append(attrs[0] if name == "constant" else _scaled(name, [values[i] for i in args]))
    found = values[-1]
    if not isinstance(found, Scaling) or not 0 < abs(found.outer * found.inner) < math.inf:
        return None
    # A bound that `dtype` rounds would leave a slope where the curve is flat.
    steps = math.frexp(found.outer)[0] * 2 / torch.finfo(dtype).eps
    return found if found.curve is None or steps.is_integer() else None


def _scaled(name: str, args: list[Scaling | float | None]) -> Scaling | None:
    match name, args:
        case "argument", []:
            return Scaling(1.0)
        case "neg", [Scaling() as x]:
            return x._replace(outer=-x.outer)
        case "mul", [Scaling() as x, float(factor)] | [float(factor), Scaling() as x]:
            return x._replace(outer=x.outer * factor)
        case "div", [Scaling() as x, float(divisor)] if divisor:
            return x._replace(outer=x.outer / divisor)
        case "tanh" | "sigmoid", [Scaling(curve=None) as x]:
            return Scaling(1.0, name, x.outer)
    return None

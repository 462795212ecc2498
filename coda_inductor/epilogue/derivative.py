"""Reverse-mode derivatives of epilogue expressions, so that a map needs no hand-written backward."""

import math
from collections.abc import Callable, Sequence

from coda_inductor.epilogue.language import Expr, Value, call, lift, ordered

Rule = Callable[..., tuple[Expr | None, ...]]


def _only(condition: Expr, value: Value) -> Expr:
    return call("where", condition, value, 0.0)


def _unless_below(gradient: Expr, x: Expr, y: Expr) -> Expr:
    """The share of ``maximum(x, y)``'s gradient that `x` gets. As in PyTorch, a tie is split evenly."""
    return call("where", call("lt", x, y), 0.0, call("where", call("eq", x, y), gradient * 0.5, gradient))


# Each rule takes the result's gradient, the result and the arguments, and gives the arguments' gradients.
_RULES: dict[str, Rule] = {
    "neg": lambda g, out, x: (-g,),
    "abs": lambda g, out, x: (call("where", call("lt", x, 0.0), -g, _only(call("lt", 0.0, x), g)),),
    "exp": lambda g, out, x: (g * out,),
    "expm1": lambda g, out, x: (g * call("exp", x),),
    "log": lambda g, out, x: (g / x,),
    "log1p": lambda g, out, x: (g / (x + 1.0),),
    "sqrt": lambda g, out, x: (g * 0.5 / out,),
    "rsqrt": lambda g, out, x: (g * (out * out * out * -0.5),),
    "sigmoid": lambda g, out, x: (g * (out - out * out),),
    "tanh": lambda g, out, x: (g * (1.0 - out * out),),
    "erf": lambda g, out, x: (g * (call("exp", -(x * x)) * (2 / math.sqrt(math.pi))),),
    "ndtr": lambda g, out, x: (g * call("exp", x * x * -0.5 - math.log(2 * math.pi) / 2),),
    "sin": lambda g, out, x: (g * call("cos", x),),
    "cos": lambda g, out, x: (-g * call("sin", x),),
    "add": lambda g, out, x, y: (g, g),
    "sub": lambda g, out, x, y: (g, -g),
    "mul": lambda g, out, x, y: (g * y, g * x),
    "div": lambda g, out, x, y: (g / y, -g * out / y),
    "maximum": lambda g, out, x, y: (_unless_below(g, x, y), _unless_below(g, y, x)),
    "minimum": lambda g, out, x, y: (_unless_below(g, y, x), _unless_below(g, x, y)),
    "where": lambda g, out, c, x, y: (None, _only(c, g), call("where", c, 0.0, g)),
    "lookup": lambda g, out, index: (None,),
    "round": lambda g, out, x: (g,),
    "unpack": lambda g, out, bits: (None,),
    # Both are symmetric linear maps, so each is its own transpose.
    "partner": lambda g, out, x: (Expr("partner", (g,), out.attrs),),
    "group_sum": lambda g, out, x: (Expr("group_sum", (g,), out.attrs),),
}


def gradients(result: Expr, upstream: Expr, inputs: Sequence[Expr]) -> list[Expr]:
    """The gradient of each of `inputs`, element by element. The caller sums it for a row or column vector."""
    found = {result: upstream}
    for expr in reversed(ordered([result])):
        if expr not in found or not expr.args:
            continue
        for arg, share in zip(expr.args, _RULES[expr.name](found[expr], expr, *expr.args), strict=True):
            if share is not None:
                found[arg] = found[arg] + share if arg in found else share
    return [found.get(expr, lift(0.0)) for expr in inputs]

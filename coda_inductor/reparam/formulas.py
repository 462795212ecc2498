"""A formula of one argument, outside any kernel."""

import torch
from torch import Tensor

from coda_inductor.epilogue.program import Formula
from coda_inductor.epilogue.reference import rounded


def evaluate(formula: Formula | None, x: Tensor) -> Tensor:
    """`formula` at `x`, in the dtype of `x`. None is the identity."""
    values: list[Tensor] = []
    for name, args, attrs in formula or ():
        if name == "argument":
            values.append(x)
        elif name == "constant":
            values.append(x.new_full((), attrs[0], dtype=torch.promote_types(x.dtype, torch.float32)))
        elif name == "round":
            values.append(rounded(values[args[0]], getattr(torch, attrs[0])))
        else:
            values.append(getattr(torch, name)(*(values[i] for i in args)))
    return values[-1] if values else x


def is_scale(formula: Formula) -> bool:
    """Whether `formula` multiplies its argument by a constant other than zero, rounding aside."""
    constant = [op.name == "constant" and op.attrs[0] != 0 for op in formula]
    return all(
        constant[i]
        or name in ("argument", "neg", "round")
        or (name == "mul" and constant[args[0]])
        or (name in ("mul", "div") and constant[args[1]])
        for i, (name, args, _) in enumerate(formula)
    )

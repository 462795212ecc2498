"""A formula of one argument, outside any kernel."""

import torch
from torch import Tensor

from coda_inductor.epilogue.program import Formula


def evaluate(formula: Formula | None, x: Tensor) -> Tensor:
    """`formula` at `x`, in the dtype of `x`. None is the identity."""
    values: list[Tensor] = []
    for name, args, attrs in formula or ():
        if name == "argument":
            values.append(x)
        elif name == "constant":
            values.append(x.new_full((), attrs[0], dtype=torch.promote_types(x.dtype, torch.float32)))
        else:
            values.append(getattr(torch, name)(*(values[i] for i in args)))
    return values[-1] if values else x

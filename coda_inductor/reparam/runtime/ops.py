"""Two ops that Inductor cannot see through, which keep it from undoing what a region saves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coda_inductor.operators import define

# Were they held to exact strides, Inductor would compute an operand that the calls share once for each of them.
_ANY = torch.Tag.flexible_layout


@define(
    "(Tensor(a!) out, int start, Tensor a, Tensor b) -> ()",
    lambda out, start, a, b: None,
    flops=lambda out, start, a, b: 2 * a.shape[0] * b.numel(),
    strides=_ANY,
)
def matmul_into(out: Tensor, start: int, a: Tensor, b: Tensor) -> None:
    """Writes ``a @ b`` into the rows of `out` from `start`. As an op of its own, it costs no copy under Inductor."""
    torch.mm(a, b, out=out[start : start + a.shape[0]])


@define("(Tensor value, Tensor[] earlier) -> Tensor", lambda value, _: value.new_empty(value.shape), strides=_ANY)
def after(value: Tensor, earlier: Sequence[Tensor]) -> Tensor:
    """A copy of a small `value`, which exists only once all of `earlier` do. No scheduler can move its readers up."""
    return value.clone(memory_format=torch.contiguous_format)

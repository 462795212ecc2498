"""Two ops that Inductor cannot see through, which keep it from undoing what a region saves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coda_inductor import torch_private as private

_library = torch.library.Library("coda", "FRAGMENT")
# Were it held to exact strides, Inductor would compute an operand that the calls share once for each of them.
_library.define("matmul_into(Tensor(a!) out, int start, Tensor a, Tensor b) -> ()", tags=(torch.Tag.flexible_layout,))
_library.define("after(Tensor value, Tensor[] earlier) -> Tensor", tags=(torch.Tag.flexible_layout,))


def matmul_into(out: Tensor, start: int, a: Tensor, b: Tensor) -> None:
    """Writes ``a @ b`` into the rows of `out` from `start`. As an op of its own, it costs no copy under Inductor."""
    torch.ops.coda.matmul_into(out, start, a, b)


def after(value: Tensor, earlier: Sequence[Tensor | None]) -> Tensor:
    """A copy of a small `value`, which exists only once all of `earlier` do. No scheduler can move its readers up."""
    return torch.ops.coda.after(value, [tensor for tensor in earlier if tensor is not None])


def _after(value: Tensor, earlier: Sequence[Tensor]) -> Tensor:
    return value.clone(memory_format=torch.contiguous_format)


def _matmul_into(out: Tensor, start: int, a: Tensor, b: Tensor) -> None:
    torch.mm(a, b, out=out[start : start + a.shape[0]])


_library.impl("matmul_into", _matmul_into, "CompositeExplicitAutograd")
torch.library.register_fake("coda::matmul_into", lambda out, start, a, b: None, lib=_library)
_library.impl("after", _after, "CompositeExplicitAutograd")
torch.library.register_fake("coda::after", _after, lib=_library)


def call_directly() -> None:
    """Spares compiled graphs the dispatcher."""
    private.call_directly(torch.ops.coda.matmul_into.default, _matmul_into)
    private.call_directly(torch.ops.coda.after.default, _after)

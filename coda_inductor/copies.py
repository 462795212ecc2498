"""``coda::copy``: a clone that Inductor cannot remove, for a backward that must not see a later write."""

import torch
from torch import Tensor

_library = torch.library.Library("coda", "FRAGMENT")
_library.define("copy(Tensor value) -> Tensor", tags=(torch.Tag.needs_exact_strides,))


def copy(value: Tensor) -> Tensor:
    """With the same strides, whether they leave gaps or overlap."""
    span = value.numel() and 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    return value.as_strided((span,), (1,)).clone().as_strided(value.shape, value.stride()).detach()


_library.impl("copy", copy, "CompositeExplicitAutograd")
torch.library.register_fake("coda::copy", lambda x: x.new_empty_strided(x.shape, x.stride()), lib=_library)
torch.library.register_autograd("coda::copy", lambda _, gradient: gradient, lib=_library)

"""Makes the calls of a stack's layers alike, so that few graphs serve them all."""

from typing import Any

import torch
from torch import Tensor, nn

from coda_inductor import torch_private as private

Call = tuple[tuple[Any, ...], dict[str, Any]]


def replaced(call: Call, old: Any, new: Any) -> Call:
    args, kwargs = call
    return tuple(new if x is old else x for x in args), {name: new if x is old else x for name, x in kwargs.items()}


def tensors(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    inner = values.values() if isinstance(values, dict) else values if isinstance(values, tuple | list) else ()
    return [x for value in inner for x in tensors(value)]


def with_tracked_input(layer: nn.Module, call: Call) -> Call:
    """Behind a frozen embedding, the first layer's input alone takes no gradient. One that is dropped costs less.

    Under `no_grad` it alone may ask for one, through the hook that checkpointing puts on the embedding.
    """
    stream = next((x for x in (*call[0], *call[1].values()) if isinstance(x, Tensor)), None)
    if stream is None or not stream.is_floating_point() or stream.requires_grad == torch.is_grad_enabled():
        return call
    if stream.requires_grad:
        return replaced(call, stream, stream.detach())
    trains = any(parameter.requires_grad for parameter in layer.parameters())
    return replaced(call, stream, _Tracked.apply(stream, torch.empty(0, requires_grad=True))) if trains else call


class _Tracked(torch.autograd.Function):
    """Not a leaf, which would keep its gradient and refuse a write in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def mark_tokens(call: Call) -> None:
    """The first tensor has a row for each token. Axes of those sizes are compiled for any size, from the start."""
    found = tensors(call)
    sizes = set(found[0].shape[:-1]) - {0, 1} if found else set()
    for x in found:
        is_mask = x is not found[0] and x.dim() == 4 and x.shape[2] in (1, x.shape[3])
        features = x.is_floating_point() and not is_mask
        private.expect_other_sizes(x, [i for i, size in enumerate(x.shape[: x.dim() - features]) if size in sizes])

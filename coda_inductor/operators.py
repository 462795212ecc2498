"""How the ops in ``torch.ops.coda`` are defined, and those that several folders need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from coda_inductor import torch_private as private

_Function = TypeVar("_Function", bound=Callable[..., Any])

NESTED_BLOCK = 256
"""How many scales of a 4-bit weight share one of their own, under double quantisation."""

_library = torch.library.Library("coda", "FRAGMENT")
_defined: list[tuple[Any, Callable[..., Any], bool]] = []


def define(
    schema: str,
    fake: Callable[..., Any],
    *,
    flops: Callable[..., Any] | None = None,
    strides: torch.Tag = torch.Tag.needs_exact_strides,
    random: bool = False,
    checked: bool = True,
) -> Callable[[_Function], _Function]:
    """Makes a module-level function the op of its name. `fake` and `flops` take the op's arguments.

    A checkpoint runs a `random` one again from the same state of the generator. Unless it is `checked`, compiled
    graphs do not assert its results' layouts at each call.
    """

    def register(function: Any) -> Any:
        name = function.__name__
        _library.define(name + schema, tags=(strides, *[torch.Tag.nondeterministic_seeded] * random))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"coda::{name}", fake, lib=_library)
        op = getattr(torch.ops.coda, name)
        if flops is not None:
            register_flop_formula(op, get_raw=True)(lambda *arguments, out_val: flops(*arguments))

        @functools.wraps(function)
        def direct(*arguments: Any) -> Any:
            return (op.default if private.dispatch_modes() else function)(*arguments)

        _defined.append((op.default, direct, checked))
        return direct

    return register


def call_directly() -> None:
    """Compiled graphs import and call the functions, unless a mode such as the FLOP counter must see the op.

    The dispatcher takes longer than all the rest of a launch, and a graph that is loaded from a file finds its ops.
    """
    for op, function, checked in _defined:
        private.call_directly(op, function, checked=checked)


@define("(Tensor value) -> Tensor", lambda value: value.new_empty_strided(value.shape, value.stride()))
def copy(value: Tensor) -> Tensor:
    """A clone with the same strides, which Inductor cannot remove: for a backward that must not see a later write."""
    span = value.numel() and 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    return value.as_strided((span,), (1,)).clone().as_strided(value.shape, value.stride()).detach()


torch.library.register_autograd("coda::copy", lambda _, gradient: gradient, lib=_library)


@define(
    "(Tensor packed, int[] shape, Tensor scales, int block, str kind, Tensor[] nested, ScalarType dtype) -> Tensor",
    lambda packed, shape, scales, block, kind, nested, dtype: packed.new_empty(shape, dtype=dtype),
)
def dequantise(
    packed: Tensor, shape: Sequence[int], scales: Tensor, block: int, kind: str, nested: Sequence[Tensor], dtype: Any
) -> Tensor:
    """bitsandbytes' unpacking. Under double quantisation, `nested` are the quantised scales, their code and offset."""
    ops = torch.ops.bitsandbytes
    if nested:
        scales = ops.dequantize_blockwise.default(nested[0], scales, nested[1], NESTED_BLOCK, torch.float32) + nested[2]
    return ops.dequantize_4bit.default(packed, scales, block, kind, shape, dtype).view(shape)


DEQUANTISE = torch.ops.coda.dequantise.default

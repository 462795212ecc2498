"""A tensor whose values are computed when they are first read, unless it is too late for that."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_inductor import torch_private as private

_REMEDY = "Read them before that, such as with `.detach()`, or use coda.logits='stored'."
_EXPIRED = f"These lazy logits were not read before their backward began, and are gone. {_REMEDY}"
_CHANGED = f"These lazy logits were not read before their weights or their input changed. {_REMEDY}"

_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad_fn", "is_leaf", "output_nr", "itemsize"),
    *("nbytes", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized"),
)
_METHODS = (
    "size",
    "dim",
    "numel",
    "__len__",
    "stride",
    "is_contiguous",
    "is_floating_point",
    "is_complex",
    "get_device",
)
_NO_READ = {*(getattr(Tensor, x).__get__ for x in _PROPERTIES), *(getattr(Tensor, x) for x in _METHODS)}
_NO_READ |= {torch.is_floating_point, torch.numel, Tensor.element_size}


class Promise:
    """A function of some operands, as they are now. It expires with the backward of any of the `results`."""

    def __init__(
        self, function: Callable[[Sequence[Tensor]], Tensor], operands: Sequence[Tensor], results: Any
    ) -> None:
        self._function, self._value = function, list[Tensor]()
        self._operands = [(x.detach(), _checksum(x)) for x in operands]
        self.casts: list[weakref.ref[LazyLogits]] = []
        expire = weakref.WeakMethod(self._expire)
        for node in {x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn is not None}:
            node.register_prehook(lambda _: (method := expire()) and method())

    def value(self) -> Tensor:
        if not self._value:
            if not self._operands:
                raise RuntimeError(_EXPIRED)
            # A count of writes would not do: a fused optimizer and `.data` leave it alone.
            if not all(x.untyped_storage().nbytes() and _checksum(x) == before for x, before in self._operands):
                raise RuntimeError(_CHANGED)
            self._value, self._operands = [self._function([x for x, _ in self._operands])], []
        return self._value[0]

    def _expire(self) -> None:
        """A cast that somebody still holds was meant as a read."""
        if any(cast() is not None for cast in self.casts):
            self.value()
        self._operands = []


def _checksum(x: Tensor) -> Tensor:
    data = x.detach().reshape(-1).view(torch.uint8)
    return (data if len(data) % 8 or data.storage_offset() % 8 else data.view(torch.int64)).sum()


class LazyLogits(Tensor):
    """Any operation gets a plain tensor in its place. Only `float`, which accelerate calls on all results, waits."""

    _promise: Promise
    _plain: Tensor | None
    _computed: Tensor | None

    def __new__(cls, promise: Promise, like: Tensor, dtype: torch.dtype) -> LazyLogits:
        self = private.wrapper_of(cls, like, dtype)
        self._promise, self._plain, self._computed = promise, None, None
        return self

    def _read(self) -> Tensor:
        """With no history."""
        if self._computed is None:
            with torch.inference_mode(False), torch.no_grad():
                self._computed = self._promise.value().view(self.shape).to(self.dtype)
        return self._computed

    def _with_history(self) -> Tensor:
        if self._plain is None:
            with torch.inference_mode(False), torch.enable_grad():
                self._plain = _Through.apply(self, (self._read().data,))
        return self._plain

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self = args[0] if args else None
        if isinstance(self, cls) and self._plain is None and not kwargs:
            if function in _NO_READ:
                with private.without_overrides():
                    return function(*args)
            if function is Tensor.float:
                cast = self if self.dtype == torch.float32 else cls(self._promise, self, torch.float32)
                self._promise.casts.append(weakref.ref(cast))
                return self if cast is self else _Through.apply(self, (cast,))
        args, kwargs = _unwrapped((args, kwargs or {}), cls._with_history)
        return function(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For an extension's operator that has gone around the above."""
        args, kwargs = _unwrapped((args, kwargs or {}), cls._read)
        return op(*args, **kwargs)


def _unwrapped(arguments: Any, read: Callable[[LazyLogits], Tensor]) -> Any:
    return private.map_leaves(lambda x: read(x) if isinstance(x, LazyLogits) else x, arguments)


class _Through(torch.autograd.Function):
    """Gives the values of `logits` in another tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, other: tuple[Tensor]) -> Tensor:
        return other[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

"""Gives a model's parts a `forward` of their own. Hooks, DDP and FSDP2 stay outside it, and no key changes."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from coda_inductor import torch_private as private
from coda_inductor.attention import shared
from coda_inductor.backend import backend
from coda_inductor.findings import KINDS
from coda_inductor.layerwise import arguments, cache
from coda_inductor.layerwise.structure import Stack, parts
from coda_inductor.options import NAMES, split

_Model = TypeVar("_Model", bound=nn.Module)
_EARLIER = "_forward_before_coda"
"""Where a module keeps a `forward` that was set on it before ours, or None. A copy of the module then has its own."""
_running_heads: list[None] = []


def compile(
    model: _Model, *, mode: str | None = None, dynamic: bool | None = None, fullgraph: bool = False, **options: Any
) -> _Model:
    """Compiles `model` in place: its repeated layers once, whatever the depth, and its head with its loss.

    `options` are those of the backend without their prefix, such as ``padding="skip"``. Unless `dynamic` is given, the
    layers are compiled for any number of tokens from the start. `fullgraph` applies to the layers.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"coda_inductor.compile takes a torch.nn.Module, not {type(model).__name__}.")
    if unknown := [name for name in options if f"coda.{name}" not in NAMES]:
        valid = ", ".join([*(name.removeprefix("coda.") for name in NAMES), "mode", "dynamic", "fullgraph"])
        raise TypeError(f"coda_inductor.compile has no option {unknown[0]!r}. The valid ones are {valid}.")
    settings = {f"coda.{name}": value for name, value in options.items()}
    split(settings)
    private.inductor_settings(mode, {})
    found = parts(model)

    def compiled(name: str, whole: bool, stack: Stack | None = None, **own: str) -> Callable[..., Any]:
        given = settings | {f"coda.{name}": value for name, value in own.items()}
        chosen = _Configured(backend, mode=mode, options=given, uniform=stack and stack.is_uniform)
        return torch.compile(_entry(name), backend=chosen, dynamic=dynamic, fullgraph=whole)

    for stack in found.stacks:
        name = type(stack.layers[0]).__name__
        layers = _Layers(compiled(name, fullgraph, stack), marks=dynamic is None)
        for layer in stack.layers:
            _install(layer, functools.partial(layers.run, layer is stack.layers[0]))
    for norm in found.norms:
        alone = compiled(type(norm).__name__, False, disable=",".join(KINDS))
        _install(norm, functools.partial(_run_norm, alone, dynamic is None))
    if found.head is not None:
        head = compiled("head", False, padding="exact") if found.stacks else compiled("head", fullgraph)
        _install(found.head, functools.partial(_run_head, head))
    for body in found.bodies:
        _install(body, _run_body, breaks_the_head=True)
    return model


class _Configured(functools.partial[Any]):
    """The backend with one part's settings. ``torch.compiler.reset()`` looks for `reset` on it."""

    def reset(self) -> None:
        backend.reset()


def _plain(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    earlier = getattr(module, _EARLIER)
    return type(module).forward(module, *args, **kwargs) if earlier is None else earlier(*args, **kwargs)


def _entry(name: str) -> Callable[..., Any]:
    """Dynamo keeps graphs and their count by code, so each part gets a code of its own."""
    return types.FunctionType(_plain.__code__.replace(co_name=f"forward_of_{name}"), globals())


def _install(module: nn.Module, run: Callable[..., Any], *, breaks_the_head: bool = False) -> None:
    """Where another compilation traces the model, such as that of `generate`, it sees the plain forward."""
    outside = torch.compiler.disable(run)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not (breaks_the_head and _running_heads):
            return _plain(self, args, kwargs)
        return outside(self, args, kwargs)

    private.never_compile_alone(forward)
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.signature(module.forward)
    forward.__signature__ = signature.replace(parameters=[own, *signature.parameters.values()])  # type: ignore[attr-defined]
    earlier = vars(module).get("forward")
    if getattr(earlier, "__code__", None) is not forward.__code__:  # A second call replaces the first.
        vars(module)[_EARLIER] = earlier
    module.forward = types.MethodType(forward, module)


class _Layers:
    """What the layers of one stack share. Copies of the model share it too, and so share the graphs."""

    def __init__(self, compiled: Callable[..., Any], *, marks: bool) -> None:
        self._compiled, self._marks = compiled, marks
        self._masks = shared.Masks()
        self._fresh: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By `id`, the caches that were empty when the first layer last met them. Each thread may have its own."""

    def run(self, first: bool, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = cache.among((*args, *kwargs.values()))
        if first and not private.is_in_backward():
            self._masks.clear()
            self._fresh.pop(id(given), None)
            if cache.grows_from_nothing(given):
                self._fresh[id(given)] = given
        fresh = id(given) in self._fresh
        if given is not None and not fresh and not torch.is_grad_enabled():
            return _plain(layer, args, kwargs)  # Decoding waits for the host, so a graph for each layer gains little.
        call = arguments.with_tracked_input(layer, (args, kwargs))
        stand_in = cache.Deferring(given) if fresh else None
        call = call if stand_in is None else arguments.replaced(call, given, stand_in)
        if self._marks:
            arguments.mark_tokens(call)
        with private.compiling_a_part(), shared.through(self._masks):
            result = self._compiled(layer, *call)
        if stand_in is None:
            return result
        stand_in.settled()
        return tuple(given if x is stand_in else x for x in result) if type(result) is tuple else result


def _run_norm(compiled: Callable[..., Any], marks: bool, norm: nn.Module, *call: Any) -> Any:
    if not torch.is_grad_enabled() and any(x.shape[-2:-1] == (1,) for x in arguments.tensors(call)):
        return _plain(norm, *call)
    if marks:
        arguments.mark_tokens(call)
    with private.compiling_a_part():
        return compiled(norm, *call)


def _run_head(compiled: Callable[..., Any], head: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if cache.among((*args, *kwargs.values())) is not None and not torch.is_grad_enabled():
        return _plain(head, args, kwargs)
    _running_heads.append(None)
    try:
        with private.compiling_a_part(head=True):
            return compiled(head, args, kwargs)
    finally:
        _running_heads.pop()


def _run_body(body: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _plain(body, args, kwargs)

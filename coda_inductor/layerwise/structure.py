"""The parts of a model, told by how its modules nest and never by their names."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Stack(NamedTuple):
    layers: list[nn.Module]
    callers: list[nn.Module]
    """The modules around it that have a forward, outermost first. The last one runs the loop."""

    @property
    def is_uniform(self) -> bool:
        """Whether all layers are built alike. Whatever wraps a matrix, such as an adapter, does not count."""
        return len({_outline(layer) for layer in self.layers}) == 1


class Parts(NamedTuple):
    stacks: list[Stack]
    norms: list[nn.Module]
    """Hand-written ones beside a stack, which take eager many passes."""
    head: nn.Module | None
    """The module whose forward calls the `bodies`, and then applies matrices of its own."""
    bodies: list[nn.Module]
    """All between the head and a stack, since the head may pass over some."""


def parts(model: nn.Module) -> Parts:
    stacks = list(_stacks(model, []))
    if not stacks:
        return Parts([], [], model, [])
    around = {caller for stack in stacks for caller in stack.callers}
    loops = {stack.callers[-1] for stack in stacks if stack.callers}
    layers = {layer for stack in stacks for layer in stack.layers}
    norms = [child for loop in loops for child in _called(loop) if _is_norm(child)]
    for caller in (caller for stack in stacks for caller in stack.callers if caller not in loops):
        if any(child not in around and child not in layers and _has_matrix(child) for child in _called(caller)):
            return Parts(stacks, norms, caller, [x for x in caller.modules() if x in around and x is not caller])
    return Parts(stacks, norms, None, [])


def _stacks(module: nn.Module, callers: list[nn.Module]) -> Iterator[Stack]:
    """The outermost containers of several layers of one class, or else of a single layer."""
    callers = callers if isinstance(module, nn.ModuleList | nn.ModuleDict) else [*callers, module]
    layers = [x for x in module.children() if _is_layer(x)] if isinstance(module, _CONTAINERS) else []
    repeated = max(Counter(map(type, layers)).values(), default=0) > 1
    inner = [] if repeated else [stack for child in module.children() for stack in _stacks(child, callers)]
    if layers and not inner and (repeated or isinstance(module, nn.ModuleList)):
        inner = [Stack(layers, callers)]
    return iter(inner)


def _is_layer(module: nn.Module) -> bool:
    is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_called and not hasattr(module, "weight") and any(map(_has_matrix, module.children()))


def _called(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _called(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in module.parameters())


def _is_norm(module: nn.Module) -> bool:
    ranks = {parameter.dim() for parameter in module.parameters()}
    return ranks == {1} and not type(module).__module__.startswith("torch.") and not list(module.buffers())


def _outline(module: nn.Module) -> tuple[object, ...]:
    return () if hasattr(module, "weight") else (type(module), *map(_outline, module.children()))

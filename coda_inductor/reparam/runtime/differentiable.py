"""The one `autograd.Function`, which gives a region's `forward` and `backward` to autograd."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.lowering.plan import in_rows
from coda_inductor.operands import precise
from coda_inductor.reparam.runtime.runner import Runner


class Gradients:
    """Which tensors need a gradient, and what each has been given so far."""

    def __init__(self, wanted: Iterable[Tensor]) -> None:
        self._wanted = {id(tensor): tensor for tensor in wanted}
        self._given: dict[int, Tensor] = {}

    def wants(self, *operands: Any) -> bool:
        """Whether any tensor in `operands` needs one."""
        return any(id(leaf) in self._wanted for leaf in tree.leaves(operands))

    def add(self, tensor: Tensor | None, gradient: Tensor | None) -> None:
        if gradient is None or not self.wants(tensor):
            return
        earlier = self.take(tensor)
        self._given[id(tensor)] = gradient if earlier is None else precise(earlier) + gradient

    def take(self, tensor: Tensor | None) -> Tensor | None:
        return self._given.pop(id(tensor), None)


class Forward(NamedTuple):
    outputs: Any
    differentiable: tuple[Tensor | None, ...]
    """The outputs that take a gradient."""
    saved: Any = None
    """What `backward` reads, besides the region's own operands."""
    addend: Tensor | None = None
    """An operand that is only added, so the graph may overwrite it. `backward` gets an empty stand-in."""


class Differentiable(Protocol):
    def forward(self, runner: Runner, gradients: Gradients) -> Forward: ...

    def backward(self, runner: Runner, gradients: Gradients, saved: Any, upstream: Any) -> None:
        """`upstream` is the outputs' tree, with each one's gradient or None in its place. Rows are contiguous."""


def differentiate(runner: Runner, region: Differentiable) -> Any:
    """The outputs of `region.forward`, attached to `region.backward`."""
    inputs = tree.tensors(region)
    # Inside `forward` the grad mode is always off, and `needs_input_grad` ignores it.
    call = _Call(runner, _hollow(region, inputs), [torch.is_grad_enabled() and t.requires_grad for t in inputs])
    outputs = _Function.apply(call, *inputs)
    return _fill(call.outputs, outputs)


class _Position(NamedTuple):
    among: int


def _hollow(operands: Any, tensors: list[Tensor]) -> Any:
    positions = {id(tensor): _Position(i) for i, tensor in enumerate(tensors)}
    return tree.replace(operands, Tensor, lambda tensor: positions[id(tensor)])


def _fill(hollow: Any, values: Any) -> Any:
    return tree.replace(hollow, _Position, lambda position: values[position.among])


class _Call:
    """All that is not a tensor."""

    def __init__(self, runner: Runner, region: Any, wanted: list[bool]) -> None:
        self.runner, self.region, self.wanted = runner, region, wanted
        self.outputs: Any = None
        self.saved: Any = None

    def gradients(self, inputs: Iterable[Tensor]) -> Gradients:
        return Gradients(tensor for tensor, wanted in zip(inputs, self.wanted, strict=True) if wanted)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        region = _fill(call.region, inputs)
        result = region.forward(call.runner, call.gradients(inputs))
        outputs, saved = tree.tensors(result.outputs), tree.tensors((inputs, result.saved))
        call.outputs, call.saved = _hollow(result.outputs, outputs), _hollow(result.saved, saved)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t in outputs if not any(t is d for d in result.differentiable)))
        if any(call.wanted):
            has_one_use = sum(t is result.addend for t in tree.find(region, Tensor)) == 1
            ctx.save_for_backward(*(t.new_empty(0) if has_one_use and t is result.addend else t for t in saved))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        inputs = saved[: len(call.wanted)]
        gradients = call.gradients(inputs)
        with torch.no_grad(), private.without_autocast():
            upstream = _fill(call.outputs, [None if g is None else in_rows(g) for g in incoming])
            runner = call.runner.where_nonzero(tree.tensors(upstream))  # A row's gradients are linear in its own.
            _fill(call.region, saved).backward(runner, gradients, _fill(call.saved, saved), upstream)
            return None, *(None if (g := gradients.take(t)) is None else g.to(t.dtype) for t in inputs)

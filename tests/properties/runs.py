"""Runs a block forward and backward, and compares two runs."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from extension import quietly_lower
from routed import grouped_mm
from torch.utils.checkpoint import checkpoint


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Caller(NamedTuple):
    """What happens around the block."""

    rows: int = 2
    length: int = 8
    dynamic: bool = False
    """If so, there is a second call, with other sizes and numbers."""
    frozen: frozenset = frozenset()
    unused: int | None = None
    """A result that gets no gradient."""
    overwritten: int | None = None
    """A result that is written to before the backward."""
    tracked: bool = False
    """Whether autograd records that write."""
    dtype: torch.dtype = torch.float64
    padded: bool = False
    """Whether it reads no result at the mask's padded positions."""
    sparse: bool = False
    """Whether only the first sequence gets a gradient, where results have one row for each token."""


def define(source):
    scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "Reversed": Reversed, "doubled": lambda x: x * 2}
    scope |= {"quietly_lower": quietly_lower, "grouped_mm": grouped_mm}
    exec(source, scope)
    return scope["block"]


def arguments(block, caller, call=0):
    random = torch.Generator().manual_seed(call)
    sizes = {"rows": caller.rows + call, "length": caller.length + 2 * call}

    def make(name, role, shape):
        shape = [sizes.get(size, size) for size in shape]
        if role == "labels":
            return torch.randint(8, shape, generator=random)
        if role == "mask":  # causal, and the first sequence is padded
            mask = torch.ones(shape, dtype=torch.bool).tril()
            mask[0, :, :, -2:] = False
            return mask
        if role == "complex":
            return torch.randn(shape, generator=random, dtype=torch.promote_types(caller.dtype, torch.complex64))
        values = (torch.randn(shape, generator=random, dtype=torch.float64) * 0.5).to(caller.dtype)
        return values.requires_grad_(role != "table" and name not in caller.frozen)

    inputs = block.inputs.items()
    return {name: make(name, *kind) if isinstance(kind, tuple) else kind * (1 + call) for name, kind in inputs}


def values(block, caller):
    """Every variable of one eager call."""
    return define(str(block).rpartition("return")[0] + "return locals()")(**arguments(block, caller))


def run(block, caller, backend=None):
    """Each call's results, inputs afterwards, and gradients, by name."""
    torch.compiler.reset()
    function = define(str(block))
    if backend is not None:
        function = torch.compile(function, backend=backend, dynamic=caller.dynamic)
    seen = {}
    for call in range(1 + caller.dynamic):
        inputs, random = arguments(block, caller, call), torch.Generator().manual_seed(1)
        torch.manual_seed(call)
        results = list(function(*inputs.values()))
        if caller.overwritten is not None:
            with torch.set_grad_enabled(caller.tracked):
                results[caller.overwritten].mul_(3)
        losses = []
        for i, result in enumerate(results):
            by_token = result.shape[:2] == (caller.rows + call, caller.length + 2 * call)
            if caller.padded and by_token:
                results[i] = result = result.clone()
                result[0, -2:] = 0
            seen[call, "result", i] = result.detach().clone()
            seen[call, "requires_grad", i] = torch.tensor(result.requires_grad)
            weights = torch.randn(result.shape, generator=random, dtype=torch.float64)
            if caller.sparse and by_token:
                weights[1:] = 0
            losses += [(result * weights).real.sum()] if result.requires_grad and i != caller.unused else []
        if losses:
            sum(losses).backward()
        seen |= {(call, "result afterwards", i): result.detach() for i, result in enumerate(results)}
        for name, x in inputs.items():
            if isinstance(x, torch.Tensor):
                seen[call, "input", name] = x.detach()
                seen[call, "gradient", name] = torch.zeros_like(x) if x.grad is None else x.grad
    return seen


def largest(run):
    """NaN counts as infinite."""
    sizes = [x.abs().max().item() for x in run.values() if x.numel() and (x.is_floating_point() or x.is_complex())]
    return max(math.inf if math.isnan(size) else size for size in sizes)


def assert_equal(found, expected):
    """To the rounding of fp64. A gradient that cancels to zero keeps the rounding of its terms, hence the one scale."""
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11 * max(largest(expected), 1))

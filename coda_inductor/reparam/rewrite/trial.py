"""Runs a site forward and backward on fake tensors, which shows its launches and whether any kernel refuses."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.findings import Refusal
from coda_inductor.graph.codes import SIZE
from coda_inductor.graph.nodes import example
from coda_inductor.lowering.choice import Target, require
from coda_inductor.lowering.plan import FEW_ROWS
from coda_inductor.lowering.run import Launch, recording
from coda_inductor.reparam.regions.protocol import Returned
from coda_inductor.reparam.rewrite import call, precision
from coda_inductor.reparam.rewrite.candidates import Candidate

_LEAST_WORK = 2**33
"""Rows times the width squared. Below it, a layer's backward waits for the host, to which a search only adds."""


class Trial(NamedTuple):
    target: Target
    returned: Returned
    forward: tuple[Launch, ...]
    backward: tuple[Launch, ...]
    not_fp8: Refusal | None = None
    """Why it is not in FP8, if that was asked for."""


class Trials:
    """Sites that differ only in which nodes they read share one trial, so a model costs as many as one layer."""

    def __init__(self, target: Target | str, *, search: bool, skips: bool, asked: bool, fp8: bool) -> None:
        """`target` is one for every candidate, or the value of ``coda.kernels`` to use on each site's own device.

        If an option has `asked` for rows to be skipped, they are at any size.
        """
        self._target, self._search, self._skips, self._asked, self.fp8 = target, search, skips, asked, fp8
        self.too_small = False
        """Whether a site that trains has kept all its rows for being small."""
        self.targets: set[Target] = set()
        self._known: dict[str, Trial | Refusal] = {}

    def of(self, candidate: Candidate) -> Trial:
        """Raises the `Refusal` of a kernel that should not run the candidate."""
        x = example(candidate.region.input.x)
        target = Target.on(x.device, self._target) if isinstance(self._target, str) else self._target
        trains = any(example(output).requires_grad for output in candidate.outputs)
        skips = self._skips and (target.has_kernels or x.device.type == "cpu")  # The reference would sync a GPU.
        if skips and target.kernels == "auto" and target.capability and not (self._asked or repays_a_search(*x.shape)):
            skips, self.too_small = False, self.too_small or trains
        times = not torch.are_deterministic_algorithms_enabled()
        target = target._replace(search=self._search and times, races=self._target == "auto" and times, skips=skips)
        target = target._replace(rows=None if trains else _decoded_rows(x))
        if not self.fp8:
            return self._on(target, candidate, trains)
        require(target._replace(fp8=True))
        try:
            precision.check(candidate, target, trains)
            return self._on(target._replace(fp8=True), candidate, trains)
        except Refusal as refusal:
            return self._on(target, candidate, trains)._replace(not_fp8=refusal)

    def _on(self, target: Target, candidate: Candidate, trains: bool) -> Trial:
        self.targets.add(target)
        x, nodes = example(candidate.region.input.x), dict[Node, int]()
        signature = tree.replace(candidate.region, Node, lambda n: (nodes.setdefault(n, len(nodes)), _kind(example(n))))
        key = repr((trains, target.fp8, signature))
        if key not in self._known:
            try:
                with private.faking(x), torch.set_grad_enabled(trains):
                    self._known[key] = self._run(candidate, list(nodes), target)
            except Refusal as refusal:
                self._known[key] = refusal
            except GuardOnDataDependentSymNode:
                self._known[key] = Refusal(SIZE, f"the input has the shape {tuple(x.shape)}")
        if isinstance(known := self._known[key], Refusal):
            raise Refusal(known.code, known.reason)
        return known

    def _run(self, candidate: Candidate, nodes: list[Node], target: Target) -> Trial:
        values = {node: _leaf(example(node)) for node in nodes}
        with recording() as forward:
            returned = call.apply(tree.replace(candidate.region, Node, values.__getitem__), target)
        outputs = [tensor for tensor in tree.tensors(returned) if tensor.requires_grad]
        inputs = [tensor for tensor in tree.tensors(tuple(values.values())) if tensor.requires_grad]
        with recording() as backward:
            if outputs:
                torch.autograd.grad(
                    outputs, inputs, [torch.empty_like(output) for output in outputs], allow_unused=True
                )
        return Trial(target, returned, tuple(forward), tuple(backward))


def repays_a_search(*sizes: Any) -> bool:
    """For live blocks, by the shape of a site's input. A symbolic size may be any."""
    work = math.prod(sizes) * sizes[-1]
    return not isinstance(work, int) or work >= _LEAST_WORK


def _decoded_rows(x: Tensor) -> int | None:
    """A batch of single tokens stays small when its size changes. A sequence need not."""
    if x.dim() != 3 or not isinstance(x.shape[0], torch.SymInt) or private.simplified(x.shape[1]) != 1:
        return None
    hint = private.number_hint(x.shape[0])
    return FEW_ROWS if hint is not None and hint <= FEW_ROWS else None


def _kind(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return type(value).__name__ if isinstance(value, torch.SymFloat) else value
    return value.shape, value.stride(), value.dtype, value.device, value.requires_grad


def _leaf(value: Any) -> Any:
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value

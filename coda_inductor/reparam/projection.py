"""Linear layers side by side on the same rows, such as q, k and v."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from coda_inductor.epilogue.language import Expr, store
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam import norm as norms
from coda_inductor.reparam import result_norm
from coda_inductor.reparam.branches import Branch, NormedRope, Rope, Shares
from coda_inductor.reparam.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.launch import Results, launch
from coda_inductor.reparam.linear import Backward, Slope, lows, project, reread, with_lows
from coda_inductor.reparam.operands import Input, Layout, Returned
from coda_inductor.reparam.preparation import Preparation
from coda_inductor.reparam.result_norm import Measured


class Projection(NamedTuple):
    """norm(h) W^T = r * ((h * gain) W^T), then each branch's rotation or map in the same epilogue

    Backward: sum(n * dn) = sum(z * dz) in each row, so the norm's gradient is an epilogue of the GEMM that makes dn.
    The GEMM reads h * gain rounded once, and r scales its fp32 accumulator.
    """

    source: Input
    branches: tuple[Branch, ...]
    layouts: tuple[Layout, ...]
    """One for each result of each branch."""
    passed: Layout | None
    """Given if the input is to be handed on."""
    late: bool
    """Whether the backward leaves the branches' results alone, and takes the norm's row sums after its GEMM."""

    def apply(self, target: Target) -> Returned:
        prepare = Preparation(self)
        source = prepare.input(self.source, self.branches[0].linears[0].dtype)
        region = self._replace(source=source, branches=tuple(branch.prepared(prepare) for branch in self.branches))
        ys, passed = differentiate(target, region)
        pairs = zip(self.branches, ys, strict=True)
        results = [one for branch, y in pairs for one in (branch.separated(y) if isinstance(branch, Rope) else (y,))]
        values = tuple(layout.restore(result) for layout, result in zip(self.layouts, results, strict=True))
        return Returned(values, self.passed and self.passed.restore(passed))

    def forward(self, target: Target, gradients: Gradients) -> Forward:
        source = norms.hinted(self.source, self.branches[0].linears[0].dtype)
        trained = [gradients.wants(source.x, source.norm, branch) for branch in self.branches]
        low = lows(source, self.branches)
        ys, zs = zip(*evaluate(target, source, with_lows(self.branches, low), trained), strict=True)
        early = Backward.reads_results(source, gradients, self.late)
        kept = tuple(y if early and not branch.reads_z else None for branch, y in zip(self.branches, ys, strict=True))
        passed = source.x if self.passed else None
        differentiable = (passed, *(y for y, wanted in zip(ys, trained, strict=True) if wanted))
        saved = (norms.statistics(source), kept, zs, low)
        return Forward((ys, passed), differentiable, saved, reread(source, gradients, self.branches))

    def backward(self, target: Target, gradients: Gradients, saved: Any, upstream: Any) -> None:
        (hints, ys, zs, low), (dys, d_passed) = saved, upstream
        gradients.add(self.source.x, d_passed)
        backward = Backward(target, self.source._replace(hints=hints), gradients, late=self.late)
        parts: list[list[Slope]] = []
        wanted: list[Shares] = []
        for branch, dy, y, z in zip(with_lows(self.branches, low), dys, ys, zs, strict=True):
            if dy is None or not gradients.wants(self.source.x, self.source.norm, branch):
                continue
            if isinstance(branch, NormedRope):
                parts.append([branch.slope(target, gradients, dy, z)])
                wanted.append([])
            else:
                slopes, shares = branch.slopes(dy, y, z)
                parts.append(slopes)
                wanted.append([(operand, share) for operand, share in shares if gradients.wants(operand)])
        also: list[Results] = [{i: share for i, (_, share) in enumerate(own)} for own in wanted]
        terms, computed = backward.through(parts, also)
        for own, results in zip(wanted, computed, strict=True):
            for i, (operand, _) in enumerate(own):
                gradients.add(operand, results[i])
        backward.finish(terms)


def evaluate(
    target: Target, source: Input, branches: Sequence[Branch], trained: Sequence[bool]
) -> list[tuple[Tensor, Any]]:
    """Each branch's result, and its linear layers' results if its backward will read them."""
    computed: dict[int, dict[Hashable, Tensor]] = {}
    for count in sorted({len(branch.linears) for branch in branches}):  # a launch's parts have equally many
        chosen = {i: branch for i, branch in enumerate(branches) if len(branch.linears) == count}
        projected = iter(project(source, [linear for branch in chosen.values() for linear in branch.linears]))
        parts = [_epilogue(branch, [next(projected) for _ in range(count)], trained[i]) for i, branch in chosen.items()]
        computed.update(zip(chosen, launch(target, *parts), strict=True))
    waiting = {i: branch for i, branch in enumerate(branches) if isinstance(branch, NormedRope)}
    measured = {i: Measured.of(computed[i], branch.norm) for i, branch in waiting.items()}
    passes: list[Results] = [
        {"y": store(branch.finished(measured[i]), branch.linears[0].dtype)} for i, branch in waiting.items()
    ]
    computed.update(zip(waiting, launch(target, *passes), strict=True))
    return [
        (results.pop("y"), measured[i] if i in measured and trained[i] else tuple(results.values()))
        for i, results in sorted(computed.items())
    ]


def _epilogue(branch: Branch, zs: Sequence[Expr], trained: bool) -> Results:
    dtype = branch.linears[0].dtype
    if isinstance(branch, NormedRope):
        return result_norm.results(zs[0], branch.norm, dtype)
    results: Results = {j: store(z, dtype) for j, z in enumerate(zs) if branch.reads_z and trained}
    # Rounded whether or not they are stored, so that training and inference agree.
    return results | {"y": store(branch.result([z.round(dtype) for z in zs] if branch.reads_z else zs), dtype)}

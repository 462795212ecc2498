"""Linear layers side by side on the same rows, such as q, k and v."""

from typing import Any, NamedTuple

from coda_inductor.reparam.algebra import linears
from coda_inductor.reparam.algebra import norm as norms
from coda_inductor.reparam.algebra.backward import Backward, Slope
from coda_inductor.reparam.algebra.branches import Branch, Shares, evaluate
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.regions.protocol import Returned
from coda_inductor.reparam.runtime.differentiable import Forward, Gradients, differentiate
from coda_inductor.reparam.runtime.layout import Layout, restored
from coda_inductor.reparam.runtime.runner import Results, Runner
from coda_inductor.tree import record


@record
class Projection(NamedTuple):
    """norm(h) W^T = r * ((h * gain) W^T), then each branch's rotation or map in the same epilogue

    Backward: sum(n * dn) = sum(z * dz) in each row, so the norm's gradient is an epilogue of the GEMM that makes dn.
    The GEMM reads h * gain rounded once, and r scales its fp32 accumulator.
    """

    input: Input
    branches: tuple[Branch, ...]
    layouts: tuple[Layout, ...]
    """One for each result of each branch."""
    normed: Layout | None
    """Given if the norm's result has other readers."""
    passed: Layout | None
    """Given if the input is to be handed on."""
    late: bool
    """Whether the backward leaves the branches' results alone, and takes the norm's row sums after its GEMM."""

    def apply(self, runner: Runner) -> Returned:
        prepare = Preparation(self)
        input = prepare.input(self.input, self.branches[0].dtype)
        region = self._replace(input=input, branches=tuple(branch.prepared(prepare) for branch in self.branches))
        ys, n, passed = differentiate(runner, region)
        pairs = zip(self.branches, ys, strict=True)
        results = [one for branch, y in pairs for one in branch.separated(y)]
        values = tuple(layout.restore(result) for layout, result in zip(self.layouts, results, strict=True))
        return Returned(values + restored(self.normed, n), self.passed and self.passed.restore(passed))

    def deferred(self, *, lazy: bool = False) -> None:
        return None

    def forward(self, runner: Runner, gradients: Gradients) -> Forward:
        input = norms.with_state(self.input, self.branches[0].dtype)
        trained = [gradients.wants(input.x, input.norm, branch) for branch in self.branches]
        read, n = norms.with_result(input, self.branches[0].dtype, self.normed)
        begun = linears.begin(runner, read, self.branches)
        ys, zs = zip(*evaluate(runner, read, linears.begun(self.branches, begun), trained), strict=True)
        early = Backward.reads_results(input, gradients, self.late)
        kept = tuple(y if early and not branch.reads_z else None for branch, y in zip(self.branches, ys, strict=True))
        passed = input.x if self.passed else None
        differentiable = (
            n if gradients.wants(input.x, input.norm) else None,
            passed,
            *(y for y, wanted in zip(ys, trained, strict=True) if wanted),
        )
        saved = (norms.statistics(input), kept, zs, begun)
        return Forward((ys, n, passed), differentiable, saved)

    def backward(self, runner: Runner, gradients: Gradients, saved: Any, upstream: Any) -> None:
        (state, ys, zs, begun), (dys, d_normed, d_passed) = saved, upstream
        gradients.add(self.input.x, d_passed)
        backward = Backward(runner, self.input._replace(state=state), gradients, late=self.late)
        parts: list[list[Slope]] = []
        wanted: list[Shares] = []
        for branch, dy, y, z in zip(linears.begun(self.branches, begun), dys, ys, zs, strict=True):
            if dy is not None and gradients.wants(self.input.x, self.input.norm, branch):
                slopes, shares = branch.slopes(backward, dy, y, z)
                parts.append(slopes)
                wanted.append([(operand, share) for operand, share in shares if gradients.wants(operand)])
        also: list[Results] = [{i: share for i, (_, share) in enumerate(own)} for own in wanted]
        computed = backward.through(parts, also)
        for own, results in zip(wanted, computed, strict=True):
            for i, (operand, _) in enumerate(own):
                gradients.add(operand, results[i])
        backward.finish(d_normed)

"""What can follow the linear layers of a projection: each branch's epilogue, and the slopes of its backward."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from coda_inductor import tree
from coda_inductor.epilogue.derivative import gradients as derive
from coda_inductor.epilogue.language import Expr, Result, apply, row, row_sum, store, tile
from coda_inductor.epilogue.program import Formula, Role
from coda_inductor.operands import Held, Linear, Norm, precise
from coda_inductor.reparam.algebra import result_norm, vectors
from coda_inductor.reparam.algebra.backward import Backward, Slope
from coda_inductor.reparam.algebra.linears import Linears, prepared
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.algebra.result_norm import Measured
from coda_inductor.reparam.runtime.runner import Results, Runner
from coda_inductor.tree import record

Shares = list[tuple[Tensor, Result]]
"""Operands of a branch's own, each with the result that is its gradient."""


@record
class Extra(NamedTuple):
    """What a branch reads beside its layers' results. Once prepared, it is what the load of its `role` takes."""

    role: Role
    tensor: Held

    def prepared(self, width: int) -> Extra:
        """`width` is that of the layers' results."""
        if self.role == "tile":
            return Extra(self.role, self.tensor.reshape(-1, width))
        if self.role == "lookup":
            return Extra(self.role, vectors.by_sample(self.tensor))
        vector = precise(self.tensor).flatten()
        return Extra(self.role, vector.repeat(width // vector.numel()) if self.role == "column" else vector)

    def load(self) -> Expr:
        return {"row": row, "tile": tile}.get(self.role, vectors.load)(self.tensor)

    def gradient(self, share: Expr, dtype: torch.dtype) -> Result:
        """`share` is the gradient of the load, element by element, which eager would have in `dtype`."""
        if self.role == "tile":
            return store(share, self.tensor.dtype)
        return row_sum(share) if self.role == "row" else vectors.gradient(self.tensor, share, dtype)


class Step(Protocol):
    """A function of some layers' results, in their tile."""

    @property
    def linears(self) -> tuple[Linear, ...]: ...

    @property
    def reads_z(self) -> bool:
        """Whether the backward needs the linear layers' results, where the step's own result will not do."""

    def prepared(self, prepare: Preparation) -> Step: ...

    def result(self, zs: Sequence[Expr]) -> Expr: ...

    def slopes(self, dy: Tensor, y: Tensor | None, zs: Sequence[Tensor]) -> tuple[list[Slope], Shares]: ...


@record
class Branch(NamedTuple):
    step: Step
    norm: Norm | None = None
    """Of the layer's whole result. The step, which is then linear, waits for the row's scale and runs in its pass."""
    turns: tuple[int, ...] | None = None
    """Where several results take turns in the columns: the width of each one's turn."""

    @property
    def dtype(self) -> torch.dtype:
        return self.step.linears[0].dtype

    @property
    def reads_z(self) -> bool:
        return self.norm is not None or self.step.reads_z

    def prepared(self, prepare: Preparation) -> Branch:
        return Branch(self.step.prepared(prepare), self.norm and prepare.norm(self.norm), self.turns)

    def epilogue(self, zs: Sequence[Expr], trained: bool) -> Results:
        if self.norm is not None:
            return result_norm.results(zs[0], self.norm, self.dtype)
        results: Results = {j: store(z, self.dtype) for j, z in enumerate(zs) if self.reads_z and trained}
        # Rounded whether or not they are stored, so that training and inference agree.
        return results | {
            "y": store(self.step.result([z.round(self.dtype) for z in zs] if self.reads_z else zs), self.dtype)
        }

    def finish(self, computed: dict[Hashable, Tensor]) -> tuple[Results, Any]:
        """From what the epilogue has `computed`: the pass that gives ``y``, if it has not, and what `slopes` reads."""
        if self.norm is None:
            return {}, tuple(z for name, z in computed.items() if name != "y")
        measured = Measured.of(computed, self.norm)
        return {"y": store(self.step.result([measured.normalised(self.norm)]), self.dtype)}, measured

    def slopes(self, backward: Backward, dy: Tensor, y: Tensor | None, saved: Any) -> tuple[list[Slope], Shares]:
        if self.norm is None:
            return self.step.slopes(dy, y, saved)
        (after,), _ = self.step.slopes(dy, None, ())
        dz = saved.backward(backward.runner, self.norm, after.dz, backward.gradients)
        return [Slope(after.linear, dz, tile(saved.z) * dz)], []

    def separated(self, y: Tensor) -> tuple[Tensor, ...]:
        """The results in `y`, as views."""
        return (
            y.unflatten(1, (y.shape[1] // sum(self.turns), sum(self.turns))).split(self.turns, 2)
            if self.turns
            else (y,)
        )


def evaluate(
    runner: Runner, input: Input, branches: Sequence[Branch], trained: Sequence[bool]
) -> list[tuple[Tensor, Any]]:
    """Each branch's result, and what its backward will read."""
    computed: dict[int, dict[Hashable, Tensor]] = {}
    for count in sorted({len(branch.step.linears) for branch in branches}):  # a launch's parts have equally many
        chosen = {i: branch for i, branch in enumerate(branches) if len(branch.step.linears) == count}
        zs = iter(Linears(runner, *tree.find(tuple(chosen.values()), Linear)).forward(input))
        parts = [branch.epilogue([next(zs) for _ in range(count)], trained[i]) for i, branch in chosen.items()]
        computed.update(zip(chosen, runner.launch(*parts), strict=True))
    passes, saved = zip(*(branch.finish(computed[i]) for i, branch in enumerate(branches)), strict=True)
    return [
        ((computed[i] | late)["y"], saved[i] if trained[i] else ()) for i, late in enumerate(runner.launch(*passes))
    ]


@record
class Plain(NamedTuple):
    linears: tuple[Linear]

    @property
    def reads_z(self) -> bool:
        return False

    def prepared(self, prepare: Preparation) -> Plain:
        return Plain((prepared(self.linears[0], prepare),))

    def result(self, zs: Sequence[Expr]) -> Expr:
        return zs[0]

    def slopes(self, dy: Tensor, y: Tensor | None, zs: Sequence[Tensor]) -> tuple[list[Slope], Shares]:
        return [Slope(self.linears[0], tile(dy), None if y is None else tile(y) * tile(dy), stored=dy)], []


@record
class Map(NamedTuple):
    linears: tuple[Linear, ...]
    formula: Formula
    extras: tuple[Extra, ...] = ()

    @property
    def reads_z(self) -> bool:
        return True

    def prepared(self, prepare: Preparation) -> Map:
        linears = tuple(prepared(linear, prepare) for linear in self.linears)
        return Map(linears, self.formula, tuple(one.prepared(linears[0].width) for one in self.extras))

    def result(self, zs: Sequence[Expr]) -> Expr:
        return apply(self.formula, [*zs, *(extra.load() for extra in self.extras)])

    def slopes(self, dy: Tensor, y: Tensor | None, zs: Sequence[Tensor]) -> tuple[list[Slope], Shares]:
        loads = [extra.load() for extra in self.extras]
        shares = zip(self.extras, derive(apply(self.formula, [*map(tile, zs), *loads]), tile(dy), loads), strict=True)
        return self.derived(tile(dy), zs)[0], [(one.tensor, one.gradient(share, dy.dtype)) for one, share in shares]

    def derived(self, dy: Expr, saved: Sequence[Tensor]) -> tuple[list[Slope], Expr]:
        """The slopes, and the map's result again."""
        zs = [tile(z) for z in saved]
        y = self.result(zs)
        return [Slope(linear, dz, z * dz) for linear, z, dz in zip(self.linears, zs, derive(y, dy, zs), strict=True)], y

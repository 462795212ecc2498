"""What the rewrite may ask of a region. It never asks which one it is."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from coda_inductor.epilogue.program import Formula
from coda_inductor.epilogue.reference import value_of
from coda_inductor.lowering.choice import Target
from coda_inductor.operands import Linear
from coda_inductor.reparam.algebra import linears
from coda_inductor.reparam.algebra import norm as norms
from coda_inductor.reparam.algebra.linears import Linears
from coda_inductor.reparam.algebra.norm import Input, NormState
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.runtime.differentiable import Differentiable
from coda_inductor.reparam.runtime.runner import Runner
from coda_inductor.reparam.runtime.skipped import zeroed


class Returned(NamedTuple):
    """What a region gives the graph."""

    values: tuple[Tensor, ...]
    """They replace the match's outputs."""
    passed: Tensor | None = None
    """The region's input again. A gradient that arrives through it is added in the region's epilogue."""
    state: NormState | None = None
    """For the next norm."""


class Recipe(NamedTuple):
    """A region's first result in plain PyTorch. The region's backward reads that result."""

    input: Input
    linear: Linear
    formula: Formula | None
    curved: bool
    """Whether it reads it even for the result's own gradient."""
    live: Any = None
    """Which rows the region computes, if not all."""

    def result(self) -> Tensor:
        prepare, dtype = Preparation(self), self.linear.dtype
        n = norms.normalised(norms.with_state(prepare.input(self.input, dtype), dtype), dtype)
        layer = Linears(Runner(Target("reference", None)), linears.prepared(self.linear, prepare))
        result = value_of(self.formula, layer.plain(n))
        return result if self.live is None else zeroed(result, self.live[:, None])


class Region(Differentiable, Protocol):
    """A named tuple of operands. Its docstring states its identity, for the dump."""

    @property
    def input(self) -> Input: ...

    def apply(self, runner: Runner) -> Returned: ...

    def deferred(self, *, lazy: bool = False) -> tuple[Any, Recipe] | None:
        """If its first result can be differentiated outside the graph: the region without that gradient, and how.

        A `lazy` one does not compute that result either.
        """

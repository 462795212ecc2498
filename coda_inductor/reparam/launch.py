"""Launches whose results have names."""

from collections.abc import Hashable, Mapping

from torch import Tensor

from coda_inductor.epilogue.language import Result
from coda_inductor.lowering.choice import Target
from coda_inductor.lowering.run import run

Results = dict[Hashable, Result]

INDUCTOR = Target("reference", None)
"""For an expression that Inductor should compile itself."""


def launch(target: Target, *parts: Mapping[Hashable, Result]) -> list[dict[Hashable, Tensor]]:
    """`run`, with each part's results by name. A part that asks for nothing costs nothing."""
    busy = [list(part.values()) for part in parts if part]
    computed = iter(run(target, *busy) if busy else ())
    return [dict(zip(part, next(computed), strict=True)) if part else {} for part in parts]

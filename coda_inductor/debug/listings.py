"""The distinct programs of a graph, each with its kernel's text."""

import functools
from typing import NamedTuple

from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.choice import family
from coda_inductor.lowering.plan import Plan
from coda_inductor.transform import Transformed


class Listing(NamedTuple):
    number: int
    program: Program
    plan: Plan | None
    """None where the reference runs the program, which has no kernel of ours."""

    @property
    def program_file(self) -> str:
        return f"program_{self.number}.txt"

    @property
    def kernel(self) -> tuple[str, str] | None:
        """A file name and the text."""
        if self.plan is None:
            return None
        suffix, text = _source(self.program, self.plan)
        return f"kernel_{self.number}_{self.plan.family}.{suffix.lstrip('.')}", text


Listings = dict[tuple[Program, Plan | None], Listing]


def listings(transformed: Transformed) -> Listings:
    keys = dict.fromkeys((launch.program, launch.plan) for launch in transformed.launches)
    return {key: Listing(number, *key) for number, key in enumerate(keys)}


@functools.lru_cache(maxsize=64)
def _source(program: Program, plan: Plan) -> tuple[str, str]:
    return family(plan.family).source(program, plan)

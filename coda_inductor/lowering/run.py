"""Runs epilogue expressions. This is Python that tracing goes through; only ``coda::launch`` stays in the graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.language import Result
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering import search
from coda_inductor.lowering.choice import Target, choose, family
from coda_inductor.lowering.op import finish
from coda_inductor.lowering.plan import FEW_ROWS, Plan


class Launch(NamedTuple):
    program: Program
    plan: Plan | None
    rows: int | None
    """None under dynamic shapes."""

    @property
    def family(self) -> str:
        return self.plan.family if self.plan else "reference"


_recorded: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collects the launches that this thread makes."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


def run(target: Target, *parts: Sequence[Result]) -> list[list[Tensor]]:
    """The results of each of `parts`, from one launch. Call it with autograd and autocast off.

    Raises a `Refusal` if no kernel of `target` should run them.
    """
    program, operands = build(*parts)
    size = operands[program.row_operand].shape[0]
    rows = size if isinstance(size, int) else None
    plan = choose(program, target.rows if rows is None else rows, target)
    if target.search and target.capability and plan and program.a and rows and rows > FEW_ROWS:
        others = family(plan.family).candidates(program, rows, target.capability)
        plans = [other._replace(replaceable=plan.replaceable) for other in others]
        plan = search.fastest(program, rows, tuple(dict.fromkeys((plan, *plans))))
    if (launches := _recorded.get()) is not None:
        launches.append(Launch(program, plan, rows))
    if plan is None:
        flat = iter(reference.evaluate(program, operands))
    else:
        flat = iter(finish(program, torch.ops.coda.launch(operands, program.dumps(), plan.dumps())))
    return [[next(flat) for _ in part] for part in parts]

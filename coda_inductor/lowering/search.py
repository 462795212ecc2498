"""Times a few plans for a program on scratch buffers, and keeps the fastest on disk."""

import functools
import logging
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from coda_inductor import files, fingerprint
from coda_inductor import torch_private as private
from coda_inductor.epilogue.program import Program
from coda_inductor.findings import Refusal
from coda_inductor.lowering import timing
from coda_inductor.lowering.choice import Target, family
from coda_inductor.lowering.op import Kernel, finish
from coda_inductor.lowering.plan import FEW_ROWS, Plan

_ROUNDS, _UNKNOWN_ROWS = 3, 4096
_MARGIN = 0.98
"""A smaller gain over the default is likely to be noise."""
_TOLERANCE = 1e-2

log = logging.getLogger(__name__)


def best(program: Program, default: Plan, rows: int | None, target: Target) -> Plan:
    """Of the plans that `target` asks to have timed, which may be none. `rows` is None under dynamic shapes."""
    timed = (target.rows or _UNKNOWN_ROWS) if rows is None else rows
    if not (target.capability and program.a) or timed <= FEW_ROWS or program.skips == "depth" or program.segmented:
        return default
    plans = [default]
    if target.search and rows:
        others = family(default.family).candidates(program, rows, target.capability)
        plans += [other._replace(replaceable=default.replaceable) for other in others]
    if target.races and default.family == "triton":
        with suppress(Refusal):
            plans.append(family("cublas").plan(program, rows, target.capability))
    return fastest(program, timed, tuple(dict.fromkeys(plans))) if len(plans) > 1 else default


@functools.cache
def fastest(program: Program, rows: int, plans: tuple[Plan, ...]) -> Plan:
    """The first of `plans` is the default. The current GPU must be of the kind that they are for."""
    bucket = 1 << (rows - 1).bit_length()
    facts = (program.dumps(), bucket, sorted(plan.dumps() for plan in plans), torch.cuda.get_device_name())
    file = files.path((*facts, fingerprint.sources(fingerprint.PACKAGE / "lowering")), ".plan")
    with files.locked(file):  # One rank times, and the others take its result.
        plan = Plan.loads(kept.decode()) if (kept := files.read(file)) else _timed(program, rows, plans, file)
    files.export(file)
    return plan


def _timed(program: Program, rows: int, plans: tuple[Plan, ...], file: Path) -> Plan:
    try:
        with private.real_tensors(), torch.no_grad(), private.without_autocast():
            times = _measure(program, rows, plans)
    except torch.OutOfMemoryError:
        log.info("there is no memory to time the plans, so the default one runs")
        return plans[0]
    winner = min(times, key=lambda plan: times[plan] * (_MARGIN if plan == plans[0] else 1))
    files.write(file, winner.dumps().encode())
    return winner


def _measure(program: Program, rows: int, plans: Sequence[Plan]) -> dict[Plan, float]:
    operands = timing.operands(program, rows)
    kernels = [Kernel(program, plan) for plan in plans]
    expected = finish(program, kernels[0](operands))

    def agrees(kernel: Kernel) -> bool:
        pairs = zip(finish(program, kernel(operands)), expected, strict=True)
        return all(timing.error(got, want) < _TOLERANCE for got, want in pairs)

    calls: dict[Plan, timing.Call] = {
        kernel.plan: functools.partial(kernel, operands) for kernel in kernels if kernel is kernels[0] or agrees(kernel)
    }
    return {plan: statistics.median(times) for plan, times in timing.interleaved(calls, _ROUNDS).items()}

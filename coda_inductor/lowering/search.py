"""Under ``mode="max-autotune"``: times a few plans for a program on scratch buffers, and keeps the fastest on disk."""

import functools
import logging
import statistics
from collections.abc import Sequence

import torch

from coda_inductor import files, fingerprint
from coda_inductor import torch_private as private
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering import timing
from coda_inductor.lowering.op import Kernel, finish
from coda_inductor.lowering.plan import Plan

_ROUNDS = 3
_MARGIN = 0.98
"""A smaller gain over the default is likely to be noise."""
_TOLERANCE = 1e-2

log = logging.getLogger(__name__)


@functools.cache
def fastest(program: Program, rows: int, plans: tuple[Plan, ...]) -> Plan:
    """The first of `plans` is the default. The current GPU must be of the kind that they are for."""
    bucket = 1 << (rows - 1).bit_length()
    facts = (program.dumps(), bucket, sorted(plan.dumps() for plan in plans), torch.cuda.get_device_name())
    file = files.path((*facts, fingerprint.sources(fingerprint.PACKAGE / "lowering")), ".plan")
    if kept := files.read(file):
        return Plan.loads(kept.decode())
    try:
        with private.real_tensors(), torch.no_grad(), private.without_autocast():
            times = _measure(program, rows, plans)
    except torch.OutOfMemoryError:
        log.info("there is no memory to search for a tiling, so the default one runs")
        return plans[0]
    best = min(times, key=lambda plan: times[plan] * (_MARGIN if plan == plans[0] else 1))
    files.write(file, best.dumps().encode())
    return best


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

"""Estimates the forward's memory traffic and the saved activations that a rewrite removes.

The baseline is a compiler that fuses all memory-bound work between two GEMMs into one pass, as Inductor aims to.
Every kernel reads each of its activations once and writes each once. Weights cost the same on both sides.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from coda_inductor.debug.snapshot import Snapshot, Step
from coda_inductor.epilogue.program import ITEMSIZE, Program
from coda_inductor.reparam.rewrite.apply import Record
from coda_inductor.transform import Transformed


class Estimate(NamedTuple):
    """In bytes, at the traced sizes, and over the fused regions alone, without experts."""

    forward_traffic_before: int = 0
    forward_traffic_after: int = 0
    saved_activations_removed: int = 0


def estimate(snapshot: Snapshot, transformed: Transformed) -> Estimate:
    owners = {step: record for step, record in snapshot.owners(transformed).items() if not _is_grouped(record)}
    regions: dict[int, list[Step]] = defaultdict(list)
    for step, record in owners.items():
        regions[id(record)].append(step)
    after = sum(_fused_traffic(steps, owners) for steps in regions.values())
    kept = (step for step in owners if not (transformed.checkpointed and step.body))
    return Estimate(_unfused_traffic(snapshot, owners), after, _recomputed(kept, owners))


def _is_grouped(record: Record) -> bool:
    return any(launch.program.segmented for launch in record.forward)


def _unfused_traffic(snapshot: Snapshot, owners: dict[Step, Record]) -> int:
    """Steps that lie behind equally many GEMMs share a pass. Only a value that leaves its kernel is in memory."""
    depth: dict[Step, int] = {}
    kernel: dict[Step, Step | int] = {}
    for step in snapshot.steps:
        depth[step] = max((depth[x] for x in step.inputs), default=0) + (step.is_gemm or step.is_attention)
        kernel[step] = step if step.is_gemm or step not in owners else depth[step]
    reads: set[tuple[Step | int, Step]] = set()
    writes = {step for step in owners if step.is_gemm}
    unread = set(owners)
    for step in snapshot.steps:
        for argument in step.inputs:
            unread.discard(argument)
            if kernel[argument] != kernel[step] and not argument.is_weight:
                if step in owners:
                    reads.add((kernel[step], argument))
                if argument in owners:
                    writes.add(argument)
    return sum(step.bytes for _, step in reads) + sum(step.bytes for step in writes | unread)


def _fused_traffic(steps: list[Step], owners: dict[Step, Record]) -> int:
    record = owners[steps[0]]
    gemms = [step for step in steps if step.is_gemm]
    if not gemms:
        return 0
    rows = math.prod(gemms[0].shape[:-1])
    traffic = sum(rows * _bytes_per_row(launch.program) for launch in record.forward)
    if record.plain_gemm:
        traffic += _activations(gemms[-1]) + gemms[-1].bytes
    if record.normed and not any(_makes_statistics(owners.get(x)) for x in steps[0].inputs):
        traffic += _activations(steps[0]) + _activations(gemms[0])
    return traffic


def _bytes_per_row(program: Program) -> int:
    read = sum(x.width * ITEMSIZE[x.dtype] for x in program.operands if x.role in ("a", "tile", "row"))
    outputs = ((part.width if x.sink == "store" else 1, x.dtype) for part in program.parts for x in part.outputs)
    return read + sum(width * ITEMSIZE[dtype] for width, dtype in outputs)


def _makes_statistics(record: Record | None) -> bool:
    """Whether a region's last epilogue serves the norm behind it, which otherwise needs a pass of its own."""
    return record is not None and any(x.sink == "row_sum" for x in record.forward[-1].program.parts[0].outputs)


def _activations(step: Step) -> int:
    return sum(argument.bytes for argument in step.inputs if not argument.is_weight)


def _recomputed(steps: Iterable[Step], owners: dict[Step, Record]) -> int:
    """A weight's gradient needs its GEMM's input. A region that makes that input makes it again, and saves no copy.

    A `Gating` does keep that input, but drops a matrix of the same size.
    """
    trained = [
        x for x in steps if x.is_gemm and x.requires_grad and any(w.is_weight and w.requires_grad for w in x.inputs)
    ]
    inputs = {x for gemm in trained for x in gemm.inputs if owners.get(x) is owners[gemm] and not x.is_weight}
    return sum(step.bytes for step in inputs)

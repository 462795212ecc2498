"""Arranges a graph for drawing: rows of steps beside what became of them, with repeated layers folded into one."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from coda_inductor.debug.snapshot import Snapshot, Step
from coda_inductor.findings import ATTENTION_KINDS, Declined, Source
from coda_inductor.reparam.rewrite.apply import Record
from coda_inductor.transform import Transformed

_LONGEST_LAYER = 500
_LAYOUT = ("reshape", "contiguous")
"""Whether these copy anything is decided later, by Inductor, so they are not drawn."""


class Row(NamedTuple):
    """The steps that one region replaced, or a run of steps that stay with Inductor."""

    steps: tuple[Step, ...]
    record: Record | None = None
    declined: tuple[Declined, ...] = ()
    routed: str = ""
    """Its kind, if it is an attention that is routed by its mask's structure."""

    @property
    def kernels(self) -> list[list[Step]]:
        """Each GEMM and attention call, and each run of memory-bound steps between them."""
        runs = itertools.groupby(self.steps, lambda step: step if step.is_gemm or step.is_attention else None)
        return [list(run) for _, run in runs]


class Block(NamedTuple):
    repeats: int
    rows: list[Row]


def outline(snapshot: Snapshot, transformed: Transformed) -> list[Block]:
    owners = snapshot.owners(transformed)
    grouped: dict[int, list[Step]] = {}
    for step in snapshot.steps:
        if step.operation and step.operation not in _LAYOUT:
            grouped.setdefault(id(owners.get(step, step)), []).append(step)
    declined: dict[Source, dict[Declined, None]] = {}
    for site in transformed.declined:
        declined.setdefault(site.source, {})[site] = None
    masks = {site.source: site.kind for site in transformed.fused if site.kind in ATTENTION_KINDS}

    def row(steps: list[Step]) -> Row:
        first = steps[0]
        if first in owners:
            return Row(tuple(steps), owners[first])
        return Row(
            (first,), None, tuple(declined.get(first.source, ())), masks.get(first.source, "") * first.is_attention
        )

    return [Block(repeats, _merged(rows)) for repeats, rows in _folded([row(steps) for steps in grouped.values()])]


def _merged(rows: Sequence[Row]) -> list[Row]:
    """Joins neighbours that stay with Inductor for the same reason."""
    runs = itertools.groupby(rows, lambda row: id(row) if row.record or row.steps[0].is_attention else row.declined)
    lists = (list(run) for _, run in runs)
    return [run[0]._replace(steps=tuple(step for row in run for step in row.steps)) for run in lists]


def _folded(rows: Sequence[Row]) -> list[tuple[int, Sequence[Row]]]:
    """Finds layers by repetition alone, so it needs no module names. A layer has at least two GEMMs."""
    numbers: dict[Hashable, int] = {}
    keys = [numbers.setdefault(_likeness(row), len(numbers)) for row in rows]
    gemms = [0, *itertools.accumulate(sum(step.is_gemm for step in row.steps) for row in rows)]
    hidden, first, length = 0, 0, 0
    for period in range(1, min(len(rows) // 2, _LONGEST_LAYER) + 1):
        start = 0
        for same, run in itertools.groupby(a == b for a, b in zip(keys, keys[period:], strict=False)):
            count = len(list(run))
            if same and count // period * period > hidden and gemms[start + period] - gemms[start] >= 2:
                hidden, first, length = count // period * period, start, period
            start += count
    if not hidden:
        return [(1, rows)] if rows else []
    layer = (hidden // length + 1, rows[first : first + length])
    return [*_folded(rows[:first]), layer, *_folded(rows[first + length + hidden :])]


def _likeness(row: Row) -> Hashable:
    steps = tuple((step.operation, step.shape, step.source) for step in row.steps)
    return steps, row.record and (row.record.sites, row.record.forward, row.record.backward)

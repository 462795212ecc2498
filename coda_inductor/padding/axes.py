"""Where a tensor keeps its tokens: the axes that count through them in order, without those of size one."""

import math
from collections.abc import Sequence
from typing import Any

from coda_inductor import torch_private as private
from coda_inductor.graph.values import equal

Axes = tuple[int, ...]
Shape = Sequence[Any]


def same_count(a: Shape, b: Shape) -> bool:
    return private.simplified(math.prod(a)) == private.simplified(math.prod(b))


def sizes(shape: Shape, axes: Axes) -> list[Any]:
    return [shape[axis] for axis in axes]


def long(shape: Shape, axes: Sequence[int]) -> Axes:
    return tuple(axis for axis in axes if not equal(shape[axis], 1))


def leading(shape: Shape, tokens: Shape) -> Axes | None:
    """The first axes of `shape`, if they hold so many `tokens`."""
    ends = (end for end in range(len(shape) + 1) if same_count(shape[:end], tokens))
    return next((long(shape, range(end)) for end in ends), None)


def reshaped(axes: Axes, old: Shape, new: Shape) -> Axes | None:
    """None if an axis would count both tokens and something else."""
    found: list[int] = []
    runs: list[list[int]] = []
    for axis in axes:
        if runs and axis > runs[-1][-1] and not long(old, range(runs[-1][-1] + 1, axis)):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    for run in runs:
        before, through = leading(new, old[: run[0]]), leading(new, old[: run[-1] + 1])
        if before is None or through is None:
            return None
        found += through[len(before) :]
    return tuple(found)


def keeps_features(axes: Axes, shape: Shape, order: Sequence[int]) -> bool:
    """Whether a permutation leaves the other axes in their order."""
    others = [axis for axis in long(shape, order) if axis not in axes]
    return others == sorted(others)

"""Measuring several ways to run the same step: whether they agree, how long they take and how much memory they need.

The contenders share one set of parameters. A step runs the forward and any backward, and returns its loss or output.
"""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Step = Callable[[], Tensor]


class Outcome(NamedTuple):
    value: Tensor
    gradients: dict[str, Tensor]

    def to(self, device: torch.device | str) -> "Outcome":
        return Outcome(self.value.to(device), {name: each.to(device) for name, each in self.gradients.items()})


class Limits(NamedTuple):
    """The relative differences that rounding alone explains."""

    loss: float
    typical: float
    """For the median gradient, and for an output that is no scalar."""
    worst: float


_FP8_LIMITS = Limits(loss=1e-2, typical=0.4, worst=0.6)
_HALF_LIMITS = Limits(loss=2e-3, typical=0.1, worst=0.3)
_FULL_LIMITS = Limits(loss=1e-4, typical=1e-3, worst=1e-2)


@dataclass(frozen=True)
class Agreement:
    """Relative differences from a reference, as the norm of the difference over the norm of the reference."""

    value: float
    median_gradient: float
    worst_gradient: float
    worst_parameter: str
    holds: bool


@dataclass(frozen=True)
class Timing:
    milliseconds: tuple[float, ...]
    peak_bytes: int | None
    """The parameters and buffers, and the most that the step held at once. None on the CPU."""

    @property
    def median(self) -> float:
        return statistics.median(self.milliseconds)

    @property
    def spread(self) -> float:
        """The slowest step minus the fastest."""
        return max(self.milliseconds) - min(self.milliseconds)


def agreement(outcome: Outcome, reference: Outcome, dtype: torch.dtype) -> Agreement:
    """Compare two steps that computed in `dtype`. A NaN, or a gradient that one of them lacks, never agrees."""
    limits = {1: _FP8_LIMITS, 2: _HALF_LIMITS}.get(dtype.itemsize, _FULL_LIMITS)
    value = _difference(outcome.value, reference.value)
    # A gradient that cancels to zero, as that of the keys' bias does, is only the rounding of the others.
    sizes = [float(x.norm()) / x.numel() ** 0.5 for x in reference.gradients.values() if x.numel()]
    rounding = min(torch.finfo(dtype).eps, torch.finfo(torch.bfloat16).eps) * statistics.median(sizes or [0])
    floor = rounding / limits.worst
    errors = {
        name: _difference(outcome.gradients.get(name), reference.gradients.get(name), floor)
        for name in sorted(outcome.gradients.keys() | reference.gradients.keys())
    } or {"": 0.0}
    median, worst = statistics.median(errors.values()), max(errors, key=errors.__getitem__)
    value_limit = limits.typical if reference.value.dim() else limits.loss
    holds = value <= value_limit and median <= limits.typical and errors[worst] <= limits.worst
    return Agreement(value, median, errors[worst], worst, holds)


def _difference(got: Tensor | None, expected: Tensor | None, floor: float = 0.0) -> float:
    """Relative to `expected`, or to elements of the size `floor` if that is more."""
    if got is None or expected is None or got.shape != expected.shape:
        return math.inf
    expected = expected.to(got.device).float()
    distance, size = (
        float(torch.dist(got.float(), expected)),
        max(float(expected.norm()), floor * expected.numel() ** 0.5),
    )
    if distance == 0:
        return 0.0
    return distance / size if size and math.isfinite(distance) else math.inf


class Bench:
    """Runs steps on `model`'s parameters. Every step starts without gradients, and none are left behind."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self.device = next(iter(self._parameters.values())).device
        self._resident = _bytes((*model.parameters(), *model.buffers()))

    def first_step(self, step: Step) -> tuple[float, Outcome]:
        """The seconds that one step takes, any compiling included, and what it computes."""
        try:
            seconds, value = self._timed(step)
            gradients = {name: each.grad for name, each in self._parameters.items() if each.grad is not None}
            return seconds, Outcome(value.detach().clone(), gradients)
        finally:
            self._drop_gradients()

    def interleaved(
        self,
        steps: Mapping[str, Step],
        rounds: int,
        *,
        warmup: int = 2,
        on_error: Callable[[str, Exception], None] | None = None,
        on_round: Callable[[], None] | None = None,
    ) -> dict[str, Timing]:
        """Time each step once a round, in shuffled order, since a GPU's speed depends on what ran just before.

        With `on_error`, a step that raises is reported there and left out. `on_round` follows warm-up rounds too.
        """
        samples: dict[str, list[tuple[float, int | None]]] = {name: [] for name in steps}
        shuffler = random.Random(0)
        # Compiling leaves millions of objects, and a full collection of them takes longer than a step.
        gc.collect()
        gc.freeze()
        try:
            for _ in range(warmup + rounds):
                for name in shuffler.sample(list(samples), len(samples)):
                    try:
                        samples[name].append(self._sample(steps[name]))
                    except Exception as error:
                        if on_error is None:
                            raise
                        del samples[name]
                        on_error(name, error)
                if on_round is not None:
                    on_round()
        finally:
            gc.unfreeze()
        return {
            name: Timing(
                tuple(1e3 * seconds for seconds, _ in each[warmup:]),
                max((peak for _, peak in each[warmup:] if peak is not None), default=None),
            )
            for name, each in samples.items()
        }

    def _sample(self, step: Step) -> tuple[float, int | None]:
        try:
            if self.device.type != "cuda":
                return self._timed(step)[0], None
            self._drop_gradients()
            torch.cuda.reset_peak_memory_stats(self.device)
            others = torch.cuda.memory_allocated(self.device) - self._resident
            return self._timed(step)[0], torch.cuda.max_memory_allocated(self.device) - others
        finally:
            self._drop_gradients()

    def _timed(self, step: Step) -> tuple[float, Tensor]:
        self._drop_gradients()
        self._synchronize()
        start = time.perf_counter()
        value = step()
        self._synchronize()
        return time.perf_counter() - start, value

    def _synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def _drop_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())

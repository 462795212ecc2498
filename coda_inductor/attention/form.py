"""What an attention computes beside its tensors. This travels to the ops as text."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

HIDDEN = -8192.0
"""A key is hidden if at most this is added to its score. The usual -10,000 is, after rounding to bf16 too."""
ABSORBING = -1e30
"""A finite number below this absorbs any score that is added to it."""


class Fill(NamedTuple):
    """How a mask acts. With ``keep`` its boolean part, what is added to the scores is::

    where(keep, sum(biases[:early]), value) + sum(biases[early:])
    """

    value: float = -math.inf
    early: int = 0
    replaces: bool = False
    """Whether a hidden key's score is dropped too, and with it its gradient."""

    def added(self, keep: Tensor, biases: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        zero, value = keep.new_zeros((), dtype=dtype), keep.new_full((), self.value, dtype=torch.float64).to(dtype)
        early = sum((bias.to(dtype) for bias in biases[: self.early]), zero)
        return sum((bias.to(dtype) for bias in biases[self.early :]), torch.where(keep, early, value))

    @property
    def levels(self) -> bool:
        """Whether it leaves the same finite number of every score."""
        return math.isfinite(self.value) and (self.replaces or self.value <= ABSORBING)


class Form(NamedTuple):
    """``dropout(softmax(cap * tanh(scale * q @ k.T / cap) + mask)) @ v``"""

    scale: float
    cap: float = 0.0
    """Zero for none."""
    dropout: float = 0.0
    fill: Fill = Fill()
    spelled: bool = False
    """Whether the model spells it out, so that a query with no key follows from the arithmetic."""
    rounding: str = "float32"
    """The dtype in which the mask is added, which shows where all of a query's keys are hidden."""
    sinks: bool = False
    trains: bool = False
    learned: tuple[int, ...] = ()
    """Which biases take a gradient."""

    @property
    def zero_without_keys(self) -> bool:
        """Whether a query whose scores are all -inf gives zero, and not NaN."""
        return self.sinks or not self.spelled

    def dumps(self) -> str:
        numbers = (*self[:3], *self.fill, self.spelled, self.sinks, self.trains, *self.learned)
        return " ".join([self.rounding, *(repr(float(number)) for number in numbers)])

    @staticmethod
    @functools.cache
    def loads(text: str) -> Form:
        rounding, *numbers = text.split()
        scale, cap, dropout, value, early, replaces, spelled, sinks, trains, *learned = map(float, numbers)
        fill, flags = Fill(value, int(early), bool(replaces)), (bool(sinks), bool(trains))
        return Form(scale, cap, dropout, fill, bool(spelled), rounding, *flags, tuple(map(int, learned)))

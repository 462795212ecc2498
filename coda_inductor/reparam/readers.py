"""Losses and log-probabilities, rebuilt in plain PyTorch from one or two numbers for each row."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.reparam.operands import Layout, Number, is_constant


class Statistics(NamedTuple):
    """Of each row of scores. None where no reader needs it."""

    logsumexp: Any
    picked: Any
    total: Any


class Reader(NamedTuple):
    name: str
    """``cross_entropy``, ``logsumexp``, ``picked`` or ``log_probability``."""
    layout: Layout
    ignore_index: int = -100
    reduction: str = "none"
    label_smoothing: Number = 0.0

    def read(self, rows: Statistics, labels: Any, vocabulary: int) -> Tensor:
        if self.name == "log_probability":
            return rows.picked - rows.logsumexp
        if self.name != "cross_entropy":
            return getattr(rows, self.name)
        losses = rows.logsumexp - rows.picked
        if not is_constant(self.label_smoothing, 0):
            losses = losses + (rows.picked - rows.total / vocabulary) * self.label_smoothing
        counted = labels != self.ignore_index
        losses = torch.where(counted, losses, 0.0)
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / counted.sum()


class Readers(NamedTuple):
    readers: tuple[Reader, ...]
    selection: tuple[tuple[int, int | None, int | None], ...]
    """Axis, start and stop of each slice that picks the rows which are read."""

    @property
    def need_logsumexp(self) -> bool:
        return any(reader.name != "picked" for reader in self.readers)

    @property
    def need_total(self) -> bool:
        return any(not is_constant(reader.label_smoothing, 0) for reader in self.readers)

    def spread(self, labels: Tensor, shape: Sequence[int]) -> Tensor:
        """A label for every row: zero where the row is not selected, or where every reader ignores it."""
        pickers = [reader for reader in self.readers if reader.name != "logsumexp"]
        if pickers and all(reader.name == "cross_entropy" for reader in pickers):
            ignored = functools.reduce(torch.logical_and, (labels == reader.ignore_index for reader in pickers))
            labels = torch.where(ignored, 0, labels)
        if not self.selection:
            return labels.reshape(-1)
        spread = labels.new_zeros(shape)
        selected = self._select(spread)
        selected.copy_(labels.reshape(selected.shape))
        return spread.reshape(-1)

    def read(self, rows: Statistics, labels: Tensor | None, shape: Sequence[int], vocabulary: int) -> list[Tensor]:
        if self.selection:
            rows = Statistics(*(None if row is None else self._select(row.view(shape)).reshape(-1) for row in rows))
        labels = None if labels is None else labels.reshape(-1)
        return [reader.layout.restore(reader.read(rows, labels, vocabulary)) for reader in self.readers]

    def _select(self, rows: Tensor) -> Tensor:
        for axis, start, stop in self.selection:
            rows = rows[(*[slice(None)] * axis, slice(start, stop))]
        return rows

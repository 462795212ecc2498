"""Losses and log-probabilities, rebuilt in plain PyTorch from one or two numbers for each row."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.operands import UNLABELLED, LossTerm, PerRow, is_constant, precise
from coda_inductor.reparam.runtime.layout import Layout
from coda_inductor.tree import record


class Statistics(NamedTuple):
    """Of each row of scores. None where no term needs it."""

    logsumexp: Any
    picked: Any
    total: Any
    negentropy: Any


def _value(term: LossTerm, rows: Statistics, labels: Any, vocabulary: int) -> Tensor:
    if term.name == "log_probability":
        return rows.picked - rows.logsumexp
    if term.name != "cross_entropy":
        value = rows.negentropy + rows.logsumexp if term.name == "expectation" else getattr(rows, term.name)
        return value if term.factor == 1 else value * term.factor
    losses = rows.logsumexp - rows.picked
    if not is_constant(term.label_smoothing, 0):
        losses = losses + (rows.picked - rows.total / vocabulary) * term.label_smoothing
    counted = labels != term.ignore_index
    losses = torch.where(counted, losses, 0.0)
    if term.reduction == "none":
        return losses
    return losses.sum() if term.reduction == "sum" else losses.sum() / counted.sum()


def _ignored(terms: Sequence[LossTerm], labels: Tensor) -> Tensor | None:
    """The rows that all of `terms` ignore. None if one of them ignores nothing."""
    if not terms or any(term.name != "cross_entropy" for term in terms):
        return None
    return functools.reduce(torch.logical_and, (labels == term.ignore_index for term in terms))


@record
class LossTerms(NamedTuple):
    terms: tuple[LossTerm, ...]
    layouts: tuple[Layout, ...]
    selection: tuple[tuple[int, int | None, int | None], ...]
    """Axis, start and stop of each slice that picks the rows which are read."""

    @property
    def need_logsumexp(self) -> bool:
        return any(term.name != "picked" for term in self.terms)

    @property
    def need_total(self) -> bool:
        return any(not is_constant(term.label_smoothing, 0) for term in self.terms)

    @property
    def need_negentropy(self) -> bool:
        return any(term.name in ("negentropy", "expectation") for term in self.terms)

    def vector(self, operand: PerRow, shape: Sequence[int], device: torch.device) -> Tensor:
        """A number for every row: one where the row is not selected."""
        values = precise(operand.tensor if operand.shape else operand.tensor.reshape(()))  # which may be on the CPU
        values = values * torch.ones(operand.shape or shape, dtype=values.dtype, device=device)
        return self._in_all_rows(values, shape, 1) if operand.selected else values.reshape(-1)

    def spread(self, labels: Tensor, shape: Sequence[int]) -> Tensor:
        """A label for every row: zero where the row is not selected, or where every term ignores it."""
        ignored = _ignored([term for term in self.terms if term.name not in UNLABELLED], labels)
        return self._in_all_rows(labels if ignored is None else torch.where(ignored, 0, labels), shape)

    def counted(self, labels: Tensor | None, shape: Sequence[int], device: torch.device) -> Tensor:
        """Whether any term reads each row."""
        if labels is not None and (ignored := _ignored(self.terms, labels)) is not None:
            return self._in_all_rows(~ignored, shape)
        return self._in_all_rows(self._select(torch.ones(shape, dtype=torch.bool, device=device)), shape)

    def _in_all_rows(self, values: Tensor, shape: Sequence[int], elsewhere: int = 0) -> Tensor:
        if not self.selection:
            return values.reshape(-1)
        spread = values.new_full(shape, elsewhere)
        selected = self._select(spread)
        selected.copy_(values.reshape(selected.shape))
        return spread.reshape(-1)

    def read(self, rows: Statistics, labels: Tensor | None, shape: Sequence[int], vocabulary: int) -> list[Tensor]:
        if self.selection:
            rows = Statistics(*(None if row is None else self._select(row.view(shape)).reshape(-1) for row in rows))
        labels = None if labels is None else labels.reshape(-1)
        pairs = zip(self.terms, self.layouts, strict=True)
        return [layout.restore(_value(term, rows, labels, vocabulary)) for term, layout in pairs]

    def _select(self, rows: Tensor) -> Tensor:
        for axis, start, stop in self.selection:
            rows = rows[(*[slice(None)] * axis, slice(start, stop))]
        return rows

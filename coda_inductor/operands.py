"""How a model stores its layers. A field holds a node while a graph is matched, and its value while a region runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.tree import record

Held = Any
"""A tensor or its node, or None where the model has none."""
Number = Any
"""A float. Under ``dynamic=True`` it can be a symbolic one, or its node."""


@record
class Dropout(NamedTuple):
    p: float
    dtype: torch.dtype
    """That of the model's own call, on which the numbers that it draws depend."""
    order: int
    """Among the dropouts of its graph, and then of its region."""
    free: bool = False
    """Whether it may draw other numbers than PyTorch would."""


@record
class Adapter(NamedTuple):
    """``scale * (low @ weight.T + bias)``, added to a linear layer's result.

    Either `low` comes in, or it is ``dropout(input) @ down.T``. Once prepared, that one has the scales, and the layer
    the bias.
    """

    low: Held
    weight: Held
    scale: Number = 1.0
    down: Held = None
    dropout: Any = None
    """A `Dropout`, or once prepared which elements it keeps."""
    bias: Held = None


@record
class Linear(NamedTuple):
    """``input @ weight[features].T + bias[features]``, and its adapters.

    Once prepared, `weight` is an ``[out, in]`` view of this layer's features in `dtype`.
    """

    weight: Held
    """``[out, in]``, or ``[in, out]`` if `transposed`. Experts have a stack of those, and of biases."""
    bias: Held
    adapters: tuple[Adapter, ...]
    dtype: torch.dtype
    """What the GEMM runs in. Under autocast the input and the weight may have another dtype."""
    transposed: bool = False
    features: tuple[int, int] | None = None
    """Start and stop, where one stored weight holds several layers. The layers of one weight then cover all of it."""

    @property
    def width(self) -> int:
        """Of its result, once prepared."""
        return self.weight.shape[0]


@record
class Routing(NamedTuple):
    """Which experts each row goes through: those that it has `chosen`, or the one before whose end it lies."""

    chosen: Held = None
    weights: Held = None
    """Both hold `per_token` values for each row, in any shape. A number that is no expert's chooses none."""
    per_token: int = 1
    ends: Held = None


@record
class Norm(NamedTuple):
    """``x * rsqrt(mean(x^2) + eps) * (gain_offset + gain) + shift``. Once prepared, `gain` includes its offset."""

    centred: bool
    """A layernorm first subtracts the mean from x, and an rmsnorm does not."""
    gain: Held
    shift: Held
    eps: Number
    gain_offset: float = 0.0
    modulation: tuple[tuple[str, Held], ...] = ()
    """Each ``mul`` or ``add`` of a vector for each sample that follows. Once prepared, `gain` and `shift` include them,
    and are matrices if there are several samples."""


@record
class Factor(NamedTuple):
    """For each rotated column j of a head, the factor ``signs[j] * table[..., columns[j]]``. It needs no gradient."""

    table: Held
    columns: tuple[int, ...]
    """Into the last axis; for a complex table, into that of ``view_as_real(table).flatten(-2)``."""
    signs: tuple[int, ...]
    row_axes: tuple[int | None, ...]
    """For each of the linear layer's row axes, the table's axis that runs along it, or None where it is broadcast.
    The table's other axes, but the last, have size one."""
    unrotated: tuple[int, int] | None = None
    """A row axis, and how many first places along it come before the table's."""


@record
class LossTerm(NamedTuple):
    """One number for each row of scores, or their mean or sum. A label must be in the vocabulary, unless ignored."""

    name: str
    """``cross_entropy`` (of class indices, with no weights), ``picked``, ``log_probability`` or an `UNLABELLED`."""
    ignore_index: Number = -100
    reduction: str = "none"
    label_smoothing: Number = 0.0
    factor: float = 1.0
    """Of an `UNLABELLED` one."""


UNLABELLED = ("logsumexp", "negentropy", "expectation")
"""The last two are ``sum(p * log(p))`` and ``sum(p * scores)``."""


@record
class PerRow(NamedTuple):
    """An operand of a head's scores that is the same along the vocabulary, such as a temperature."""

    tensor: Held
    shape: tuple[Any, ...]
    """To which it broadcasts, with a one for the vocabulary. Empty if it has one element."""
    selected: bool
    """Whether those are only the rows that the loss reads."""


def precise(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype of an epilogue's values."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def is_constant(number: Number, value: float) -> bool:
    return isinstance(number, int | float) and number == value


def total(values: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, values) if values else None

"""What `patterns` finds in a graph, and `reparam` rewrites. A match points at nodes and changes none.

A tensor's last axis holds its features; the others, flattened, are the *rows* (tokens). Every match is sound on its
own: its nodes run under one grad mode and one autocast state, nothing writes to or hooks a tensor that it reads or
makes, and one call placed among its nodes can stand for them all. Nodes inside a match have no reader outside it,
except those that a field names as an output.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch.fx import Node

from coda_inductor.epilogue.program import Formula, Pairing, Role
from coda_inductor.findings import Declined, Kind, Source

NormKind = Literal["rmsnorm", "layernorm"]
Scalar = float | Node
"""A number from the graph. Under ``dynamic=True`` it can be a node whose value is a SymFloat."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """``scale * linear(low, weight)``, added to a linear layer's result.

    In a projection with a norm, ``low = linear(norm, down)`` is part of the match. Elsewhere it is computed outside.
    """

    low: Node
    weight: Node
    scale: Scalar
    down: Node | None = None
    """``[rank, in]``. None if that layer has a bias, a scale or another layout."""


@dataclass(frozen=True, eq=False)
class Linear:
    """``input @ weight[features].T + bias[features]``, and its adapters."""

    input: Node
    weight: Node
    """``[out, in]``, or ``[in, out]`` if `transposed`."""
    bias: Node | None
    output: Node
    dtype: torch.dtype
    """What the GEMM runs in. Under autocast the input and the weight may have another dtype."""
    source: Source
    transposed: bool = False
    features: tuple[int, int] | None = None
    """Start and stop, where one stored weight holds several layers. The layers of one weight then cover all of it."""
    adapters: tuple[Adapter, ...] = ()


@dataclass(frozen=True, eq=False)
class Norm:
    """``x * rsqrt(mean(x^2) + eps) * (gain_offset + gain) + shift``; a layernorm first subtracts the mean from x."""

    kind: NormKind
    input: Node
    gain: Node | None
    """One value for each feature. None stands for a factor of one."""
    eps: Scalar
    output: Node
    source: Source
    gain_offset: float = 0.0
    shift: Node | None = None


@dataclass(frozen=True)
class Factor:
    """For each rotated column j of a head, the factor ``signs[j] * table[..., columns[j]]``. It needs no gradient."""

    table: Node
    columns: tuple[int, ...]
    """Into the last axis; for a complex table, into that of ``view_as_real(table).flatten(-2)``."""
    signs: tuple[int, ...]
    row_axes: tuple[int | None, ...]
    """For each of the linear layer's row axes, the table's axis that runs along it, or None where it is broadcast.
    The table's other axes, but the last, have size one."""


@dataclass(frozen=True, eq=False)
class Plain:
    """A linear layer whose result is read as it is."""

    linear: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (self.linear,)


@dataclass(frozen=True, eq=False)
class HeadsResult:
    """`node` is ``heads.permute(axes)``, for `heads` of the shape ``[*rows, heads, head_size]``."""

    node: Node
    axes: tuple[int, ...]
    rotated: bool = True
    strides_matter: bool = True
    """Whether a reader could tell how it lies in memory."""


@dataclass(frozen=True, eq=False)
class Rope:
    """In each head of ``z = norm(linear)``: ``z[j] * own[j] + z[partner(j)] * cross[j]``.

    Past the pairing's span it is ``z[j]``. There is at most one norm, over each head or over all of them.
    """

    linear: Linear
    pairing: Pairing
    own: Factor
    cross: Factor
    results: tuple[HeadsResult, ...]
    """Several, and no norm, where one weight holds q, k and v, and they take turns head by head."""
    source: Source
    head_norm: Norm | None = None
    wide_norm: Norm | None = None
    counts: bool = True
    """Whether it stands for its attention's site in a report. One rotation does, if all of that attention's match."""
    kind: ClassVar[Kind] = "rope"

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (self.linear,)


@dataclass(frozen=True, eq=False)
class Map:
    """A formula whose arguments are the results of `linears`, and then `operands`. Its backward is derived."""

    kind: Kind
    linears: tuple[Linear, ...]
    formula: Formula
    output: Node
    """In the GEMM's dtype. It may split the features into several axes, but keeps their order."""
    source: Source
    operands: tuple[tuple[Role, Node], ...] = ()
    """A ``column`` vector, repeated if it is shorter than a row; a ``row`` vector; or a ``tile`` like `output`."""
    tail: Linear | None = None
    """The linear layer that is the only reader of `output`, if there is one. It is part of the match."""


@dataclass(frozen=True, eq=False)
class CrossEntropy:
    """``F.cross_entropy`` of the selected rows with class indices, and no class weights."""

    output: Node
    ignore_index: int | Node
    reduction: str
    label_smoothing: Scalar


@dataclass(frozen=True, eq=False)
class RowStatistic:
    """One number for each selected row, in the shape and dtype of `output`. Every label must be in the vocabulary."""

    output: Node
    name: Literal["logsumexp", "picked", "log_probability"]


@dataclass(frozen=True, eq=False)
class Loss:
    """A head whose scores, ``scores(logits(linear))``, are only reduced along the vocabulary."""

    linear: Linear
    logits: Node
    """The last value in the GEMM's dtype and shape, or a wider copy that is returned. Anything may read it."""
    logits_formula: Formula | None
    """From the linear layer to `logits`: a scale or a soft cap."""
    scores_formula: Formula | None
    """From `logits` to what the readers reduce, casts aside: a temperature."""
    selection: tuple[tuple[int, int | None, int | None], ...]
    """Axis, start and stop of each slice of the rows between `logits` and the readers."""
    labels: Node | None
    """int64, one for each selected row in order, in any shape. None if no reader picks."""
    readers: tuple[CrossEntropy | RowStatistic, ...]
    source: Source
    kind: ClassVar[Kind] = "loss"

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (self.linear,)


Branch = Plain | Rope | Map | Loss


@dataclass(frozen=True, eq=False)
class Projection:
    """Linear layers of one dtype that read the same rows, and what follows each.

    With a `norm`, they and their adapters are all the readers of its output (views that keep rows and features
    aside). A `Loss`, or a `Map` with a tail, is the only branch of its projection. Without a norm, some branch is not
    `Plain`.
    """

    norm: Norm | None
    branches: tuple[Branch, ...]


@dataclass(frozen=True, eq=False)
class Residual:
    """``residual + scale * norm(linear)``, all of one shape. `linear` may be a `Map`'s tail, and is in no branch."""

    linear: Linear
    residual: Node
    output: Node
    source: Source
    scale: Scalar = 1.0
    norm: Norm | None = None
    next_norm: Norm | None = None
    """The norm of a `Projection` that reads `output`, if its gain can be read here and nothing comes between."""


@dataclass(frozen=True)
class Matches:
    """In graph order."""

    projections: tuple[Projection, ...]
    residuals: tuple[Residual, ...]
    declined: tuple[Declined, ...]

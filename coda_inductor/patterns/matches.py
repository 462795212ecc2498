"""What `patterns` finds in a graph, and `reparam` rewrites. A match points at nodes and changes none.

A tensor's last axis holds its features; the others, flattened, are the *rows* (tokens). Every match is sound on its
own: its nodes run under one grad mode and one autocast state, nothing writes to or hooks a tensor that it reads or
makes, and one call placed among its nodes can stand for them all. The nodes of its `cover` have no reader outside it,
except those that are shared, or that a field names as an output.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch.fx import Node

from coda_inductor.epilogue.program import Formula, Pairing, Role
from coda_inductor.findings import Declined, Kind, Site, Source
from coda_inductor.graph.barriers import Cover
from coda_inductor.operands import Dropout, Factor, Linear, LossTerm, Norm, Number, PerRow, Routing


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear layer where the graph runs it."""

    linear: Linear
    input: Node
    output: Node
    source: Source
    cover: Cover
    opened: Layer | None = None
    """The same without its adapters' first layers, whose results then come in."""

    @property
    def dtype(self) -> torch.dtype:
        return self.linear.dtype

    def extended(self, output: Node, cover: Cover, **operands: Any) -> Layer:
        """This layer and the nodes of `cover`, which end in `output` and amount to these `operands`."""
        return replace(self, linear=self.linear._replace(**operands), output=output, cover=self.cover | cover)


@dataclass(frozen=True, eq=False)
class NormLayer:
    """In a projection, its cover also holds the views of its result."""

    operands: Norm
    input: Node
    output: Node
    source: Source
    cover: Cover
    shared: frozenset[Node] = frozenset()
    """Its result and those views, if more than the projection's layers read them."""

    @property
    def kind(self) -> Kind:
        return "layernorm" if self.operands.centred else "rmsnorm"


@dataclass(frozen=True, eq=False)
class _OfOneLayer:
    layer: Layer

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (self.layer,)


class Plain(_OfOneLayer):
    """A linear layer whose result is read as it is."""

    @property
    def cover(self) -> Cover:
        return self.layer.cover


@dataclass(frozen=True, eq=False)
class HeadsResult:
    """`node` is ``heads.permute(axes)``, for `heads` of the shape ``[*rows, heads, head_size]``."""

    node: Node
    axes: tuple[int, ...]
    strides_matter: bool = True
    """Whether a reader could tell how it lies in memory."""


@dataclass(frozen=True, eq=False)
class Rope(_OfOneLayer):
    """In each head of ``z = norm(layer)``: ``z[j] * own[j] + z[partner(j)] * cross[j]``.

    Past the pairing's span it is ``z[j]``. There is at most one norm, over each head or over all of them.
    """

    pairing: Pairing
    own: Factor
    cross: Factor
    results: tuple[HeadsResult, ...]
    """Several where they take turns head by head in one weight: q, k and v, or q and its output gate."""
    source: Source
    cover: Cover
    rotating: tuple[bool, ...] = (True,)
    """For each of the pairing's periods in one head of all the results: whether it is normed and rotated."""
    order: tuple[int, ...] | None = None
    """Given if a period that is rotated first puts its columns in this order."""
    head_norm: NormLayer | None = None
    wide_norm: NormLayer | None = None
    counts: bool = True
    """Whether it stands for its attention's site in a report. One rotation does, if all of that attention's match."""
    kind: ClassVar[Kind] = "rope"


@dataclass(frozen=True, eq=False)
class Map:
    """A formula whose arguments are the results of `layers`, and then `operands`. Its backward is derived."""

    kind: Kind
    layers: tuple[Layer, ...]
    formula: Formula
    output: Node
    """In the GEMM's dtype, or its layers' wider one. It may split the features into axes, but keeps their order."""
    source: Source
    cover: Cover
    """Without the tail's."""
    operands: tuple[tuple[Role, Node], ...] = ()
    """A ``column`` vector, repeated if it is shorter than a row; a ``row`` vector; or a ``tile`` like `output`."""
    tail: Layer | None = None
    """The linear layer that is the only reader of `output`, if there is one. It is part of the match."""


@dataclass(frozen=True, eq=False)
class Loss(_OfOneLayer):
    """A head whose scores, ``scores(logits(layer))``, are only reduced along the vocabulary."""

    logits: Node
    """The last value in the GEMM's dtype and shape, or a wider copy that is returned. Anything may read it."""
    logits_formula: Formula | None
    """From the linear layer to `logits`: a scale or a soft cap."""
    scores_formula: Formula | None
    """From `logits` to what the terms reduce, casts aside: a temperature."""
    selection: tuple[tuple[int, int | None, int | None], ...]
    """Axis, start and stop of each slice of the rows between `logits` and the terms."""
    labels: Node | None
    """int64, one for each selected row in order, in any shape. None if no term picks."""
    terms: dict[Node, LossTerm]
    """By their results, in graph order."""
    source: Source
    cover: Cover
    per_row: tuple[PerRow, ...] = ()
    """The further arguments of `scores_formula`."""
    kind: ClassVar[Kind] = "loss"


Branch = Plain | Rope | Map | Loss


@dataclass(frozen=True, eq=False)
class Projection:
    """Linear layers of one dtype that read the same rows, and what follows each.

    They read the `norm` if there is one, through views that keep rows and features. A `Loss`, or a `Map` with a tail,
    is the only branch of its projection. Without a norm, some branch is not `Plain`.
    """

    norm: NormLayer | None
    branches: tuple[Branch, ...]

    @property
    def tail(self) -> Layer | None:
        return getattr(self.branches[0], "tail", None)

    @property
    def normed(self) -> list[Node]:
        """The norm's result, if it is an output too."""
        return [self.norm.output] if self.norm and self.norm.shared else []

    @property
    def cover(self) -> Cover:
        return Cover().union(part.cover for part in (self.norm, *self.branches, self.tail) if part)

    @property
    def sites(self) -> list[Site]:
        parts: Any = (self.norm, *self.branches)
        return [(x.kind, x.source) for x in parts if hasattr(x, "kind") and getattr(x, "counts", True)]


@dataclass(frozen=True, eq=False)
class Residual:
    """``residual + scale * dropout(norm(layer)) * prod(vectors)``. `layer` may be a `Map`'s tail, and is no branch."""

    layer: Layer
    residual: Node
    output: Node
    source: Source
    cover: Cover
    scale: Number = 1.0
    norm: NormLayer | None = None
    vectors: tuple[tuple[Role, Node], ...] = ()
    """Each is broadcast: a ``column`` along the rows, a ``lookup`` along a sample's, a ``row`` along the columns."""
    dropout: Dropout | None = None
    next_norm: NormLayer | None = None
    """The norm of a `Projection` that reads `output`, if its gain can be read here and nothing comes between."""

    @property
    def sites(self) -> list[Site]:
        return [("residual", self.source), *([(self.norm.kind, self.norm.source)] if self.norm else [])]


@dataclass(frozen=True, eq=False)
class Experts:
    """Stacks of `linears`, a formula of their results, and a stack for a `tail`, on rows that `routing` shares out.

    Where one layer gives the formula two arguments, those take turns in its columns.
    """

    input: Node
    routing: Routing
    linears: tuple[Linear, ...]
    formula: Formula
    tail: Layer
    """Its output is each row's sum, and its cover that of the whole match but for the residual."""
    source: Source
    residual: Residual | None = None

    @property
    def output(self) -> Node:
        return (self.residual or self.tail).output

    @property
    def cover(self) -> Cover:
        return (self.residual or self.tail).cover

    @property
    def sites(self) -> list[Site]:
        return [("experts", self.source), *(self.residual.sites if self.residual else ())]


@dataclass(frozen=True)
class Matches:
    """In graph order."""

    projections: tuple[Projection, ...]
    residuals: tuple[Residual, ...]
    experts: tuple[Experts, ...]
    declined: tuple[Declined, ...]

    @property
    def all(self) -> list[Projection | Residual | Experts]:
        return [*self.projections, *self.residuals, *self.experts]

"""Describes matches as regions. Where a region will hold a tensor or a number, its description has the node."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.findings import Refusal, Site
from coda_inductor.graph.barriers import Cover
from coda_inductor.graph.codes import SECOND_READER
from coda_inductor.graph.nodes import example, storages
from coda_inductor.operands import Adapter, Dropout, Norm
from coda_inductor.patterns import matches
from coda_inductor.reparam.algebra.branches import Branch, Extra, Map, Plain
from coda_inductor.reparam.algebra.join import Join
from coda_inductor.reparam.algebra.losses import LossTerms
from coda_inductor.reparam.algebra.norm import Input, Next
from coda_inductor.reparam.algebra.rope import Rope, Table
from coda_inductor.reparam.regions.experts import Experts
from coda_inductor.reparam.regions.head import LossHead
from coda_inductor.reparam.regions.mlp import Mlp
from coda_inductor.reparam.regions.projection import Projection
from coda_inductor.reparam.regions.protocol import Region
from coda_inductor.reparam.regions.residual import Residual
from coda_inductor.reparam.runtime.layout import Layout, inverse

_WIDE = 4
"""Results this many times as wide as the input cost more to read again than a pass after the backward's GEMM does."""
_LARGE_WEIGHTS = 2**23
"""Reading so many elements takes longer than the two launches of such a pass."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """One call that stands for some matches."""

    region: Region
    outputs: tuple[Node, ...]
    sites: list[Site]
    cover: Cover
    detached: bool = False
    """Whether the first result gets its gradient outside the graph."""
    lazy: bool = False
    """Whether it is computed there too."""
    scores: bool = False
    """Whether it is a head or a router. Only FP8 asks."""


def of_residual(match: matches.Residual, following: matches.Projection | None) -> Candidate:
    """`following` is the projection whose norm will take its state from it."""
    region = Residual(Input(match.layer.input), match.layer.linear, _join(match, following), layout(match.output))
    return Candidate(_numbered(region), (match.output,), match.sites, match.cover)


def of_projection(
    match: matches.Projection,
    residual: matches.Residual | None,
    following: matches.Projection | None,
    *,
    hand_on: bool,
    returned: Container[Any],
) -> Candidate:
    """`residual` is the sum that the match's tail goes into. `returned` holds the storages that leave the graph."""
    layers = [layer for branch in match.branches for layer in branch.layers]
    x = match.norm.input if match.norm else min(layer.input for layer in layers)
    input = Input(x, _norm(match.norm))
    passed = layout(x) if hand_on else None
    normed, found = layout(match.normed[0]) if match.normed else None, match.sites
    late = _outweighs_its_rows(input, layers)
    region: Region
    match match.branches:
        case [matches.Loss() as loss]:
            outputs = (loss.logits, *loss.terms)
            region = _head(input, loss)._replace(normed=normed)
        case [matches.Map(tail=matches.Layer() as tail) as branch]:
            outputs = (residual.output if residual else tail.output,)
            found += residual.sites if residual else []
            join = _join(residual, following) if residual else None
            join = join._replace(residual=None) if join and join.residual in match.normed else join
            region = Mlp(input, _map(branch), tail.linear, join, layout(outputs[0]), normed, passed, late)
        case _:
            branches, results = zip(*map(_branch, match.branches), strict=True)
            outputs, layouts = zip(*(item for own in results for item in own.items()), strict=True)
            late = late or _is_late(x, results, branches, returned)
            region = Projection(input, branches, layouts, normed, passed, late)
    if match.norm and match.norm.shared.intersection(tree.find(region, Node)):
        raise Refusal(SECOND_READER, "the norm's result is also an operand of the layers that read it")
    cover = match.cover | residual.cover if residual else match.cover
    return Candidate(_numbered(region), (*outputs, *match.normed), found, cover)


def of_experts(match: matches.Experts) -> Candidate:
    join = _join(match.residual, None) if match.residual else None
    parts = (match.routing, match.linears, match.formula, match.tail.linear, join, layout(match.output))
    return Candidate(Experts(Input(match.input), *parts), (match.output,), match.sites, match.cover)


def drawing_freely(candidate: Candidate) -> Candidate:
    """Each adapter has a mask as large as its layer's input, so those get the cheapest draws."""

    def free(adapter: Adapter) -> Adapter:
        return adapter._replace(dropout=adapter.dropout and adapter.dropout._replace(free=True))

    return replace(candidate, region=tree.replace(candidate.region, Adapter, free))


def _numbered(region: Any) -> Any:
    """With its dropouts counted from zero, so that it equals the same region in another layer."""
    orders = sorted({dropout.order for dropout in tree.find(region, Dropout)})
    return tree.replace(region, Dropout, lambda dropout: dropout._replace(order=orders.index(dropout.order)))


def _outweighs_its_rows(input: Input, layers: Sequence[matches.Layer]) -> bool:
    """Before the GEMM, a mean or a shift costs a pass over the weights, and after it about four over the rows."""
    if input.norm is None or not (input.norm.centred or input.norm.shift is not None):
        return False
    *rows, depth = example(input.x).shape
    width = sum(private.typical(example(layer.output).shape[-1]) for layer in layers)
    return width * private.typical(depth) >= _LARGE_WEIGHTS and statically_known_true(width > 4 * math.prod(rows))


def _is_late(x: Node, results: Sequence[Iterable[Node]], branches: Sequence[Branch], returned: Container[Any]) -> bool:
    """Eager's backward does not read a linear layer's result, so a caller may overwrite one that it is given."""
    read = [output for own, branch in zip(results, branches, strict=True) if not branch.reads_z for output in own]
    if any(example(output).untyped_storage() in returned for output in read):
        return True
    width = sum(private.typical(example(output).shape[-1]) for own in results for output in own)
    return all(isinstance(branch.step, Plain) for branch in branches) and width > _WIDE * private.typical(
        example(x).shape[-1]
    )


def layout(node: Node, axes: tuple[int, ...] | None = None, *, gaps: bool = False) -> Layout:
    """The layout of `node`'s value, which is a view's permutation by `axes`. A view with `gaps` must be copied."""
    value = example(node)
    natural = tuple(range(value.dim())) if axes is None else inverse(axes)
    order = tuple(sorted(natural, key=lambda axis: -private.typical(value.stride(axis))))
    matters = [axis for axis in natural if not (isinstance(value.shape[axis], int) and value.shape[axis] == 1)]
    same = not all(map(private.typical, value.shape)) or [axis for axis in order if axis in matters] == matters
    return Layout(tuple(value.shape[axis] for axis in natural), value.dtype, axes, None if same and not gaps else order)


def _norm(match: matches.NormLayer | None) -> Norm | None:
    return match.operands if match else None


def _join(match: matches.Residual, following: matches.Projection | None) -> Join:
    vectors = tuple(Extra(*vector) for vector in match.vectors)
    join = Join(match.residual, match.scale, example(match.output).dtype, _norm(match.norm), vectors, match.dropout)
    if following is None or following.norm is None:
        return join
    norm, dtype = following.norm.operands._replace(shift=None), following.branches[0].layers[0].dtype
    if dtype == torch.float16 or (following.normed and not isinstance(following.branches[0], matches.Loss)):
        return join  # The GEMM will read the norm's result, whose pass can take the statistics too.
    # A variance from fp32 sums is exact enough beside a 16-bit GEMM, but not beside one that is in fp32 itself.
    # Behind a norm or a gate the mean is not known beforehand, and Inductor's pass can take the statistics itself.
    is_gated = any(vector.role == "lookup" for vector in vectors)
    if norm.centred and (match.layer.dtype == torch.float32 or match.norm or is_gated):
        return join
    return join._replace(next=Next(norm, dtype))


def _branch(match: matches.Branch) -> tuple[Branch, dict[Node, Layout]]:
    """The branch, and its results in order."""
    match match:
        case matches.Plain(layer):
            return Branch(Plain((layer.linear,))), {layer.output: layout(layer.output)}
        case matches.Map(output=output):
            return Branch(_map(match)), {output: layout(output)}
        case matches.Rope():
            return _rope(match)
    raise AssertionError("a loss is the only branch of its projection")


def _map(match: matches.Map) -> Map:
    extras = tuple(Extra(*operand) for operand in match.operands)
    return Map(tuple(layer.linear for layer in match.layers), match.formula, extras)


def _rope(match: matches.Rope) -> tuple[Branch, dict[Node, Layout]]:
    results = {}
    for result in match.results:
        is_view = storages([result.node]) == storages([match.layer.output])
        held = layout(result.node, result.axes, gaps=len(match.results) > 1 and not is_view)
        results[result.node] = held if result.strides_matter else held._replace(order=None)
    rows, size = held.shape[:-2], match.pairing.period
    own, cross = Table(match.own, rows, size, 1.0), Table(match.cross, rows, size, 0.0)
    rope = Rope((match.layer.linear,), match.pairing, own, cross, _norm(match.head_norm), match.rotating, match.order)
    turns = tuple(int(one.shape[-1]) for one in results.values()) if len(results) > 1 else None
    return Branch(rope, _norm(match.wide_norm), turns), results


def _head(input: Input, match: matches.Loss) -> LossHead:
    formulas = match.logits_formula, match.scores_formula
    reading = LossTerms(tuple(match.terms.values()), tuple(map(layout, match.terms)), match.selection)
    return LossHead(input, match.layer.linear, *formulas, match.labels, reading, layout(match.logits), match.per_row)

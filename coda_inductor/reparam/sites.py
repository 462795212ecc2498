"""Describes matches as regions. Where a region will hold a tensor or a number, its description has the node."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from coda_inductor import torch_private as private
from coda_inductor.findings import Kind, Refusal, Source
from coda_inductor.graphs import example, storages
from coda_inductor.patterns import matches
from coda_inductor.reparam import codes, tree
from coda_inductor.reparam.branches import Branch, Map, NormedRope, Plain, Rope
from coda_inductor.reparam.call import Region
from coda_inductor.reparam.head import Head
from coda_inductor.reparam.mlp import Mlp
from coda_inductor.reparam.norm import Next
from coda_inductor.reparam.operands import Adapter, Extra, Input, Layout, Linear, Norm, inverse
from coda_inductor.reparam.projection import Projection
from coda_inductor.reparam.readers import Reader, Readers
from coda_inductor.reparam.residual import Join, Residual
from coda_inductor.reparam.tables import Table

_WIDE = 4
"""Results this many times as wide as the input cost more to read again than a pass after the backward's GEMM does."""


@dataclass(frozen=True, eq=False)
class Site:
    """One call that stands for some matches."""

    region: Region
    input: Node
    outputs: tuple[Node, ...]
    kinds: tuple[tuple[Kind, Source], ...]


def kinds(projection: matches.Projection) -> list[tuple[Kind, Source]]:
    """The sites that a report counts."""
    found: list[tuple[Kind, Source]] = [(projection.norm.kind, projection.norm.source)] if projection.norm else []
    for branch in projection.branches:
        if not isinstance(branch, matches.Plain) and getattr(branch, "counts", True):
            found.append((branch.kind, branch.source))
    return found


def residual_kinds(residual: matches.Residual) -> list[tuple[Kind, Source]]:
    norm = residual.norm
    return [("residual", residual.source), *([(norm.kind, norm.source)] if norm else [])]


def of_residual(match: matches.Residual, following: matches.Projection | None) -> Site:
    """`following` is the projection whose norm will take hints from it."""
    region = Residual(_held(match.linear.input), _linear(match.linear), _join(match, following), layout(match.output))
    return Site(_with_adapters(region, None), match.linear.input, (match.output,), tuple(residual_kinds(match)))


def of_projection(
    match: matches.Projection,
    residual: matches.Residual | None,
    following: matches.Projection | None,
    *,
    hand_on: bool,
    returned: Container[Any],
) -> Site:
    """`residual` is the sum that the match's tail goes into. `returned` holds the storages that leave the graph."""
    linears = [linear for branch in match.branches for linear in branch.linears]
    if match.norm and linears[0].dtype == torch.float16:
        raise Refusal(codes.HEADROOM, "the GEMM after the norm is in float16")
    x = match.norm.input if match.norm else min(linear.input for linear in linears)
    source = Input(_held(x), _optional_norm(match.norm))
    passed = layout(x) if hand_on else None
    found = kinds(match)
    region: Region
    match match.branches:
        case [matches.Loss() as loss]:
            outputs = (loss.logits, *(reader.output for reader in loss.readers))
            region = _head(source, loss)
        case [matches.Map(tail=matches.Linear() as tail) as branch]:
            outputs = (residual.output if residual else tail.output,)
            found += residual_kinds(residual) if residual else []
            join = _join(residual, following) if residual else None
            region = Mlp(source, _map(branch), _linear(tail), join, layout(outputs[0]), passed)
        case _:
            branches, results = zip(*map(_branch, match.branches), strict=True)
            outputs, layouts = zip(*(item for own in results for item in own.items()), strict=True)
            region = Projection(source, branches, layouts, passed, _is_late(x, results, branches, returned))
    return Site(_with_adapters(region, match.norm), x, outputs, tuple(found))


def _with_adapters(region: Region, norm: matches.Norm | None) -> Region:
    """An adapter's first layer is inside the region if it reads the region's norm. Otherwise its result comes in."""
    return tree.replace(region, Adapter, lambda one: one._replace(low=None) if norm else one._replace(down=None))


def _is_late(x: Node, results: Sequence[Iterable[Node]], branches: Sequence[Branch], returned: Container[Any]) -> bool:
    """Eager's backward does not read a linear layer's result, so a caller may overwrite one that it is given."""
    read = [output for own, branch in zip(results, branches, strict=True) if not branch.reads_z for output in own]
    if any(example(output).untyped_storage() in returned for output in read):
        return True
    width = sum(_hint(example(output).shape[-1]) for own in results for output in own)
    return all(isinstance(branch, Plain) for branch in branches) and width > _WIDE * _hint(example(x).shape[-1])


def layout(node: Node, axes: tuple[int, ...] | None = None, *, gaps: bool = False) -> Layout:
    """The layout of `node`'s value, which is a view's permutation by `axes`. A view with `gaps` must be copied."""
    value = example(node)
    natural = tuple(range(value.dim())) if axes is None else inverse(axes)
    order = tuple(sorted(natural, key=lambda axis: -_hint(value.stride(axis))))
    matters = [axis for axis in natural if not (isinstance(value.shape[axis], int) and value.shape[axis] == 1)]
    same = not all(map(_hint, value.shape)) or [axis for axis in order if axis in matters] == matters
    return Layout(tuple(value.shape[axis] for axis in natural), value.dtype, axes, None if same and not gaps else order)


def _hint(size: Any) -> int:
    if (hint := private.number_hint(size)) is None:
        raise Refusal(codes.SIZE, f"the size {size} depends on a tensor's values")
    return hint


def _held(node: Any) -> Any:
    """`node`, in a field that is typed for its value."""
    return node


def _linear(match: matches.Linear) -> Linear:
    adapters = tuple(Adapter(_held(x.low), _held(x.weight), x.scale, _held(x.down)) for x in match.adapters)
    return Linear(_held(match.weight), _held(match.bias), adapters, match.dtype, match.transposed, match.features)


def _norm(match: matches.Norm) -> Norm:
    return Norm(match.kind == "layernorm", _held(match.gain), _held(match.shift), match.eps, match.gain_offset)


def _optional_norm(match: matches.Norm | None) -> Norm | None:
    return None if match is None else _norm(match)


def _join(match: matches.Residual, following: matches.Projection | None) -> Join:
    join = Join(_held(match.residual), match.scale, example(match.output).dtype, _optional_norm(match.norm))
    if following is None or following.norm is None:
        return join
    norm, dtype = _norm(following.norm)._replace(shift=None), following.branches[0].linears[0].dtype
    # A variance from fp32 sums is exact enough beside a 16-bit GEMM, but not beside one that is in fp32 itself.
    # Behind a norm no part of the mean is known beforehand, and Inductor's pass can take the statistics itself.
    if norm.centred and (match.linear.dtype == torch.float32 or match.norm):
        return join
    return join._replace(next=Next(norm, dtype))


def _branch(match: matches.Branch) -> tuple[Branch, dict[Node, Layout]]:
    """The branch, and its results in order."""
    match match:
        case matches.Plain(linear):
            return Plain((_linear(linear),)), {linear.output: layout(linear.output)}
        case matches.Map(output=output):
            return _map(match), {output: layout(output)}
        case matches.Rope():
            return _rope(match)
    raise AssertionError("a loss is the only branch of its projection")


def _map(match: matches.Map) -> Map:
    operands = tuple(Extra(role, _held(node)) for role, node in match.operands)
    return Map(tuple(map(_linear, match.linears)), match.formula, operands)


def _rope(match: matches.Rope) -> tuple[Branch, dict[Node, Layout]]:
    results = {}
    for result in match.results:
        is_view = storages([result.node]) == storages([match.linear.output])
        held = layout(result.node, result.axes, gaps=len(match.results) > 1 and not is_view)
        results[result.node] = held if result.strides_matter else held._replace(order=None)
    own, cross = (
        _held(Table(_held(f.table), f.columns, f.signs, f.row_axes, held.shape[:-2], match.pairing.period, fill))
        for f, fill in ((match.own, 1.0), (match.cross, 0.0))
    )
    head_norm, rotating = _optional_norm(match.head_norm), tuple(one.rotated for one in match.results)
    rope = Rope((_linear(match.linear),), match.pairing, own, cross, head_norm, rotating)
    return NormedRope(rope, _norm(match.wide_norm)) if match.wide_norm else rope, results


def _head(source: Input, match: matches.Loss) -> Head:
    readers = tuple(
        Reader("cross_entropy", layout(r.output), _held(r.ignore_index), r.reduction, r.label_smoothing)
        if isinstance(r, matches.CrossEntropy)
        else Reader(r.name, layout(r.output))
        for r in match.readers
    )
    formulas = match.logits_formula, match.scores_formula
    reading = Readers(readers, match.selection)
    return Head(source, _linear(match.linear), *formulas, _held(match.labels), reading, layout(match.logits), False)

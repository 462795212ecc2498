"""Describes matches as regions. Where a region will hold a tensor or a number, its description has the node."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from coda_inductor import torch_private as private
from coda_inductor.findings import Kind, Refusal, Source
from coda_inductor.graphs import example
from coda_inductor.patterns import matches
from coda_inductor.reparam import codes
from coda_inductor.reparam.branches import Branch, Map, Plain, Rope, Table
from coda_inductor.reparam.call import Region
from coda_inductor.reparam.head import Head
from coda_inductor.reparam.mlp import Mlp
from coda_inductor.reparam.norm import Next
from coda_inductor.reparam.operands import Adapter, Input, Layout, Linear, Norm, inverse
from coda_inductor.reparam.projection import Projection
from coda_inductor.reparam.readers import Reader, Readers
from coda_inductor.reparam.residual import Join, Residual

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
        if not isinstance(branch, matches.Plain) and not (kind_of(branch) == "rope" and "rope" in dict(found)):
            found.append((kind_of(branch), branch.source))
    return found


def kind_of(branch: matches.Rope | matches.Map | matches.Loss) -> Kind:
    return branch.kind if isinstance(branch, matches.Map) else "rope" if isinstance(branch, matches.Rope) else "loss"


def of_residual(match: matches.Residual, following: matches.Projection | None) -> Site:
    """`following` is the projection whose norm will take hints from it."""
    region = Residual(_held(match.linear.input), _linear(match.linear), _join(match, following), layout(match.output))
    return Site(region, match.linear.input, (match.output,), (("residual", match.source),))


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
    source = Input(_held(x), _norm(match.norm) if match.norm else None)
    passed = layout(x) if hand_on else None
    found = kinds(match)
    region: Region
    match match.branches:
        case [matches.Loss() as loss]:
            outputs = (loss.logits, *(reader.output for reader in loss.readers))
            region = _head(source, loss)
        case [matches.Map(tail=matches.Linear() as tail) as branch]:
            outputs = (residual.output if residual else tail.output,)
            found += [("residual", residual.source)] if residual else []
            mapped = Map(tuple(map(_linear, branch.linears)), branch.formula)
            join = _join(residual, following) if residual else None
            region = Mlp(source, mapped, _linear(tail), join, layout(outputs[0]), passed)
        case _:
            outputs, branches, layouts = zip(*map(_branch, match.branches), strict=True)
            late = _is_late(x, outputs, branches, returned)
            region = Projection(source, branches, layouts, passed, late)
    return Site(region, x, outputs, tuple(found))


def _is_late(x: Node, outputs: Sequence[Node], branches: Sequence[Branch], returned: Container[Any]) -> bool:
    """Eager's backward does not read a linear layer's result, so a caller may overwrite one that it is given."""
    read = [output for output, branch in zip(outputs, branches, strict=True) if not branch.reads_z]
    if any(example(output).untyped_storage() in returned for output in read):
        return True
    width = sum(_hint(example(output).shape[-1]) for output in outputs)
    return all(isinstance(branch, Plain) for branch in branches) and width > _WIDE * _hint(example(x).shape[-1])


def layout(node: Node, axes: tuple[int, ...] | None = None) -> Layout:
    """The layout of `node`'s value, which is a view's permutation by `axes`."""
    value = example(node)
    natural = tuple(range(value.dim())) if axes is None else inverse(axes)
    order = tuple(sorted(natural, key=lambda axis: -_hint(value.stride(axis))))
    matters = [axis for axis in natural if not (isinstance(value.shape[axis], int) and value.shape[axis] == 1)]
    same = not all(map(_hint, value.shape)) or [axis for axis in order if axis in matters] == matters
    return Layout(tuple(value.shape[axis] for axis in natural), value.dtype, axes, None if same else order)


def _hint(size: Any) -> int:
    if (hint := private.number_hint(size)) is None:
        raise Refusal(codes.SIZE, f"the size {size} depends on a tensor's values")
    return hint


def _held(node: Any) -> Any:
    """`node`, in a field that is typed for its value."""
    return node


def _linear(match: matches.Linear) -> Linear:
    found = match.adapter
    adapter = Adapter(_held(found.low), _held(found.weight), found.scale) if found else None
    return Linear(_held(match.weight), _held(match.bias), adapter, match.dtype, match.transposed, match.features)


def _norm(match: matches.Norm) -> Norm:
    return Norm(match.kind == "layernorm", _held(match.gain), _held(match.shift), match.eps, match.gain_offset)


def _join(match: matches.Residual, following: matches.Projection | None) -> Join:
    join = Join(_held(match.residual), match.scale, example(match.output).dtype)
    if following is None or following.norm is None:
        return join
    norm, dtype = _norm(following.norm)._replace(shift=None), following.branches[0].linears[0].dtype
    # A variance from fp32 sums is exact enough beside a 16-bit GEMM, but not beside one that is in fp32 itself.
    return join if norm.centred and match.linear.dtype == torch.float32 else join._replace(next=Next(norm, dtype))


def _branch(match: matches.Branch) -> tuple[Node, Branch, Layout]:
    match match:
        case matches.Plain(linear):
            return linear.output, Plain((_linear(linear),)), layout(linear.output)
        case matches.Map(linears, formula, output):
            return output, Map(tuple(map(_linear, linears)), formula), layout(output)
        case matches.Rope(linear, pairing, own, cross, output, axes):
            held = layout(output, axes)
            own_table, cross_table = (
                _held(Table(_held(f.table), f.columns, f.signs, f.row_axes, held.shape[:-2], pairing.period, fill))
                for f, fill in ((own, 1.0), (cross, 0.0))
            )
            norm = _norm(match.head_norm) if match.head_norm else None
            return output, Rope((_linear(linear),), pairing, own_table, cross_table, norm), held
    raise AssertionError("a loss is the only branch of its projection")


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

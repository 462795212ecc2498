"""Replaces the matches of one graph with calls of regions."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor.findings import Declined, Fused, Refusal
from coda_inductor.graphs import example
from coda_inductor.lowering.run import Launch
from coda_inductor.patterns.matches import Matches
from coda_inductor.reparam import tree
from coda_inductor.reparam.call import coda_region, coda_table, encode
from coda_inductor.reparam.head import Head
from coda_inductor.reparam.norm import Next
from coda_inductor.reparam.operands import Hints, Input, Linear, Returned
from coda_inductor.reparam.overwrites import reread_by
from coda_inductor.reparam.residual import Join
from coda_inductor.reparam.returned_logits import Logits, export
from coda_inductor.reparam.selection import additions, select
from coda_inductor.reparam.sites import Site
from coda_inductor.reparam.splice import Numbers, Splice
from coda_inductor.reparam.tables import Table
from coda_inductor.reparam.trial import Trial, Trials


@dataclass(frozen=True)
class Record:
    """One region of a rewritten graph."""

    name: str
    """Of the node that calls it."""
    kind: str
    """``Projection``, ``Mlp``, ``Residual`` or ``Head``."""
    sites: tuple[Fused, ...]
    identity: str
    replaced: tuple[str, ...]
    """Names of nodes in the graph as it was."""
    forward: tuple[Launch, ...]
    backward: tuple[Launch, ...]
    saved_bytes: int
    """Of the activations that its backward reads, at the traced sizes. A norm's input counts with the norm."""


@dataclass(frozen=True)
class Rewritten:
    records: list[Record]
    declined: list[Declined]
    logits: list[Logits]
    """What `returned_logits.reattached` must restore around the compiled graph."""
    reread: dict[Any, bool]
    """See `overwrites.reread_by`."""


def rewrite(graph: Graph, found: Matches, trials: Trials, *, root: bool) -> Rewritten:
    """Rewrites in place. Only the `root` graph's outputs go to the caller of the compiled function."""
    chosen, declined = select(graph, found, trials, root=root)
    rewriter = _Rewriter(graph)
    records, reread = [], dict[Any, bool]()
    for site, trial in chosen:
        try:
            records.append(rewriter.replace(site, trial))
            reread |= reread_by(site)
        except Refusal as refusal:
            declined += [Declined(kind, source, refusal.code, refusal.reason) for kind, source in site.kinds]
    logits = [export(graph, *rewriter.current(head)) for head in rewriter.heads] if root else []
    return Rewritten(records, declined, [found for found in logits if found], reread)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.numbers = Numbers(graph)
        self.heads: list[tuple[Head, Node]] = []
        self._replaced: dict[Node, Node] = {}
        self._passed: dict[Node, Node] = {}
        """By each input that a region hands on. `_stand_ins` holds the values."""
        self._stand_ins: set[Node] = set()
        self._hints: dict[Node, tuple[Next, Hints]] = {}
        self._tables: dict[str, Node] = {}

    def current(self, operands: Any) -> Any:
        """`operands` in terms of the nodes that are in the graph now."""
        return tree.replace(operands, Node, lambda node: self._replaced.get(node, node))

    def replace(self, site: Site, trial: Trial) -> Record:
        region = self.current(site.region)
        splice = Splice(self.current(site.input), region, site.outputs, self.numbers, self._stand_ins)
        names = tuple(node.name for node in splice.inside)
        call = tree.replace(region, Table, lambda table: self._table(table, splice))
        call = tree.replace(call, Input, lambda source: self._hinted(source, _first_dtype(region)))
        call = tree.replace(call, Join, lambda join: self._joined(join, region, splice))
        values = tuple(tree.leaves(trial.returned))
        node = splice.insert(coda_region, encode(splice.with_sizes(call)), encode(trial.target), value=values)
        items = (None if v is None else splice.insert(operator.getitem, node, i, value=v) for i, v in enumerate(values))
        returned: Any = tree.replace(trial.returned, torch.Tensor | type(None), lambda _: next(items))
        for old, new in zip(site.outputs, returned.values, strict=True):
            new.meta.update(old.meta)
            self._replaced[old] = new
        splice.finish(returned.values)
        self._remember(region, splice.start, returned)
        sites = tuple(_fused(site, trial))
        identity = inspect.getdoc(region) or ""
        return Record(
            node.name, type(region).__name__, sites, identity, names, trial.forward, trial.backward, trial.saved_bytes
        )

    def _remember(self, region: Any, start: Node, returned: Returned) -> None:
        result: Any = returned.values[0]
        passed: Any = returned.passed
        if returned.hints is not None:
            self._hints[result] = (region.join.next, returned.hints)
        if passed is not None:
            passed.meta["example_value"] = example(start)
            self._passed[start] = passed
            self._stand_ins.add(passed)
            for user in additions(start):
                if user > passed:
                    user.replace_input_with(start, passed)
        if isinstance(region, Head):
            self.heads.append((region, result))

    def _hinted(self, source: Any, dtype: torch.dtype) -> Input:
        """Hints serve any norm that differs from theirs only in its shift, before a GEMM of the same dtype."""
        made_for, hints = self._hints.get(source.x, (None, None))
        fits = source.norm and made_for == Next(source.norm._replace(shift=None), dtype)
        return source._replace(hints=hints) if fits else source

    def _joined(self, join: Any, region: Any, splice: Splice) -> Join:
        if join.next and join.next.norm.centred and join.residual in self._hints:
            join = join._replace(mean=self._hints[join.residual][1].mean)
        passed = self._passed.get(join.residual)
        own_input = hasattr(region, "source") and region.source.x is join.residual
        return (
            join._replace(residual=passed) if passed is not None and passed < splice.anchor and not own_input else join
        )

    def _table(self, table: Table, splice: Splice) -> Node:
        """Layers share their rotation's tables, so each is built once."""
        key = repr(table)
        if key not in self._tables or self._tables[key] > splice.anchor:
            with private.faking(example(splice.start)):
                value = tree.replace(table, Node, example).build()
            self._tables[key] = splice.insert(coda_table, encode(splice.with_sizes(table)), value=value)
        return self._tables[key]


def _first_dtype(region: Any) -> torch.dtype:
    """That of the GEMM which reads the region's input."""
    return tree.find(region, Linear)[0].dtype


def _fused(site: Site, trial: Trial) -> Iterator[Fused]:
    """Each kind with the family of its GEMMs. Where only some could have the CuTe kernels, that is the other one."""
    launches = trial.forward[:1] + trial.backward
    for kind, source in site.kinds:
        if kind == "residual":  # The norm before the sum comes next, and has the same GEMM.
            launches = tuple(launch for launch in trial.forward if launch.program.a)[-1:]
        families = {launch.family for launch in launches if launch.program.a and launch.plan}
        yield Fused(kind, source, max(families, key=["cute", "triton"].index, default="reference"))

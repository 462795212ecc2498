"""Replaces the matches of one graph with calls of regions."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.findings import Declined, Fused, Refusal
from coda_inductor.graph.nodes import example
from coda_inductor.graph.splice import Splice, numbers
from coda_inductor.lowering.run import Launch, kernel_of
from coda_inductor.operands import Linear
from coda_inductor.patterns.matches import Matches
from coda_inductor.reparam.algebra.join import Join
from coda_inductor.reparam.algebra.norm import Input, Next, NormState
from coda_inductor.reparam.algebra.rope import Table
from coda_inductor.reparam.regions.protocol import Recipe, Returned
from coda_inductor.reparam.rewrite.call import coda_region, coda_table
from coda_inductor.reparam.rewrite.candidates import Candidate
from coda_inductor.reparam.rewrite.overwrites import reread_by
from coda_inductor.reparam.rewrite.returned_logits import Logits, export
from coda_inductor.reparam.rewrite.selection import additions, select
from coda_inductor.reparam.rewrite.trial import Trial, Trials


class Record(NamedTuple):
    """One region of a rewritten graph."""

    name: str
    """Of the node that calls it."""
    region: str
    sites: tuple[Fused, ...]
    identity: str
    replaced: tuple[str, ...]
    """Names of nodes in the graph as it was."""
    forward: tuple[Launch, ...]
    backward: tuple[Launch, ...]
    normed: bool
    """Whether a norm of its input is a part of it."""
    plain_gemm: bool
    """Whether its last GEMM has no epilogue, and so is no launch."""


class Rewritten(NamedTuple):
    records: list[Record]
    declined: list[Declined]
    logits: list[Logits]
    """What `returned_logits.reattaching` must restore around the compiled graph."""
    reread: dict[Any, bool]
    """See `overwrites.reread_by`."""


def rewrite(graph: Graph, found: Matches, trials: Trials, *, root: bool, lazy: bool, same_random: bool) -> Rewritten:
    """Rewrites in place. Only the `root` graph's outputs go to the caller of the compiled function."""
    chosen, declined = select(graph, found, trials, root=root, lazy=lazy, same_random=same_random)
    rewriter = _Rewriter(graph)
    records, reread = [], dict[Any, bool]()
    for candidate, trial in chosen:
        try:
            records.append(rewriter.replace(candidate, trial))
            reread |= reread_by(candidate)
        except Refusal as refusal:
            declined += refusal.declining(*candidate.sites)
    logits = [export(graph, *rewriter.current(one)) for one in rewriter.deferred] if root else []
    return Rewritten(records, declined, [found for found in logits if found], reread)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.numbers = numbers(graph)
        self.deferred: list[tuple[Recipe, Node, bool]] = []
        self._replaced: dict[Node, Node] = {}
        self._passed: dict[Node, Node] = {}
        """By each input that a region hands on."""
        self._states: dict[Node, tuple[Next, NormState]] = {}
        self._tables: dict[str, Node] = {}

    def current(self, operands: Any) -> Any:
        """`operands` in terms of the nodes that are in the graph now."""
        return tree.replace(operands, Node, lambda node: self._replaced.get(node, node))

    def replace(self, candidate: Candidate, trial: Trial) -> Record:
        region = self.current(candidate.region)
        splice = Splice(region.input.x, region, candidate.cover, candidate.outputs, self.numbers)
        linears = tree.find(region, Linear)
        names = tuple(node.name for node in splice.inside)
        call = tree.replace(region, Table, lambda table: self._table(table, splice))
        call = tree.replace(call, Input, lambda input: self._with_state(input, linears[0].dtype))
        call = tree.replace(call, Join, lambda join: self._joined(join, region, splice))
        values = tuple(tree.leaves(trial.returned))
        node = splice.insert(coda_region, tree.encode(splice.with_sizes(call)), tree.encode(trial.target), value=values)
        items = (None if v is None else splice.insert(operator.getitem, node, i, value=v) for i, v in enumerate(values))
        returned: Any = tree.replace(trial.returned, torch.Tensor | type(None), lambda _: next(items))
        for old, new in zip(candidate.outputs, returned.values, strict=True):
            new.meta.update(old.meta)
            self._replaced[old] = new
        splice.finish(returned.values)
        self._remember(region, splice.start, returned)
        if candidate.detached:
            self.deferred.append((region.deferred()[1], returned.values[0], candidate.lazy))
        fused_gemms = sum(len(part.b) for x in trial.forward if x.has_a_choice for part in x.program.parts)
        about = node.name, type(region).__name__, tuple(_fused(candidate, trial)), inspect.getdoc(region) or "", names
        normed = region.input.norm is not None
        return Record(*about, trial.forward, trial.backward, normed, fused_gemms < len(linears))

    def _remember(self, region: Any, start: Node, returned: Returned) -> None:
        result: Any = returned.values[0]
        passed: Any = returned.passed
        if returned.state is not None:
            self._states[result] = (region.join.next, returned.state)
        if passed is not None:
            passed.meta["example_value"] = example(start)
            self._passed[start] = passed
            for user in additions(start):
                if user > passed:
                    user.replace_input_with(start, passed)

    def _with_state(self, input: Any, dtype: torch.dtype) -> Input:
        """A state serves any norm that differs from its own only in its shift, before a GEMM of the same dtype."""
        made_for, state = self._states.get(input.x, (None, None))
        fits = input.norm and made_for == Next(input.norm._replace(shift=None), dtype)
        return input._replace(state=state) if fits else input

    def _joined(self, join: Any, region: Any, splice: Splice) -> Join:
        if join.next and join.next.norm.centred and join.residual in self._states:
            join = join._replace(mean=self._states[join.residual][1].mean)
        passed = self._passed.get(join.residual)
        usable = passed is not None and passed < splice.anchor and region.input.x is not join.residual
        return join._replace(residual=passed) if usable else join

    def _table(self, table: Table, splice: Splice) -> Node:
        """Layers share their rotation's tables, so each is built once."""
        key = repr(table)
        if key not in self._tables or self._tables[key] > splice.anchor:
            with private.faking(example(splice.start)):
                value = tree.replace(table, Node, example).build()
            self._tables[key] = splice.insert(coda_table, tree.encode(splice.with_sizes(table)), value=value)
        return self._tables[key]


def _fused(candidate: Candidate, trial: Trial) -> Iterator[Fused]:
    """Each kind with the family of its GEMMs."""
    forward = tuple(launch for launch in trial.forward if launch.has_a_choice)
    launches = forward[:1] + tuple(launch for launch in trial.backward if launch.program.has_epilogue)
    kept = None if trial.not_fp8 is None else (trial.not_fp8.code, trial.not_fp8.reason)
    for kind, source in candidate.sites:
        if kind == "residual":  # The norm before the sum comes next, and has the same GEMM.
            launches = forward[-1:]
        gemms = [launch for launch in launches if launch.has_a_choice]
        cublas = any(launch.family == "cublas" for launch in gemms)
        yield Fused(kind, source, kernel_of(gemms) or "reference", fp8=trial.target.fp8, not_fp8=kept, cublas=cublas)

"""Decides which sites are rewritten: as much of each match as the kernels take."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from coda_inductor.findings import Declined, Refusal, Site
from coda_inductor.graph.barriers import check_draws
from coda_inductor.graph.nodes import example, storages
from coda_inductor.patterns.matches import Branch, Experts, Map, Matches, Plain, Projection, Residual
from coda_inductor.reparam.rewrite import candidates, precision, returned_logits
from coda_inductor.reparam.rewrite.candidates import Candidate
from coda_inductor.reparam.rewrite.trial import Trial, Trials

_TAIL, _NORM = "tail", "norm"
_ADDITIONS = (operator.add, torch.add, "add")


Choice = tuple[Candidate, Trial]


def select(
    graph: Graph, found: Matches, trials: Trials, *, root: bool, lazy: bool, same_random: bool
) -> tuple[list[Choice], list[Declined]]:
    """The sites in graph order, and what was dropped. The graph is not changed."""
    selection = _Selection(graph, found, trials, root, lazy, same_random)
    # From the end, because a sum makes the state only for a norm that has been accepted.
    for match in sorted(found.all, key=_start, reverse=True):
        if isinstance(match, Projection):
            selection.projection(match)
        elif isinstance(match, Experts):
            selection.attempt(candidates.of_experts(match))
        elif match.layer.output not in selection.tails:
            selection.residual(match)
    return sorted(selection.chosen, key=lambda choice: min(choice[0].outputs)), selection.declined[::-1]


def additions(node: Node) -> list[Node]:
    """The sums that read `node`, whose gradients a region can take in its epilogue."""
    return [user for user in node.users if user.target in _ADDITIONS and "out" not in user.kwargs]


def _start(match: Projection | Residual | Experts) -> Node:
    return match.branches[0].layers[0].output if isinstance(match, Projection) else match.output


class _Selection:
    def __init__(self, graph: Graph, found: Matches, trials: Trials, root: bool, lazy: bool, same_random: bool) -> None:
        self.trials, self.root, self.lazy, self.same_random = trials, root, lazy, same_random
        self.chosen: list[Choice] = []
        self.declined: list[Declined] = []
        self.tails = {match.tail.output for match in found.projections if match.tail}
        self._sums = {residual.layer.output: residual for residual in found.residuals}
        self._normed: dict[object, Projection] = {}
        self._returned = storages(graph.output_node().all_input_nodes)
        self._matched = {node for match in found.all for node in match.cover.nodes} if trials.fp8 else set()

    def residual(self, match: Residual) -> None:
        self.attempt(candidates.of_residual(match, self._normed.get(match.next_norm)))

    def attempt(self, candidate: Candidate) -> None:
        try:
            self._accept(candidate)
        except Refusal as refusal:
            self.declined += refusal.declining(*candidate.sites)

    def projection(self, match: Projection) -> None:
        refusals: dict[Site, Refusal] = {}
        kept = None
        for reduced in _reductions(match):
            try:
                self._accept(self._candidate(reduced))
            except Refusal as refusal:
                refusals.update(dict.fromkeys(reduced.sites, refusal))
            else:
                kept = reduced
                break
        if kept and kept.norm:
            self._normed[kept.norm] = kept
        lost = Counter(match.sites) - Counter(kept.sites if kept else ())
        for site in reversed(list(lost.elements())):
            self.declined += refusals[site].declining(site)
        if (left := self._sum_after(match)) and not (kept and self._sum_after(kept)):
            self.residual(left)

    def _sum_after(self, match: Projection) -> Residual | None:
        return self._sums.get(match.tail.output) if match.tail else None

    def _candidate(self, match: Projection) -> Candidate:
        residual = self._sum_after(match)
        following = self._normed.get(residual.next_norm) if residual else None
        hand_on = False
        if match.norm and example(match.norm.input).requires_grad and example(match.norm.output).requires_grad:
            own = residual and residual.output
            hand_on = any(user > match.norm.output and user is not own for user in additions(match.norm.input))
        candidate = candidates.of_projection(match, residual, following, hand_on=hand_on, returned=self._returned)
        if self.trials.fp8 and not match.tail:
            results = (output for output in candidate.outputs if output not in match.normed)
            scores = any(precision.gives_scores([x], self._matched - set(candidate.cover.nodes)) for x in results)
            candidate = replace(candidate, scores=scores)
        if self.lazy:
            try:
                return returned_logits.made_lazy(candidate, root=self.root)
            except Refusal as refusal:
                self.declined += refusal.declining(("rows", candidate.sites[-1][1]))
        return returned_logits.detached_if_possible(candidate, root=self.root)

    def _accept(self, candidate: Candidate) -> None:
        if self.same_random:
            check_draws(candidate.cover)
        else:
            candidate = candidates.drawing_freely(candidate)
        self.chosen.append((candidate, self.trials.of(candidate)))


def _reductions(match: Projection) -> Iterator[Projection]:
    """`match`, and then with ever more of it left to Inductor."""
    features: list[str] = [_TAIL] if match.tail else []
    features += [_NORM] if match.norm else []
    features += dict.fromkeys(branch.kind for branch in match.branches if not isinstance(branch, Plain))
    for count in range(len(features)):
        for dropped in itertools.combinations(features, count):
            norm = None if _NORM in dropped else match.norm
            reduced = Projection(norm, tuple(kept for branch in match.branches for kept in _without(branch, dropped)))
            if norm or not all(isinstance(branch, Plain) for branch in reduced.branches):
                yield reduced


def _without(branch: Branch, dropped: tuple[str, ...]) -> list[Branch]:
    if not isinstance(branch, Plain) and branch.kind in dropped:
        return [Plain(layer) for layer in branch.layers]
    return [replace(branch, tail=None) if isinstance(branch, Map) and _TAIL in dropped else branch]

"""Finds every pattern in one graph."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from torch.fx import Graph, Node

from coda_inductor.findings import Kind, Refusal
from coda_inductor.patterns.barriers import Found, Region, check
from coda_inductor.patterns.branches import Branches
from coda_inductor.patterns.census import Census
from coda_inductor.patterns.ledger import Ledger
from coda_inductor.patterns.linears import find_layers, rows_of
from coda_inductor.patterns.maps import with_tail
from coda_inductor.patterns.matches import Branch, Linear, Map, Matches, Norm, Projection, Residual, Rope
from coda_inductor.patterns.memory import Memory
from coda_inductor.patterns.norms import find_norms
from coda_inductor.patterns.projections import join, readers_of, without_norm
from coda_inductor.patterns.residuals import find_residual, with_next_norm
from coda_inductor.patterns.survey import Survey
from coda_inductor.patterns.values import shape


def find(graph: Graph, memory: Memory, disabled: frozenset[Kind] = frozenset()) -> Matches:
    """The matches and near misses of one Dynamo graph, without the bodies that it calls. The graph is not changed."""
    survey, ledger = Survey(graph, memory), Ledger(disabled)
    search = _Search(survey, ledger)
    projections = search.with_tails(search.projections())
    residuals = search.residuals(projections)
    census, fused = Census(survey, search.layers.by_output, search.norms, ledger), _nodes(projections)
    search.report_unused_norms(projections, residuals, census)
    census.report(fused)
    matches = tuple(_counted(found, census, fused) for found in projections)
    return Matches(matches, tuple(residuals), tuple(ledger.declined))


def _counted(found: Found[Projection], census: Census, fused: set[Node]) -> Projection:
    """An attention's rotations are one site, even where they lie in several projections."""

    def counts(rope: Rope) -> bool:
        own = (site for site in census.attentions if any(rope.linear.output in rotation.path for rotation in site))
        site = next(own, None)
        return site is None or (rope.linear.output in site[0].path and fused >= {rotation.node for rotation in site})

    branches = (replace(b, counts=counts(b)) if isinstance(b, Rope) else b for b in found.match.branches)
    return replace(found.match, branches=tuple(branches))


class _Search:
    def __init__(self, survey: Survey, ledger: Ledger) -> None:
        self.survey, self.ledger = survey, ledger
        self.layers = find_layers(survey)
        self.norms = find_norms(survey, ledger)
        self.norm_of = {norm.match.input: norm for norm in self.norms}
        self.refused: dict[Norm, Refusal] = {}

    def projections(self) -> list[Found[Projection]]:
        survey = self.survey
        groups: dict[object, list[Found[Linear]]] = defaultdict(list)
        for layer in self.layers.by_product.values():
            linear = layer.match
            groups[rows_of(survey, linear), linear.dtype, survey.mode[linear.output]].append(layer)
        finder = Branches(survey, self.norm_of, self.ledger)
        branches = {key: finder.of(group) for key, group in groups.items()}
        group_of = {layer: key for key, group in groups.items() for layer in group}

        projections = []
        for norm in self.norms:
            if not self.ledger.wants(norm.match.kind):
                continue
            try:
                readers, area = readers_of(survey, norm, self.layers)
                keys = list(dict.fromkeys(group_of[layer] for layer in readers))
                reading = [branch for key in keys for branch in branches[key]]
                projections.append(join(survey, reading, Found(norm.match, area)))
            except Refusal as refusal:
                self.refused[norm.match] = refusal
                continue
            for key in keys:
                del branches[key]
        for remaining in branches.values():
            projections += without_norm(survey, remaining, self.ledger)
        return sorted(projections, key=lambda found: survey.position[found.match.branches[0].linears[0].output])

    def with_tails(self, projections: list[Found[Projection]]) -> list[Found[Projection]]:
        """Lets each lone map take in the linear layer that reads it, unless that one starts a projection itself."""
        claimed = _nodes(projections)
        extended = []
        for found in projections:
            branch, *others = found.match.branches
            if isinstance(branch, Map) and not others:
                tailed = with_tail(self.survey, Found(branch, found.region), self.layers)
                if tailed and tailed.match.tail and tailed.match.tail.output not in claimed:
                    with suppress(Refusal):  # The map is sound without it.
                        check(self.survey, tailed.region, [tailed.match.tail.output], tailed.match.tail.dtype)
                        found = Found(replace(found.match, branches=(tailed.match,)), tailed.region)
            extended.append(found)
        return extended

    def residuals(self, projections: list[Found[Projection]]) -> list[Residual]:
        if not self.ledger.wants("residual"):
            return []
        survey, claimed = self.survey, _nodes(projections)
        tails = {tail: found.region for found in projections if (tail := _tail(found.match.branches[0]))}
        norms = {found.match.norm.input: found.match.norm for found in projections if found.match.norm}
        residuals: dict[Node, Residual] = {}
        # Where two layers meet in one sum, the later one takes it: the earlier one's result exists by then.
        for layer in reversed(self.layers.by_product.values()):
            if layer.match.output in claimed and layer.match not in tails:
                continue
            norm = self.norm_of.get(layer.match.output)
            norm = norm if norm and norm.match in self.refused else None
            try:
                found = (norm and find_residual(survey, layer, norm)) or find_residual(survey, layer)
                if found and found.match.output not in residuals and found.match.output not in claimed:
                    area = found.region | tails.get(layer.match, Region())
                    check(survey, area, [found.match.output], layer.match.dtype)
                    residuals[found.match.output] = with_next_norm(survey, found.match, norms)
            except Refusal as refusal:
                self.ledger.decline("residual", layer.match.source, refusal)
        return [residuals[output] for output in survey.ordered(residuals)]

    def report_unused_norms(self, found: list[Found[Projection]], residuals: list[Residual], census: Census) -> None:
        """Those that no linear layer could take, unless a sum has. A norm before a rotation counts with that."""
        used = {residual.norm for residual in residuals}
        rotated = {node: rotation.path[-1] for site in census.attentions for rotation in site for node in rotation.path}
        used |= {b.wide_norm for one in found for b in one.match.branches if isinstance(b, Rope)}
        mapped = self.ledger.explained | {b.output for one in found for b in one.match.branches if isinstance(b, Map)}
        for norm, refusal in self.refused.items():
            of_heads = norm.output in rotated and len(shape(norm.input)) > len(shape(rotated[norm.output]))
            if norm not in used and norm.output not in mapped and not of_heads:
                self.ledger.decline(norm.kind, norm.source, refusal)


def _nodes(projections: list[Found[Projection]]) -> set[Node]:
    return {node for found in projections for node in found.region.nodes}


def _tail(branch: Branch) -> Linear | None:
    return branch.tail if isinstance(branch, Map) else None

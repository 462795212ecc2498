"""Finds every pattern in one graph."""

from collections import defaultdict
from dataclasses import replace

from torch.fx import Graph, Node

from coda_inductor.findings import Kind, Refusal
from coda_inductor.graph.barriers import check
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import shape
from coda_inductor.patterns.branches import Branches
from coda_inductor.patterns.census import Census
from coda_inductor.patterns.experts.match import find_experts
from coda_inductor.patterns.layers.linears import find_layers, rows_of
from coda_inductor.patterns.layers.modulation import with_modulation
from coda_inductor.patterns.layers.norms import find_norms
from coda_inductor.patterns.ledger import Ledger
from coda_inductor.patterns.maps import with_tail
from coda_inductor.patterns.matches import Layer, Map, Matches, NormLayer, Projection, Residual, Rope
from coda_inductor.patterns.projections import join, readers_of, without_norm
from coda_inductor.patterns.residuals import find_residual, with_next_norm


def find(graph: Graph, memory: Memory, disabled: frozenset[Kind] = frozenset()) -> Matches:
    """The matches and near misses of one Dynamo graph, without the bodies that it calls. The graph is not changed."""
    survey, ledger = Survey(graph, memory), Ledger(disabled)
    search = _Search(survey, ledger)
    projections = search.with_tails(search.projections())
    residuals = search.residuals(projections)
    experts = find_experts(survey, [x.cover for x in projections] + [x.cover for x in residuals], ledger)
    census, fused = Census(survey, search.layers.by_output, search.norms, ledger), _nodes(projections)
    search.report_unused_norms(projections, residuals, census)
    census.report(fused)
    matches = tuple(_counted(found, census, fused) for found in projections)
    return Matches(matches, tuple(residuals), tuple(experts), tuple(ledger.declined))


def _counted(found: Projection, census: Census, fused: set[Node]) -> Projection:
    """An attention's rotations are one site, even where they lie in several projections."""

    def counts(rope: Rope) -> bool:
        own = (site for site in census.attentions if any(rope.layer.output in rotation.path for rotation in site))
        site = next(own, None)
        return site is None or (rope.layer.output in site[0].path and fused >= {rotation.node for rotation in site})

    branches = (replace(b, counts=counts(b)) if isinstance(b, Rope) else b for b in found.branches)
    return replace(found, branches=tuple(branches))


class _Search:
    def __init__(self, survey: Survey, ledger: Ledger) -> None:
        self.survey, self.ledger = survey, ledger
        self.layers = find_layers(survey)
        self.norms = find_norms(survey, ledger)
        self.norm_of = {norm.input: norm for norm in self.norms}
        self.refused: dict[NormLayer, Refusal] = {}

    def projections(self) -> list[Projection]:
        survey = self.survey
        groups: dict[object, list[Layer]] = defaultdict(list)
        for layer in self.layers.by_product.values():
            groups[rows_of(survey, layer), layer.dtype, survey.mode[layer.output]].append(layer)
        finder = Branches(survey, self.norm_of, self.ledger)
        branches = {key: finder.of(group) for key, group in groups.items()}
        group_of = {layer: key for key, group in groups.items() for layer in group}

        projections = []
        for norm in self.norms:
            if not self.ledger.wants(norm.kind):
                continue
            try:
                readers, read = readers_of(survey, with_modulation(survey, norm), self.layers)
                keys = list(dict.fromkeys(group_of[layer] for layer in readers))
                reading = [branch for key in keys for branch in branches[key]]
                projections.append(join(survey, reading, read))
            except Refusal as refusal:
                self.refused[norm] = refusal
                continue
            for key in keys:
                del branches[key]
        for remaining in branches.values():
            projections += without_norm(survey, remaining, self.ledger)
        return sorted(projections, key=lambda found: survey.position[found.branches[0].layers[0].output])

    def with_tails(self, projections: list[Projection]) -> list[Projection]:
        claimed = _nodes(projections)
        return [with_tail(self.survey, found, self.layers, claimed) or found for found in projections]

    def residuals(self, projections: list[Projection]) -> list[Residual]:
        if not self.ledger.wants("residual"):
            return []
        survey, claimed = self.survey, _nodes(projections)
        tails = {found.tail.output: found for found in projections if found.tail}
        norms = {found.norm.input: found.norm for found in projections if found.norm}
        residuals: dict[Node, Residual] = {}
        # Where two layers meet in one sum, the later one takes it: the earlier one's result exists by then.
        for layer in reversed(self.layers.by_product.values()):
            if layer.output in claimed and layer.output not in tails:
                continue
            norm = self.norm_of.get(layer.output)
            norm = norm if norm and norm in self.refused else None
            try:
                found = (norm and find_residual(survey, layer, norm)) or find_residual(survey, layer)
                if found and found.output not in residuals and found.output not in claimed:
                    block = tails.get(layer.output)
                    cover, normed = (found.cover | block.cover, block.normed) if block else (found.cover, [])
                    check(survey, cover, [found.output, *normed], layer.dtype)
                    residuals[found.output] = with_next_norm(survey, found, norms)
            except Refusal as refusal:
                self.ledger.decline("residual", layer.source, refusal)
        return [residuals[output] for output in survey.ordered(residuals)]

    def report_unused_norms(self, found: list[Projection], residuals: list[Residual], census: Census) -> None:
        """Those that no linear layer could take, unless a sum has. A norm before a rotation counts with that."""
        used = {residual.norm for residual in residuals}
        rotated = {node: rotation.origin for site in census.attentions for rotation in site for node in rotation.path}
        used |= {b.wide_norm for one in found for b in one.branches if isinstance(b, Rope)}
        mapped = self.ledger.explained | {b.output for one in found for b in one.branches if isinstance(b, Map)}
        for norm, refusal in self.refused.items():
            of_heads = norm.output in rotated and len(shape(norm.input)) > len(shape(rotated[norm.output]))
            if norm not in used and norm.output not in mapped and not of_heads:
                self.ledger.decline(norm.kind, norm.source, refusal)


def _nodes(projections: list[Projection]) -> set[Node]:
    return {node for found in projections for node in found.cover.nodes}

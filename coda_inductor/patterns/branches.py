"""What follows each of the linear layers that read the same rows."""

from collections.abc import Sequence

from torch.fx import Node

from coda_inductor.findings import Refusal
from coda_inductor.graphs import example
from coda_inductor.patterns import codes
from coda_inductor.patterns.barriers import Found, at, check
from coda_inductor.patterns.formulas import differentiated
from coda_inductor.patterns.ledger import Ledger
from coda_inductor.patterns.linears import is_partition, pieces
from coda_inductor.patterns.loss import find_loss
from coda_inductor.patterns.maps import KnownNorms, find_maps
from coda_inductor.patterns.matches import Branch, Linear, Loss, Map, Plain, Rope
from coda_inductor.patterns.rope import Norms, find_rope
from coda_inductor.patterns.survey import Survey

PATTERNS = [find_maps]
"""Each finds `Map`s among the layers that those before it have left. See docs/adding-a-fusion.md."""


def outputs(branch: Branch) -> list[Node]:
    match branch:
        case Plain():
            return [branch.linear.output]
        case Loss():
            return [branch.logits, *(reader.output for reader in branch.readers)]
        case Map(tail=Linear() as tail):
            return [tail.output]
        case Rope():
            return [result.node for result in branch.results]
    return [branch.output]


def _check_gradients(branch: Branch) -> None:
    """Eager gives no gradient to a layer whose result is only compared, where a region would give zeros."""
    formulas = [branch.formula] if isinstance(branch, Map) else []
    formulas += filter(None, (branch.logits_formula, branch.scores_formula)) if isinstance(branch, Loss) else ()
    for function in formulas:
        for i, linear in enumerate(branch.linears):
            if i not in differentiated(function) and example(linear.output).requires_grad:
                raise Refusal(codes.DETACH, f"the result of {at(linear.output)} is only compared")


class Branches:
    def __init__(self, survey: Survey, norms: Norms, ledger: Ledger) -> None:
        self._survey, self._ledger = survey, ledger
        inner = {node for norm in norms.values() for node in norm.region.nodes - norm.region.shared}
        self._norms = KnownNorms(norms, inner)

    def of(self, layers: Sequence[Found[Linear]]) -> list[Found[Branch]]:
        """Sound branches that hold each of `layers` once, whole or in pieces, in graph order."""
        survey = self._survey
        branches: list[Found[Branch]] = []
        split: dict[Found[Linear], list[Found[Linear]]] = {}
        for layer in layers:
            if loss := self._loss(layer):
                branches.append(loss)
            else:
                split[layer] = pieces(survey, layer)
        flaws = {
            piece.match: Refusal(codes.SPLIT, f"the readers of {at(layer.match.output)} do not share out its features")
            for layer, parts in split.items()
            if not is_partition(survey, layer.match, parts)
            for piece in parts
        }
        candidates = [candidate for layer, parts in split.items() for candidate in (layer, *parts)]
        special = self._ropes(candidates, flaws)
        taken = {linear for branch in special for linear in branch.match.linears}
        for pattern in PATTERNS:
            left = [candidate for candidate in candidates if candidate.match not in taken]
            for found in pattern(survey, left, self._norms) if left else ():
                if not self._ledger.wants(found.match.kind):
                    self._ledger.explained |= found.region.nodes
                elif self._is_sound(found, flaws):
                    special.append(found)
                    taken.update(found.match.linears)

        for layer, parts in split.items():
            rest = parts if any(piece.match in taken for piece in parts) else [layer]
            branches += [Found(Plain(part.match), part.region) for part in rest if part.match not in taken]
        return sorted(branches + special, key=lambda branch: survey.position[branch.match.linears[0].output])

    def _loss(self, layer: Found[Linear]) -> Found[Loss] | None:
        if not self._ledger.wants("loss"):
            return None
        try:
            if (loss := find_loss(self._survey, layer)) is None:
                return None
        except Refusal as refusal:
            self._ledger.decline("loss", layer.match.source, refusal)
            loss = None
        self._ledger.heads.add(layer.match.output)
        return loss if loss and self._is_sound(loss, {}) else None

    def _ropes(self, layers: Sequence[Found[Linear]], flaws: dict[Linear, Refusal]) -> list[Found[Branch]]:
        ropes: list[Found[Branch]] = []
        for layer in layers if self._ledger.wants("rope") else ():
            try:
                if rope := find_rope(self._survey, layer, self._norms.by_input):
                    self._check(rope, flaws)
                    ropes.append(rope)
            except Refusal as refusal:
                self._ledger.rotations[layer.match.output] = refusal
        return ropes

    def _is_sound(self, found: Found[Map] | Found[Loss], flaws: dict[Linear, Refusal]) -> bool:
        try:
            self._check(found, flaws)
        except Refusal as refusal:
            self._ledger.decline(found.match.kind, found.match.source, refusal, found.region.nodes)
            return False
        return True

    def _check(self, found: Found[Branch], flaws: dict[Linear, Refusal]) -> None:
        for linear in found.match.linears:
            if linear in flaws:
                raise flaws[linear]
        _check_gradients(found.match)
        check(self._survey, found.region, outputs(found.match), found.match.linears[0].dtype)

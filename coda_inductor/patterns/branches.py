"""What follows each of the linear layers that read the same rows."""

from collections.abc import Sequence

from torch.fx import Node

from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import at, check
from coda_inductor.graph.codes import DETACH
from coda_inductor.graph.nodes import describe, example
from coda_inductor.graph.survey import Survey
from coda_inductor.patterns import codes
from coda_inductor.patterns.elementwise import differentiated
from coda_inductor.patterns.layers.linears import is_partition, pieces
from coda_inductor.patterns.ledger import Ledger
from coda_inductor.patterns.loss import find_loss
from coda_inductor.patterns.maps import KnownNorms, find_maps
from coda_inductor.patterns.matches import Branch, Layer, Loss, Map, Plain, Rope
from coda_inductor.patterns.rope.match import Norms, find_rope

PATTERNS = [find_maps]
"""Each finds `Map`s among the layers that those before it have left. See docs/adding-a-fusion.md."""


def outputs(branch: Branch) -> list[Node]:
    match branch:
        case Plain():
            return [branch.layer.output]
        case Loss():
            return [branch.logits, *branch.terms]
        case Map(tail=Layer() as tail):
            return [tail.output]
        case Rope():
            return [result.node for result in branch.results]
    return [branch.output]


def _check_gradients(branch: Branch) -> None:
    """Eager gives no gradient to a layer whose result is only compared, where a region would give zeros."""
    formulas = [branch.formula] if isinstance(branch, Map) else []
    formulas += filter(None, (branch.logits_formula, branch.scores_formula)) if isinstance(branch, Loss) else ()
    for function in formulas:
        for i, layer in enumerate(branch.layers):
            if i not in differentiated(function) and example(layer.output).requires_grad:
                raise Refusal(DETACH, f"the result of {at(layer.output)} is only compared")


def _is_attended(survey: Survey, node: Node) -> bool:
    """Whether only an attention reads it, through views."""
    while (reader := survey.sole_reader(node)) is not None and survey[reader].name in ("reshape", "permute"):
        node = reader
    return reader is not None and describe(reader) == "scaled_dot_product_attention"


class Branches:
    def __init__(self, survey: Survey, norms: Norms, ledger: Ledger) -> None:
        self._survey, self._ledger = survey, ledger
        inner = {node for norm in norms.values() for node in norm.cover.nodes - norm.cover.shared}
        self._norms = KnownNorms(norms, inner)

    def of(self, layers: Sequence[Layer]) -> list[Branch]:
        """Sound branches that hold each of `layers` once, whole or in pieces, in graph order."""
        survey = self._survey
        branches: list[Branch] = []
        split: dict[Layer, list[Layer]] = {}
        for layer in layers:
            if loss := self._loss(layer):
                branches.append(loss)
            else:
                split[layer] = pieces(survey, layer)
        flaws = {
            piece: Refusal(codes.SPLIT, f"the readers of {at(layer.output)} do not share out its features")
            for layer, parts in split.items()
            if not is_partition(survey, layer, parts)
            for piece in parts
        }
        candidates = [candidate for layer, parts in split.items() for candidate in (layer, *parts)]
        special = self._ropes(candidates, flaws)
        taken = {layer for branch in special for layer in branch.layers}
        for pattern in PATTERNS:
            left = [candidate for candidate in candidates if candidate not in taken]
            for found in pattern(survey, left, self._norms) if left else ():
                if not self._ledger.wants(found.kind):
                    self._ledger.explained |= found.cover.nodes
                elif self._is_sound(found, flaws):
                    special.append(found)
                    taken.update(found.layers)

        for layer, parts in split.items():
            # Attention wants each of q, k and v contiguous, and their gradients would be joined by a copy.
            attended = parts and all(piece not in flaws and _is_attended(survey, piece.output) for piece in parts)
            rest = parts if attended or any(piece in taken for piece in parts) else [layer]
            branches += [Plain(part) for part in rest if part not in taken]
        return sorted(branches + special, key=lambda branch: survey.position[branch.layers[0].output])

    def _loss(self, layer: Layer) -> Loss | None:
        if not self._ledger.wants("loss"):
            return None
        try:
            if (loss := find_loss(self._survey, layer.opened or layer)) is None:
                return None
        except Refusal as refusal:
            self._ledger.decline("loss", layer.source, refusal)
            loss = None
        self._ledger.heads.add(layer.output)
        return loss if loss and self._is_sound(loss, {}) else None

    def _ropes(self, layers: Sequence[Layer], flaws: dict[Layer, Refusal]) -> list[Branch]:
        ropes: list[Branch] = []
        for layer in layers if self._ledger.wants("rope") else ():
            try:
                if rope := find_rope(self._survey, layer, self._norms.by_input):
                    self._check(rope, flaws)
                    ropes.append(rope)
            except Refusal as refusal:
                self._ledger.rotations[layer.output] = refusal
        return ropes

    def _is_sound(self, found: Map | Loss, flaws: dict[Layer, Refusal]) -> bool:
        try:
            self._check(found, flaws)
        except Refusal as refusal:
            self._ledger.decline(found.kind, found.source, refusal, found.cover.nodes)
            return False
        return True

    def _check(self, found: Branch, flaws: dict[Layer, Refusal]) -> None:
        for layer in found.layers:
            if layer in flaws:
                raise flaws[layer]
        _check_gradients(found)
        check(self._survey, found.cover, outputs(found), found.layers[0].dtype)

"""Counts a graph's rotations, gates and losses without starting from a linear layer, so that none goes unreported."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch.fx import Node

from coda_inductor.findings import Code, Refusal
from coda_inductor.graph.barriers import at
from coda_inductor.graph.nodes import describe, source
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, is_tensor, same_shape, same_width, shape
from coda_inductor.patterns import codes
from coda_inductor.patterns.elementwise import is_elementwise
from coda_inductor.patterns.layers import others
from coda_inductor.patterns.ledger import Ledger
from coda_inductor.patterns.loss import is_picked_from, unreached
from coda_inductor.patterns.matches import Layer, NormLayer

_DEPTH = 12
_REARRANGEMENTS = ("reshape", "permute", "cast", "detach", "slice", "cat", "stack", "flip", "roll", "view_as_complex")
_CURVES = ("sigmoid", "tanh", "erf", "silu", "gelu", "relu", "relu6", "leaky_relu", "mish", "elu", "selu", "softplus")
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "tensordot", "conv1d", "embedding")


class Rotation(NamedTuple):
    node: Node
    path: list[Node]
    """From what it rotates back to a linear layer's result, or to whatever else made that."""

    @property
    def origin(self) -> Node:
        """The earliest tensor on the path, which may end in a call with several results."""
        return next(filter(is_tensor, reversed(self.path)))


class Census:
    def __init__(self, survey: Survey, layers: Mapping[Node, Layer], norms: list[NormLayer], ledger: Ledger) -> None:
        """`layers` are by their results."""
        self._survey, self._layers, self._ledger = survey, layers, ledger
        self._norms = {norm.output: norm for norm in norms}
        self.attentions = self._attentions()
        """The rotations of each attention's queries and keys."""

    def report(self, fused: set[Node]) -> None:
        """Declines each site that is not among the `fused` nodes, and has no reason yet."""
        for rotations in self.attentions:
            if left := next((rotation for rotation in rotations if rotation.node not in fused), None):
                self._report_rotation(left)
        self._report_gates(fused | self._ledger.explained)
        self._report_losses(fused | self._ledger.explained)

    def _attentions(self) -> list[list[Rotation]]:
        survey, found = self._survey, dict[Node, Node]()
        for node in survey.named("add", "sub", "mul"):
            if len(shape(node)) > 2 and len(survey.operands(node)) == 2 and (rotated := self._rotated_by(node)):
                found.setdefault(rotated, node)
        attentions: list[list[Rotation]] = []
        for rotated, node in found.items():
            if not attentions or len(attentions[-1]) == 2 or survey.depends(node, attentions[-1][0].node):
                attentions.append([])
            attentions[-1].append(Rotation(node, self._path(rotated)))
        return attentions

    def _rotated_by(self, node: Node) -> Node | None:
        """The tensor whose columns `node` mixes: twice through a product, and at least once out of their order."""
        survey = self._survey
        if survey[node].name == "mul":
            views = (x for x in survey.operands(node) if survey[x].name == "view_as_complex")
            return max(views, default=None) if dtype(node).is_complex else None
        a, b = (dict(self._factors(operand, False, False, _DEPTH)) for operand in survey.operands(node))
        return max((x for x in a.keys() & b.keys() if a[x] or b[x]), default=None)

    def _factors(self, node: Node, multiplied: bool, moved: bool, depth: int) -> Iterator[tuple[Node, bool]]:
        """What `node` is a rearranged multiple of, and whether that moved its columns."""
        survey, call = self._survey, self._survey[node]
        if multiplied:
            yield node, moved
        if call.name in _REARRANGEMENTS or survey.is_scaling(node):
            earlier = survey.operands(node)
            cuts = call.name == "slice" and any(cut.axis >= len(shape(call.input)) - 2 for cut in call["cuts"])
            moved |= call.name in ("flip", "roll") or (cuts and not _keeps_columns(node, call.input))
        elif call.name == "mul" and not multiplied:
            earlier, multiplied = [x for x in survey.operands(node) if same_shape(shape(x), shape(node))], True
        else:
            return
        for operand in earlier if depth else ():
            yield from self._factors(operand, multiplied, moved, depth - 1)

    def _path(self, node: Node) -> list[Node]:
        path, survey = [node], self._survey
        while node not in self._layers and len(path) < _DEPTH * 2:
            passes = survey[node].name in (*_REARRANGEMENTS, "clamp") or survey.is_scaling(node)
            if node in self._norms:
                node = self._norms[node].input
            elif passes or describe(node) in ("getitem", "expand", "broadcast_to"):
                node = survey.operands(node)[0]
            else:
                break
            path.append(node)
        return path

    def _report_rotation(self, rotation: Rotation) -> None:
        *steps, start = rotation.path
        refusal = next(filter(None, map(self._ledger.rotations.get, rotation.path)), None)
        if refusal is None and start not in self._layers:
            refusal = self._stranger(start, codes.ROPE_PATH, "what it rotates comes")
        elif refusal is None:
            plain = ("reshape", "permute", "cast")
            odd = [x for x in reversed(steps) if self._survey[x].name not in plain] or [rotation.node]
            step = next((x for x in odd if x not in self._norms), odd[-1])
            what = f"the norm at {self._norms[step].source}" if step in self._norms else at(step)
            refusal = Refusal(codes.ROPE_PATH, f"{what} lies between the linear layer and the rotation")
        layer = self._layers.get(start)
        self._ledger.decline("rope", layer.source if layer else source(rotation.node), refusal)

    def _stranger(self, node: Node, code: Code, what: str) -> Refusal:
        return others.refusal(self._survey, node) or Refusal(code, f"{what} from {_origin(node)}")

    def _report_gates(self, known: set[Node]) -> None:
        """A gate is a product of two tensors of one shape, of which one has passed through an activation."""
        survey = self._survey
        starts: dict[Node, frozenset[Node]] = {}
        curved: set[Node] = set()
        for node, call in survey.calls.items():
            if node in known or not survey.readers[node] or not is_elementwise(survey, node, survey.calls):
                continue
            operands = survey.operands(node)
            sides = [starts.get(operand, frozenset([operand])) for operand in operands]
            if call.name == "mul" and len(sides) == 2 and sides[0].isdisjoint(sides[1]) and curved & set(operands):
                stranger = max((x for side in sides for x in side if x not in self._layers), default=None)
                refusal = Refusal(codes.GATE_PATH, "its layers read different rows")
                refusal = self._stranger(stranger, codes.GATE_PATH, "an operand comes") if stranger else refusal
                self._ledger.decline("gated", source(node), refusal)
            elif len(reached := frozenset[Node]().union(*sides)) <= _DEPTH:
                starts[node] = reached
                curved.update([node] if call.name in _CURVES or curved & set(operands) else ())

    def _report_losses(self, known: set[Node]) -> None:
        survey = self._survey
        for node in survey.named("cross_entropy", "log_softmax", "logsumexp"):
            *_, start = path = self._scores(survey[node].input)
            if node in known or (start in self._layers and start in self._ledger.heads):
                continue
            if start in self._layers:
                refusal = unreached(survey, path, node)
            elif is_picked_from(survey, node) and start not in self._ledger.heads:
                refusal = self._stranger(start, codes.LOSS_NO_HEAD, f"the logits of {at(node)} come")
            else:
                continue
            self._ledger.heads.add(start)
            self._ledger.decline("loss", source(node), refusal)

    def _scores(self, scores: Node) -> list[Node]:
        """The shortest way back to a linear layer that passes no other product. Failing that, the main way."""
        paths = main = [[scores]]
        for _ in range(_DEPTH):
            if found := next((path for path in paths if path[-1] in self._layers), None):
                return found
            steps = ((path, operand) for path in paths for operand in self._earlier_scores(path[-1]))
            paths = list({operand: [*path, operand] for path, operand in steps}.values())
            main = [path for path in paths if path[:-1] == main[0]] or main
        return main[0]

    def _earlier_scores(self, node: Node) -> list[Node]:
        if describe(node) in _PRODUCTS or node.op == "placeholder":
            return []
        operands = [x for x in self._survey.operands(node) if is_tensor(x) and dtype(x).is_floating_point]
        rearranges = self._survey[node].name in _REARRANGEMENTS or len(operands) == 1
        return [x for x in operands if rearranges or (same_width(x, node) and len(shape(x)) > 1)]


def _keeps_columns(part: Node, whole: Node) -> bool:
    """Whether a slice took only some rows. Pairs of neighbours lie along a last axis of two."""
    return same_width(part, whole) and not equal(shape(whole)[-1], 2)


def _origin(node: Node) -> str:
    return "an input of the graph" if node.op == "placeholder" else f"{at(node)}, which is no plain linear layer"

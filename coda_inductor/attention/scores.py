"""The steps from an attention's first product to its weights, each read for what it does to a score."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_inductor.attention import codes
from coda_inductor.attention.calls import number
from coda_inductor.attention.form import HIDDEN, Fill
from coda_inductor.attention.products import Product
from coda_inductor.attention.terms import gate, rounded
from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import at
from coda_inductor.graph.nodes import example, torch_name
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, guard_same_shape, is_tensor, shape

_REGROUPED = 100
"""The labels of leading axes count from here, once a reshape has made new ones."""


class Place(NamedTuple):
    """A tensor, with a label for each of its axes. Those of the leading axes ascend in the order of the heads."""

    node: Node
    labels: tuple[int, ...]


Added = tuple[Place, Node, float]
"""The scores that a tensor is broadcast to, the tensor, and its factor."""


class Scores:
    """Raises a `Refusal` at a step that no kernel has."""

    def __init__(self, survey: Survey, path: list[Node], product: Product) -> None:
        self.survey, self.places = survey, [Place(path[0], tuple(range(len(shape(path[0])))))]
        self.scale, self.cap, self.dropout, self.fill = number(product.alpha, "scale"), 0.0, 0.0, Fill()
        self.rounding = dtype(path[0])
        self.keeps: list[Added] = []
        self.biases: list[Added] = []
        self.sinks: Added | None = None
        self.inert: list[Node] = []
        """The nodes that find a row's maximum, which the softmax cancels."""
        self.kept: list[set[int]] = []
        """The two axes that each reshape has kept."""
        self._along: list[int] = []
        """The axes of the maxima, of the sinks and of the softmax, which must all be the keys'."""
        self._stage = self._before_softmax
        self._columns: tuple[Any, Any] | None = None
        """Where the keys lie among the columns, while the sinks are there too."""
        if product.addend is not None and (beta := number(product.beta, "factor")):
            self.biases.append((self.places[0], product.addend, beta))
        for earlier, node in pairwise(path):
            labels = self._rearranged(earlier, node)
            self.places.append(Place(node, labels or self.places[-1].labels))
            if labels is None and not self._stage(earlier, node):
                raise Refusal(codes.FORM, f"{at(node)} lies between the two products")
        self.key = self._along[-1]
        if set(self._along) != {self.key} or self._columns or self.scale <= 0:
            raise Refusal(codes.FORM, f"the steps after {at(path[0])} are no scaled softmax along the keys")

    def _rearranged(self, earlier: Node, node: Node) -> tuple[int, ...] | None:
        """The labels after a step that changes no value."""
        call, labels = self.survey[node], self.places[-1].labels
        if call.name == "permute":
            return tuple(labels[dim] for dim in call["dims"])
        if self.survey.is_identity(node):
            return labels
        ordered = list(labels[:-2]) == sorted(labels[:-2]) and len(shape(node)) > 1
        if call.name == "reshape" and ordered and guard_same_shape(shape(node)[-2:], shape(earlier)[-2:]):
            self.kept.append(set(labels[-2:]))
            return (*range(_REGROUPED, _REGROUPED + len(shape(node)) - 2), *labels[-2:])
        return None

    def _axis(self, dim: Any) -> bool:
        self._along += [self.places[-1].labels[dim]] if isinstance(dim, int) else []
        return isinstance(dim, int)

    def _before_softmax(self, earlier: Node, node: Node) -> bool:
        survey, call, place = self.survey, self.survey[node], self.places[-1]
        if call.name == "softmax":
            self._stage = self._after_softmax
            return self._axis(call["dim"])
        if call.name == "cat":
            return self._with_sinks(earlier, node)
        if not guard_same_shape(shape(node), shape(earlier)):
            return False
        if (
            call.name == "sub"
            and call.input is earlier
            and call["alpha"] == 1
            and self._is_maximum(call["other"], earlier)
        ):
            return True
        if self.sinks:
            return False
        if survey.is_scaling(node):
            return self._scaled(number(survey.factor(node), "scale"))
        if call.name == "tanh":
            self.cap = 0.0 if self.cap or self.keeps or self.biases or self.inert else 1.0
            return bool(self.cap)
        self.rounding = dtype(node)
        if (found := gate(survey, node)) and found.passed is earlier:
            fill = Fill(found.fill, len(self.biases), replaces=True)
            fits, self.fill = not self.keeps or fill == self.fill, fill
            self.keeps.append((place, found.condition, found.factor))
            return fits
        if call.name not in ("add", "sub") or len(survey.operands(node)) != 2:
            return False
        factor = number(call["alpha"], "factor") * (-1 if call.name == "sub" else 1)
        self.biases.append((place, call["other"], factor) if call.input is earlier else (place, call.input, 1.0))
        return call.input is earlier or factor == 1

    def _scaled(self, factor: float) -> bool:
        """After ``tanh``, a factor is part of the cap, whose argument it is divided out of again."""
        self.scale, self.cap = self.scale * factor, self.cap * factor
        self.biases = [(place, node, own * factor) for place, node, own in self.biases]
        self.fill = self.fill._replace(value=rounded(self.fill.value * factor, self.rounding))
        return factor > 0 and self.fill.value <= HIDDEN

    def _with_sinks(self, earlier: Node, node: Node) -> bool:
        call = self.survey[node]
        others = [x for x in call["tensors"] if x is not earlier]
        if self.sinks or len(call["tensors"]) != 2 or len(others) != 1 or not self._axis(call["dim"]):
            return False
        start = 0 if call["tensors"][0] is earlier else shape(others[0])[call["dim"]]
        self.sinks, self._columns = (self.places[-1], others[0], 1.0), (start, shape(earlier)[call["dim"]])
        return True

    def _is_maximum(self, node: Any, scores: Node) -> bool:
        steps = [node]
        while is_tensor(node) and torch_name(node) in ("detach", "getitem") and node.args[1:] in ((), (0,)):
            steps.append(node := node.args[0])
        if not isinstance(node, Node) or torch_name(node) not in ("max", "amax") or node.args[:1] != (scores,):
            return False
        given: dict[str, Any] = dict(zip(("dim", "keepdim"), node.args[1:], strict=False)) | node.kwargs
        if given.get("keepdim") is not True or not self._axis(given.get("dim")):
            return False
        self.inert += [*steps, *(x for x in node.users if not x.users and not isinstance(example(node), torch.Tensor))]
        return True

    def _after_softmax(self, earlier: Node, node: Node) -> bool:
        call = self.survey[node]
        if call.name == "dropout" and not self.dropout and call["training"] is True:
            self.dropout = number(call["p"], "dropout")
            return True
        if call.name != "slice" or self._columns is None or len(call["cuts"]) != 1 or not call["keeps_axes"]:
            return False
        ((axis, start, _, step),), (first, count), self._columns = call["cuts"], self._columns, None
        start = start + shape(earlier)[axis] if start < 0 else start
        return self._axis(axis) and equal(step, 1) and guard_same_shape((start, shape(node)[axis]), (first, count))

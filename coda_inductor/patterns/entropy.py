"""The entropy of a head's scores, however its products are spelled."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch.fx import Node

from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import number, same_shape, shape
from coda_inductor.operands import LossTerm

_PRODUCTS = {("log p", "p"): "negentropy", ("p", "scores"): "expectation"}


class _Value(NamedTuple):
    name: str
    factor: float = 1.0


def sums(
    survey: Survey, scores: Node, over_classes: Callable[[Node], bool]
) -> Iterator[tuple[Node, LossTerm, tuple[Node, ...]]]:
    """Each sum of ``p * log(p)`` or of ``p * scores``, with the nodes that lead to it."""
    values = {scores: _Value("scores")}

    def accept(node: Node) -> bool:
        operands = [values.get(operand) for operand in survey.operands(node)]
        if not all(operands) or survey.mode[node] != survey.mode[scores] or survey[node].name == "opaque":
            return False
        if same_shape(shape(node), shape(scores)) and (
            value := _of(survey, node, over_classes, *filter(None, operands))
        ):
            values[node] = value
        return node in values

    for product in list(survey.spread([scores], accept)):
        name, factor = values[product]
        for node in survey.readers[product] if name in _PRODUCTS.values() else ():
            if survey[node].name == "sum" and over_classes(node) and survey.mode[node] == survey.mode[scores]:
                yield node, LossTerm(name, factor=factor), tuple(survey.cone(product, values.keys() - {scores}))


def _of(survey: Survey, node: Node, over_classes: Callable[[Node], bool], *operands: _Value) -> _Value | None:
    name, first = survey[node].name, operands[0]
    if name == "mul" and len(operands) == 2:
        product = _PRODUCTS.get(tuple(sorted(value.name for value in operands)))  # type: ignore[arg-type]
        return _Value(product, first.factor * operands[1].factor) if product else None
    if name in ("softmax", "log_softmax") and first.name == "scores" and over_classes(node):
        return _Value("p" if name == "softmax" else "log p")
    if name == "exp" and first == _Value("log p"):
        return _Value("p")
    if first.name != "scores" and survey.is_scaling(node):
        return first._replace(factor=first.factor * number(survey.factor(node)))
    return first if first.name != "scores" and survey.is_lossless(node) else None

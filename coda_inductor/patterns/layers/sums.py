"""A value on its way into a sum."""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import is_number, number, scalar
from coda_inductor.operands import Number


class Addend(NamedTuple):
    """``sum = other + scale * value``, where `nodes` lead from the value to the sum."""

    sum: Node
    other: Node
    scale: Number
    nodes: list[Node]


def addend(survey: Survey, value: Node) -> Addend | None:
    """Follows `value` through casts and constant factors to a sum with another tensor. Each step is the only reader."""
    nodes = scaled(survey, value)
    value = nodes[-1] if nodes else value
    node = survey.sole_reader(value)
    call = survey[node]
    if node is None or call.name not in ("add", "sub") or len(survey.operands(node)) != 2:
        return None
    if value is call["other"] and is_number(call["alpha"]):
        other, factors = call.input, [call["alpha"], -1 if call.name == "sub" else 1]
    elif call.name == "add" and call["alpha"] == 1:
        other, factors = call["other"], []
    else:
        return None
    factors += [survey.factor(step) for step in nodes if survey.is_scaling(step)]
    return Addend(node, other, _product_of(factors), [*nodes, node])


def scaled(survey: Survey, value: Node) -> list[Node]:
    """The casts and constant factors that follow `value`, while each is the only reader."""
    nodes = []
    while (node := survey.sole_reader(value)) and (survey.is_identity(node) or survey.is_scaling(node)):
        nodes.append(value := node)
    return nodes


def _product_of(factors: list[Any]) -> Number:
    factors = [factor for factor in factors if factor != 1]
    return scalar(factors[0]) if len(factors) == 1 else math.prod(map(number, factors), start=1.0)

"""A value on its way into a sum."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

from torch.fx import Node

from coda_inductor.epilogue.program import Role
from coda_inductor.graph.nodes import example
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, is_number, is_per_sample, number, same_shape, scalar, shape
from coda_inductor.operands import Dropout, Number


class Addend(NamedTuple):
    """``sum = other + scale * dropout(value) * prod(vectors)``, where `nodes` lead from the value to the sum."""

    sum: Node
    other: Node
    scale: Number
    nodes: list[Node]
    vectors: tuple[tuple[Role, Node], ...] = ()
    dropout: Dropout | None = None


def addend(survey: Survey, value: Node, *, vectors: bool = False) -> Addend | None:
    """Follows `value` through what `scaled` does, to a sum with another tensor. Each step is the only reader."""
    nodes = scaled(survey, value, vectors=vectors)
    found = tuple(filter(None, (_vector(survey, *step) for step in pairwise([value, *nodes]))))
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
    dropout = next(filter(None, (drawn(survey, step) for step in nodes)), None)
    return Addend(node, other, _product_of(factors), [*nodes, node], found, dropout)


def scaled(survey: Survey, value: Node, *, vectors: bool = False) -> list[Node]:
    """The casts and constant factors that follow `value`, while each is the only reader.

    With `vectors`, those and one dropout may be among them.
    """
    nodes: list[Node] = []
    while node := survey.sole_reader(value):
        drops = drawn(survey, node) and not any(drawn(survey, earlier) for earlier in nodes)
        varies = vectors and (drops or _vector(survey, value, node))
        if not (survey.is_identity(node) or survey.is_scaling(node) or varies):
            break
        nodes.append(value := node)
    return nodes


def drawn(survey: Survey, node: Node) -> Dropout | None:
    """`node` as a dropout whose mask a region can draw."""
    call = survey[node]
    if call.name != "dropout" or call.in_place or call["training"] is not True or not is_number(call["p"]):
        return None
    can = number(call["p"]) < 1 and example(call.input).is_contiguous()
    return Dropout(number(call["p"]), dtype(node), survey.position[node]) if can else None


def _vector(survey: Survey, value: Node, node: Node) -> tuple[Role, Node] | None:
    """What `node` multiplies `value` by, if that varies along the columns, also by sample, or only along the rows.

    Those are a LayerScale, adaLN's gate, and a drop-path or a mask. A learned one of the last is left to its router.
    """
    others = [operand for operand in survey.operands(node) if operand is not value]
    if survey[node].name != "mul" or len(others) != 1 or not same_shape(shape(node), shape(value)):
        return None
    (vector,) = others
    if dtype(vector).is_complex or example(vector).device != example(value).device:
        return None
    if all(equal(size, 1) for size in shape(vector)[:-1]):
        return "column", vector
    if is_per_sample(vector, value):
        return "lookup", vector
    return ("row", vector) if equal(shape(vector)[-1], 1) and not example(vector).requires_grad else None


def _product_of(factors: list[Any]) -> Number:
    factors = [factor for factor in factors if factor != 1]
    return scalar(factors[0]) if len(factors) == 1 else math.prod(map(number, factors), start=1.0)

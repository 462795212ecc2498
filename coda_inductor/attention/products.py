"""A product of two tensors in any spelling, as an einsum."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_inductor.graph.nodes import example
from coda_inductor.graph.signatures import name_of
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import is_tensor, shape

SUMMED = -1
"""The label of the axis that is summed over. That of any other is its position in the result."""


class Product(NamedTuple):
    operands: tuple[Node, Node]
    labels: tuple[tuple[int, ...], tuple[int, ...]]
    alpha: Any = 1
    addend: Node | None = None
    beta: Any = 0


def product(survey: Survey, node: Node) -> Product | None:
    """None also for a linear layer."""
    call = survey[node]
    if name_of(node) == "einsum" and call.name == "opaque":
        return _einsum(node)
    names = {"matmul": ("input", "other"), "bmm": ("input", "mat2"), "baddbmm": ("batch1", "batch2")}.get(call.name)
    if names is None:
        return None
    a, b = (call[name] for name in names)
    rank, ranks = len(shape(node)), (len(shape(a)), len(shape(b)))
    if min(ranks) < min(rank, 3) or min(ranks) < 2 or (rank == 2 and any(_is_weight(survey, x) for x in (a, b))):
        return None
    left, right = (tuple(range(rank - own, rank - 2)) for own in ranks)
    found = Product((a, b), ((*left, rank - 2, SUMMED), (*right, SUMMED, rank - 1)))
    return (
        found._replace(alpha=call["alpha"], addend=call.input, beta=call["beta"]) if call.name == "baddbmm" else found
    )


def _is_weight(survey: Survey, node: Node) -> bool:
    while survey[node].name in ("permute", "cast"):
        node = survey[node].input
    return isinstance(example(node), torch.nn.Parameter)


def _einsum(node: Node) -> Product | None:
    equation, *given = node.args
    operands: Any = tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else tuple(given)
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2 or not all(map(is_tensor, operands)):
        return None
    inputs, _, output = equation.replace(" ", "").partition("->")
    *sides, result = (
        _letters(text, x) for text, x in zip((*inputs.split(","), output), (*operands, node), strict=True)
    )
    summed = [set(side) - set(result) for side in sides]
    if len(summed[0]) != 1 or summed[0] != summed[1] or any(len(set(side)) < len(side) for side in sides):
        return None
    a, b = (tuple(result.index(letter) if letter in result else SUMMED for letter in side) for side in sides)
    return Product(operands, (a, b))


def _letters(text: str, node: Node) -> list[Any]:
    """An ellipsis becomes numbers, which count from its end."""
    before, _, after = text.partition("...")
    return [*before, *range(len(before + after) - len(shape(node)), 0), *after]

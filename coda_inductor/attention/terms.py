"""Reads a float mask back to the booleans and biases that it is made of, so that it is never built."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_inductor import torch_private as private
from coda_inductor.attention.calls import Call, Term
from coda_inductor.attention.form import HIDDEN, Fill
from coda_inductor.attention.scopes import Scope
from coda_inductor.graph.nodes import example, torch_name
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, is_number, is_tensor, number, shape

_CONSTANTS = {"zeros": None, "zeros_like": None, "new_zeros": None, "tensor": 0, "scalar_tensor": 0}
_CONSTANTS |= {"full": 1, "full_like": 1, "new_full": 2, "new_tensor": 1}
"""Where among its arguments each has its value."""


class Gate(NamedTuple):
    """``where(condition, passed, fill)``, or with the two the other way round if `factor` is negative."""

    condition: Node
    factor: float
    passed: Any
    fill: float


def constant(survey: Survey, value: Any) -> float | None:
    """What a number is, or every element of a tensor that is made from one."""
    if not is_tensor(value):
        return number(value) if is_number(value) else None
    if survey.memory.writers(value):
        return None
    if survey[value].name in ("reshape", "cast"):
        found = constant(survey, survey[value].input)
    elif (position := _CONSTANTS.get(torch_name(value), -1)) is None:
        found = 0.0
    else:
        given = value.args[position] if 0 <= position < len(value.args) else value.kwargs.get("fill_value")
        found = number(given) if position >= 0 and is_number(given) else None
    return found if found is None or not dtype(value).is_floating_point else rounded(found, dtype(value))


def rounded(value: float, to: torch.dtype) -> float:
    with private.real_tensors():
        return torch.tensor(value, dtype=torch.float64, device="cpu").to(to).item()


def gate(survey: Survey, node: Node) -> Gate | None:
    """If `node` puts a number that hides a key wherever a boolean says."""
    call = survey[node]
    if call.name == "masked_fill":
        readings = [(call["mask"], -1.0, call.input, call["value"])]
    elif call.name == "where":
        readings = [
            (call["condition"], 1.0, call.input, call["other"]),
            (call["condition"], -1.0, call["other"], call.input),
        ]
    else:
        return None
    for condition, factor, passed, fill in readings:
        if (value := constant(survey, fill)) is not None and value <= HIDDEN and dtype(condition) == torch.bool:
            return Gate(condition, factor, passed, rounded(value, dtype(node)))
    return None


def unfolded(call: Call, scope: Scope) -> Call:
    """`call`, with each term as early in the graph, and as far out of checkpointed bodies, as it is the same there."""
    keeps = [term._replace(node=scope.origin(term.node)) for term in call.keeps]
    fill, sides = call.form.fill, (call.biases[: call.form.fill.early], call.biases[call.form.fill.early :])
    early, late = ([part for term in side for part in _addends(term, scope)] for side in sides)
    gates = [(term, found) for term in late if not keeps and (found := _gate_of(term, scope))]
    if gates:
        term, found = max(gates, key=lambda pair: private.number_hint(example(pair[0].node).numel()) or 0)
        late.remove(term)
        keeps = [term.through(scope.origin(found.condition), found.factor)]
        zero = constant(scope.around(term.node).survey, found.passed) == 0
        early = [] if zero else _addends(term.through(found.passed, term.factor), scope)
        fill = Fill(rounded(found.fill * term.factor, term.dtype))
    form = call.form._replace(fill=fill._replace(early=len(early)))
    return replace(call, keeps=tuple(keeps), biases=(*early, *late), form=form)


def _gate_of(term: Term, scope: Scope) -> Gate | None:
    survey = scope.around(term.node).survey
    found = gate(survey, term.node) if _is_steady(survey, term.node) else None
    if (
        found is None
        or found.fill * term.factor > HIDDEN
        or not (is_tensor(found.passed) or constant(survey, found.passed) == 0)
    ):
        return None
    condition = term.through(found.condition)
    heads = [shape(found.condition)[axis] for axis in condition.axes.order[1:-2] if axis >= 0]
    return (
        found
        if (len(term.axes.order) > 3 and all(equal(size, 1) for size in heads)) or len(shape(found.condition)) < 3
        else None
    )


def _addends(term: Term, scope: Scope) -> list[Term]:
    term = term._replace(node=scope.origin(term.node))
    survey = scope.around(term.node).survey
    call, operands = survey[term.node], survey.operands(term.node)
    if constant(survey, term.node) == 0 and not example(term.node).requires_grad:
        return []
    is_sum = call.name == "add" and call["alpha"] == 1 and len(operands) == 2
    opens = (is_sum or survey.is_lossless(term.node)) and all(dtype(x).is_floating_point for x in operands)
    if opens and _is_steady(survey, term.node):
        return [part for x in operands for part in _addends(term.through(x, term.factor), scope)]
    return [term]


def _is_steady(survey: Survey, node: Node) -> bool:
    """Whether its operands can stand for it later on, gradients included."""
    tensors = [x for x in survey.operands(node) if is_tensor(x)]
    tracked = example(node).requires_grad or not any(example(x).requires_grad for x in tensors)
    return tracked and not any(survey.memory.writers(x) for x in (node, *tensors))

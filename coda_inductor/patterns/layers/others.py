"""Layers that stand where a linear one would, and are declined by name."""

from pathlib import Path

import torch
from torch.fx import Node

from coda_inductor import torch_private as private
from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import at
from coda_inductor.graph.nodes import bodies_of, describe, example, source
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, is_tensor, shape
from coda_inductor.patterns import codes

_DEPTH = 10
_VECTOR_NORMS = ("linalg_norm", "linalg_vector_norm", "norm")


def refusal(survey: Survey, node: Node, depth: int = _DEPTH) -> Refusal | None:
    """If `node` is such a layer, or nearly its result."""
    near = [node]
    for _ in range(depth):
        for each in near:
            if describe(each) in _VECTOR_NORMS and len(shape(each.all_input_nodes[0])) == 2:
                return Refusal(codes.DORA, f"{at(each)} takes the norms of a weight, as DoRA does")
            if Path(source(each).path).parts[-3:-1] == ("torchao", "float8"):
                return Refusal(codes.TORCHAO, f"{at(each)} is a layer that torchao has converted to FP8")
            if survey[each].name == "opaque" and any(map(_is_quantised, each.all_input_nodes)):
                return Refusal(codes.QUANTISED, f"{at(each)} runs {_name(each)} on quantised weights")
        steps = (each for each in near if survey[each].name not in ("linear", "matmul", "addmm"))
        near = list(dict.fromkeys(x for each in steps for x in _earlier(survey, each)))
    return None


def _earlier(survey: Survey, node: Node) -> list[Node]:
    return survey.operands(node) if survey[node].name != "opaque" or describe(node) == "getitem" else []


def _is_quantised(node: Node) -> bool:
    if not is_tensor(node) or example(node).dim() < 2 or dtype(node) == torch.bool:
        return False
    return dtype(node).itemsize == 1 or dtype(node) == torch.int32


def _name(node: Node) -> str:
    inner = (x for body in bodies_of(node)[:1] for x in body.graph.nodes if private.is_operator(x.target))
    named = [*inner, node][-2:][0]
    return f"`{named.target}`" if private.is_operator(named.target) else f"`{describe(named)}`"

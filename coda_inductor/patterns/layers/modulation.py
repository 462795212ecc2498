"""adaLN: a norm whose result is scaled and shifted by vectors that each sample has for itself."""

import math
from dataclasses import replace

from torch.fx import Node

from coda_inductor.graph.barriers import Cover
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import equal, is_per_sample, shape
from coda_inductor.patterns.matches import NormLayer


def with_modulation(survey: Survey, norm: NormLayer) -> NormLayer:
    """`norm` with the products, sums and casts that follow it, while each is the only reader."""
    output, nodes, steps = norm.output, list[Node](), list[tuple[str, Node]]()
    while (node := survey.sole_reader(output)) is not None:
        call = survey[node]
        others = [operand for operand in survey.operands(node) if operand is not output]
        is_plain = call.name == "mul" or (call.name == "add" and call["alpha"] == 1)
        if is_plain and len(others) == 1 and is_per_sample(others[0], output):
            if any(_samples_differ(others[0], earlier) for _, earlier in steps):
                break
            steps.append((call.name, others[0]))
        elif not survey.is_identity(node):
            break
        nodes.append(output := node)
    if not steps:
        return norm
    cover = norm.cover | Cover.of(nodes, (vector for _, vector in steps))
    return replace(norm, operands=norm.operands._replace(modulation=tuple(steps)), output=output, cover=cover)


def _samples_differ(a: Node, b: Node) -> bool:
    """A video's vectors may be for each clip or for each frame."""
    first, second = (math.prod(shape(vector)[:-1]) for vector in (a, b))
    return not (equal(first, second) or equal(first, 1) or equal(second, 1))

"""A linear layer whose result, or the norm of it, is only added to a tensor of its shape."""

from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from coda_inductor.findings import Refusal
from coda_inductor.graphs import source
from coda_inductor.patterns import codes
from coda_inductor.patterns.barriers import Found, at, outside_reader, region
from coda_inductor.patterns.linears import addend, scaled
from coda_inductor.patterns.matches import Linear, Norm, Residual
from coda_inductor.patterns.survey import Survey
from coda_inductor.patterns.values import dtype, same_shape, shape


def find_residual(survey: Survey, layer: Found[Linear], norm: Found[Norm] | None = None) -> Found[Residual] | None:
    """`norm` is one of the layer's result. Raises a `Refusal` for a sum behind dropout or beside another reader."""
    linear = layer.match
    value = norm.match.output if norm else linear.output
    added = addend(survey, value)
    if added is None:
        _refuse_near_miss(survey, linear, value)
        return None
    if not _is_stream(added.other, linear) or not same_shape(shape(added.sum), shape(linear.output)):
        return None
    residual = Residual(linear, added.other, added.sum, source(added.sum), added.scale, norm.match if norm else None)
    area = layer.region | region(added.nodes, (added.other, added.scale))
    return Found(residual, area | norm.region.unshared() if norm else area)


def _is_stream(node: Node, linear: Linear) -> bool:
    return dtype(node).is_floating_point and same_shape(shape(node), shape(linear.output))


def _refuse_near_miss(survey: Survey, linear: Linear, value: Node) -> None:
    value = [value, *scaled(survey, value)][-1]
    dropout = survey.sole_reader(value)
    if dropout and survey[dropout].name == "dropout":
        value = [dropout, *scaled(survey, dropout)][-1]
    else:
        dropout = None
    for node in survey.readers[value]:
        others = [operand for operand in survey.operands(node) if operand is not value]
        if survey[node].name == "add" and others and _is_stream(others[0], linear):
            if dropout:
                raise Refusal(codes.DROPOUT, f"{at(dropout)} drops with p={survey[dropout]['p']}")
            if second := next((reader for reader in survey.readers[value] if reader is not node), None):
                raise outside_reader(value, second)


def with_next_norm(survey: Survey, residual: Residual, norms: Mapping[Node, Norm]) -> Residual:
    """Names the norm whose gain and statistic this GEMM's epilogue can prepare. `norms` is by the node each reads."""
    norm = norms.get(residual.output)
    if norm is None or survey.mode[norm.output] != survey.mode[residual.output]:
        return residual
    if not survey.is_final(residual.output):
        return residual
    for operand in (norm.gain, norm.eps):
        if isinstance(operand, Node):
            exists = operand.op == "placeholder" or survey.position[operand] < survey.position[residual.linear.output]
            if not exists or survey.memory.writers(operand):
                return residual
    return replace(residual, next_norm=norm)

"""A linear layer whose result, or the norm of it, is only scaled and added to a tensor of its shape."""

from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import Cover, at, outside_reader
from coda_inductor.graph.nodes import source
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, same_shape, shape
from coda_inductor.patterns import codes
from coda_inductor.patterns.layers.sums import addend, scaled
from coda_inductor.patterns.matches import Layer, NormLayer, Residual


def find_residual(survey: Survey, layer: Layer, norm: NormLayer | None = None) -> Residual | None:
    """`norm` is one of the layer's result. Raises a `Refusal` for a sum that only just fails to match."""
    value = norm.output if norm else layer.output
    added = addend(survey, value, vectors=True)
    if added is None:
        _refuse_near_miss(survey, layer, value)
        return None
    if not _is_stream(added.other, layer) or not same_shape(shape(added.sum), shape(layer.output)):
        return None
    operands = (added.other, added.scale, *(vector for _, vector in added.vectors))
    cover = layer.cover | Cover.of(added.nodes, operands) | (norm.cover.unshared() if norm else Cover())
    factors = (added.scale, norm, added.vectors, added.dropout)
    return Residual(layer, added.other, added.sum, source(added.sum), cover, *factors)


def _is_stream(node: Node, layer: Layer) -> bool:
    return dtype(node).is_floating_point and same_shape(shape(node), shape(layer.output))


def _refuse_near_miss(survey: Survey, layer: Layer, value: Node) -> None:
    value = [value, *scaled(survey, value, vectors=True)][-1]
    dropout = survey.sole_reader(value)
    if dropout and survey[dropout].name == "dropout":
        value = [dropout, *scaled(survey, dropout, vectors=True)][-1]
    else:
        dropout = None
    for node in survey.readers[value]:
        others = [operand for operand in survey.operands(node) if operand is not value]
        if survey[node].name == "add" and others and _is_stream(others[0], layer):
            if dropout:
                raise Refusal(codes.DROPOUT, f"{at(dropout)} drops with p={survey[dropout]['p']}")
            if second := next((reader for reader in survey.readers[value] if reader is not node), None):
                raise outside_reader(value, second)


def with_next_norm(survey: Survey, residual: Residual, norms: Mapping[Node, NormLayer]) -> Residual:
    """Names the norm whose gain and statistic this GEMM's epilogue can prepare. `norms` is by the node each reads."""
    norm = norms.get(residual.output)
    if norm is None or survey.mode[norm.output] != survey.mode[residual.output]:
        return residual
    if norm.operands.modulation or not survey.is_final(residual.output):
        return residual
    for operand in (norm.operands.gain, norm.operands.eps):
        if isinstance(operand, Node):
            exists = operand.op == "placeholder" or survey.position[operand] < survey.position[residual.layer.output]
            if not exists or survey.memory.writers(operand):
                return residual
    return replace(residual, next_norm=norm)

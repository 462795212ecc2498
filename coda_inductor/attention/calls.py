"""One attention of a graph in any spelling, and the reading of a call of `scaled_dot_product_attention`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from coda_inductor import torch_private as private
from coda_inductor.attention import codes
from coda_inductor.attention.axes import USUAL, Axes
from coda_inductor.attention.form import Form
from coda_inductor.attention.repeats import Heads, unrepeated
from coda_inductor.findings import Refusal
from coda_inductor.graph.nodes import example, traced
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, is_tensor, shape

_ATEN = torch.ops.aten.scaled_dot_product_attention
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Term(NamedTuple):
    """A tensor that is broadcast to the scores: a bias, sinks, or a boolean that hides keys."""

    node: Node
    axes: Axes
    factor: float
    """For a boolean, -1 if it is true where a key is hidden."""
    dtype: torch.dtype
    """What a bias is rounded to."""

    def through(self, operand: Node, factor: float = 1.0) -> "Term":
        """The term for an operand that is broadcast to this one."""
        shift = len(shape(operand)) - len(shape(self.node))
        return Term(operand, self.axes._replace(order=tuple(x + shift for x in self.axes.order)), factor, self.dtype)


@dataclass(frozen=True)
class Call:
    node: Node
    """The result."""
    query: Heads
    key: Heads
    value: Heads
    form: Form
    dtype: torch.dtype
    """What its products run in."""
    keeps: tuple[Term, ...] = ()
    biases: tuple[Term, ...] = ()
    sinks: Term | None = None
    causal: Any = False
    axes: Axes = USUAL
    """Of the result."""
    grouped: bool = False
    """Whether a repeat of the keys and values has been left out."""


def is_attention(node: Node) -> bool:
    return node.op == "call_function" and node.target in (F.scaled_dot_product_attention, _ATEN, _ATEN.default)


def number(argument: Any, what: str) -> float:
    """A scalar argument's value. Where it is symbolic this adds the guard that the call itself would add."""
    value = traced(argument)
    if isinstance(value, torch.Tensor) or private.number_hint(value) is None:
        raise Refusal(codes.KERNEL, f"the {what} is computed from a tensor")
    return float(value)


def arguments(node: Node) -> dict[str, Any]:
    return dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs


def read(node: Node, survey: Survey) -> Call:
    given = arguments(node)
    (query, key, value), mask = (Heads(given[name]) for name in _PARAMETERS[:3]), given.get("attn_mask")
    tensors: list[Any] = [x for x in (query.node, key.node, value.node, mask) if is_tensor(x)]
    if not all(private.is_plain_example(example(x)) for x in tensors):
        raise Refusal(codes.KERNEL, "an operand is a tensor subclass, nested, or under a `torch.func` transform")
    if any(len(shape(x)) != 4 for x in tensors[:3]) or len(shape(tensors[-1])) > 4:
        raise Refusal(codes.SHAPE, f"the operands are {', '.join(str(shape(x)) for x in tensors)}")
    scale = 1 / math.sqrt(shape(query.node)[3]) if given.get("scale") is None else number(given["scale"], "scale")
    rounding = "float64" if dtype(node) == torch.float64 else "float32"
    form = Form(scale, dropout=number(given.get("dropout_p", 0.0), "dropout"), rounding=rounding)
    keys, values = unrepeated(key, value, node, survey.memory)
    terms: dict[str, Any] = {}
    if mask is not None:
        autocast = torch.is_autocast_enabled(example(node).device.type) or survey.mode[node].contexts
        term = Term(node, USUAL, 1.0, dtype(node if autocast else mask)).through(mask)
        terms = {"keeps" if dtype(mask) == torch.bool else "biases": (term,)}
    causal = given.get("is_causal", False)
    return Call(node, query, keys, values, form, dtype(node), causal=causal, grouped=keys is not key, **terms)

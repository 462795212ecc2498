"""Reading the operands of one call of `scaled_dot_product_attention`."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from coda_inductor.attention.repeats import Heads, before_repeat
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import example
from coda_inductor.graph.values import equal

_ATEN = torch.ops.aten.scaled_dot_product_attention
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def is_attention(node: Node) -> bool:
    return node.op == "call_function" and node.target in (F.scaled_dot_product_attention, _ATEN, _ATEN.default)


@dataclass(frozen=True)
class Call:
    node: Node
    query: Node
    key: Heads
    value: Heads
    repeats: tuple[Node, ...]
    """The repeated keys and values that the call read, if it did."""
    mask: Node | None
    causal: bool
    dropout: Any
    scale: Any

    @property
    def keys(self) -> int:
        return example(self.key.node).shape[1 if self.key.transposed else 2]


def read(node: Node, memory: Memory) -> Call:
    arguments: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
    query, key, value = (arguments[name] for name in _PARAMETERS[:3])
    heads, repeats = (Heads(key), Heads(value)), tuple[Node, ...]()
    keys, values = before_repeat(key, node, memory), before_repeat(value, node, memory)
    if keys and values and equal(keys.heads, values.heads):
        heads, repeats = (keys, values), (key, value)
    mask, causal = arguments.get("attn_mask"), arguments.get("is_causal", False)
    return Call(node, query, *heads, repeats, mask, causal, arguments.get("dropout_p", 0.0), arguments.get("scale"))

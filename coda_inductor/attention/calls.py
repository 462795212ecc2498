"""Reading one call of `scaled_dot_product_attention`: its operands, and the keys and values before their repeat."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from coda_inductor import torch_private as private
from coda_inductor.attention import codes
from coda_inductor.attention.origin import is_pure, is_written, name_of
from coda_inductor.findings import Refusal
from coda_inductor.graphs import example, traced

_ATEN = torch.ops.aten.scaled_dot_product_attention
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def is_attention(node: Node) -> bool:
    return node.op == "call_function" and node.target in (F.scaled_dot_product_attention, _ATEN, _ATEN.default)


def same(left: Any, right: Any) -> bool:
    """Whether two sizes or shapes are equal whatever the dynamic sizes are. Adds no guard."""
    if isinstance(left, tuple):
        return len(left) == len(right) and all(map(same, left, right))
    return statically_known_true(sym_eq(left, right))


class Heads(NamedTuple):
    """Keys or values as they were before a repeat."""

    node: Node
    transposed: bool = False
    """Whether `node` is [batch, length, heads, head size]."""

    @property
    def heads(self) -> int:
        return example(self.node).shape[2 if self.transposed else 1]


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


def read(node: Node) -> Call:
    arguments: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
    query, key, value = (arguments[name] for name in _PARAMETERS[:3])
    heads, repeats = (Heads(key), Heads(value)), tuple[Node, ...]()
    keys, values = _before_repeat(key, node), _before_repeat(value, node)
    if keys and values and same(keys.heads, values.heads):
        heads, repeats = (keys, values), (key, value)
    mask, causal = arguments.get("attn_mask"), arguments.get("is_causal", False)
    return Call(node, query, *heads, repeats, mask, causal, arguments.get("dropout_p", 0.0), arguments.get("scale"))


def _before_repeat(repeated: Node, reader: Node) -> Heads | None:
    """What `repeated` was before each of its heads was repeated in place, if that still holds when `reader` runs."""
    if example(repeated).dim() != 4:
        return None
    node, axis = repeated, 1
    while True:
        if name_of(node) == "transpose" and node.args[1:] in ((1, 2), (2, 1), (-3, -2), (-2, -3)):
            axis = 3 - axis
        elif name_of(node) != "contiguous":
            break
        node = _first(node)
    before = _interleaved(node, axis) or _expanded(node, axis)
    if before is None or _gradient_is_touched(before, repeated):
        return None
    if is_written(before) or is_written(repeated):
        between = min(user for user in before.users if user <= node and _feeds(user, node))
        while between is not reader:
            if not is_pure(between):
                return None
            between = between.next
    return Heads(before, transposed=axis == 2)


def _gradient_is_touched(before: Node, repeated: Node) -> bool:
    """Whether the gradient is cut or hooked on its way from `repeated` back to `before`."""
    node = repeated
    while node is not before:
        if any("register_hook" in str(user.target) or name_of(user) == "retain_grad" for user in node.users):
            return True
        if example(node).requires_grad != example(before).requires_grad:
            return True
        node = _first(node)
    return False


def _first(node: Node) -> Node:
    return node.all_input_nodes[0]


def _feeds(early: Node, late: Node) -> bool:
    while late > early:
        late = _first(late)
    return late is early


def _interleaved(node: Node, axis: int) -> Node | None:
    if name_of(node) != "repeat_interleave":
        return None
    arguments: dict[str, Any] = dict(zip(("input", "repeats", "dim"), node.args, strict=False)) | node.kwargs
    uniform = isinstance(traced(arguments.get("repeats")), int | torch.SymInt)
    return arguments["input"] if uniform and arguments.get("dim") in (axis, axis - 4) else None


def _expanded(node: Node, axis: int) -> Node | None:
    """A new dimension after the heads, expanded, and merged with them."""
    if name_of(node) not in ("reshape", "view", "flatten"):
        return None
    wide = _first(node)
    while name_of(wide) == "contiguous":
        wide = _first(wide)
    if name_of(wide) != "expand" or not _adds_dimension(thin := _first(wide)):
        return None
    before = _first(thin)
    shape, groups = tuple(example(before).shape), example(wide).shape[axis + 1 : axis + 2]
    if len(shape) != 4 or not groups:
        return None
    head, tail = shape[: axis + 1], shape[axis + 1 :]
    expected = (
        (thin, (*head, 1, *tail)),
        (wide, (*head, groups[0], *tail)),
        (node, (*head[:-1], head[-1] * groups[0], *tail)),
    )
    kept = all(
        same(example(step).shape, shape) and example(step).dtype == example(before).dtype for step, shape in expected
    )
    return before if kept else None


def _adds_dimension(node: Node) -> bool:
    if name_of(node) == "getitem":
        index = node.args[1]
        return isinstance(index, tuple) and all(each in (None, ..., slice(None)) for each in index)
    return name_of(node) in ("unsqueeze", "view", "reshape")


def _number(argument: Any, what: str) -> float:
    """A scalar argument's value. Where it is symbolic this adds the guard that the call itself would add."""
    value = traced(argument)
    if isinstance(value, torch.Tensor) or private.number_hint(value) is None:
        raise Refusal(codes.KERNEL, f"the {what} is computed from a tensor")
    return float(value)


def scale_of(call: Call) -> float:
    scale = 1 / math.sqrt(example(call.query).shape[3]) if call.scale is None else _number(call.scale, "scale")
    if scale <= 0:  # Flash attention hides a score before it scales it.
        raise Refusal(codes.KERNEL, f"the scale is {scale}")
    return scale


def check(call: Call) -> None:
    """Refuse a call that the kernels would not serve exactly as eager does."""
    q, k, v = (example(node) for node in (call.query, call.key.node, call.value.node))
    mask = None if call.mask is None else example(call.mask)
    for tensor in (q, k, v) if mask is None else (q, k, v, mask):
        if not private.is_plain_example(tensor):
            raise Refusal(codes.KERNEL, "an operand is a tensor subclass, nested, or under a `torch.func` transform")
    if dropout := _number(call.dropout, "dropout"):
        raise Refusal(codes.DROPOUT, f"dropout_p is {dropout}")
    shapes = f"the queries are {tuple(q.shape)}, the keys {tuple(k.shape)} and the values {tuple(v.shape)}"
    if not (q.dim() == k.dim() == v.dim() == 4 and same(q.shape[0], k.shape[0]) and same(q.shape[0], v.shape[0])):
        raise Refusal(codes.SHAPE, shapes)
    if not all(private.number_hint(size) for size in (*q.shape, *k.shape)):
        raise Refusal(codes.SHAPE, f"a size is zero or depends on data: {shapes}")
    if not same(call.key.heads, call.value.heads) or q.shape[1] % call.key.heads != 0:
        raise Refusal(codes.SHAPE, shapes)
    if q.shape[1] != example(call.node).shape[1]:
        raise Refusal(codes.SHAPE, "the queries' one head is broadcast to those of the keys")
    _check_kernel(call, q, v)
    if mask is not None:
        _check_mask(call, q, mask)
    elif call.causal is not False and not (call.causal is True and same(q.shape[2], call.keys)):
        raise Refusal(codes.SHAPE, f"is_causal is set, and {shapes}")


def _check_kernel(call: Call, q: torch.Tensor, v: torch.Tensor) -> None:
    dtype, size = example(call.node).dtype, q.shape[3]
    if size != v.shape[3]:
        raise Refusal(codes.KERNEL, f"the head size is {size} for keys and {v.shape[3]} for values")
    if q.device.type == "cpu":
        return
    if not q.is_cuda or torch.version.hip or not torch.backends.cuda.is_flash_attention_available():
        raise Refusal(codes.KERNEL, f"there is no flash attention for {q.device} in this build of PyTorch")
    capability = torch.cuda.get_device_capability(q.device)
    if capability < (8, 0):
        raise Refusal(codes.KERNEL, f"the GPU's compute capability is {capability}")
    if dtype not in (torch.bfloat16, torch.float16):
        raise Refusal(codes.KERNEL, f"the dtype is {dtype}")
    # Some GPUs have too little shared memory for the backward at head sizes from 200 to 224.
    if size % 8 != 0 or size > 256 or (192 < size <= 224 and capability not in ((8, 0), (9, 0))):
        raise Refusal(codes.KERNEL, f"the head size is {size}")


def _check_mask(call: Call, q: torch.Tensor, mask: torch.Tensor) -> None:
    if mask.dtype != torch.bool:
        raise Refusal(codes.ADDITIVE, f"the mask's dtype is {mask.dtype}")
    if call.causal is not False:
        raise Refusal(codes.SHAPE, "the call has both a mask and is_causal")
    batch, heads, queries, keys = (1, 1, 1, 1, *mask.shape)[-4:]
    fits = (
        mask.dim() <= 4
        and (same(batch, 1) or batch == q.shape[0])
        and (same(heads, 1) or same(mask.stride(-3), 0))
        and (same(queries, 1) or queries == q.shape[2])
        and keys == call.keys
    )
    if not fits:
        raise Refusal(codes.SHAPE, f"the mask is {tuple(mask.shape)} and the queries are {tuple(q.shape)}")

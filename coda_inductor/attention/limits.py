"""Which attention calls the kernels serve exactly as eager does. The others are refused."""

import math
from typing import Any

import torch

from coda_inductor import torch_private as private
from coda_inductor.attention import codes
from coda_inductor.attention.calls import Call
from coda_inductor.findings import Refusal
from coda_inductor.graph.nodes import example, traced
from coda_inductor.graph.values import equal

_GRID = 65535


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


def check_device(call: Call) -> None:
    device = example(call.query).device
    nvidia = device.type == "cuda" and not torch.version.hip
    if device.type != "cpu" and not (nvidia and torch.backends.cuda.is_flash_attention_available()):
        raise Refusal(codes.KERNEL, f"there is no flash attention for {device} in this build of PyTorch")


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
    if not (q.dim() == k.dim() == v.dim() == 4 and equal(q.shape[0], k.shape[0]) and equal(q.shape[0], v.shape[0])):
        raise Refusal(codes.SHAPE, shapes)
    if not all(private.number_hint(size) for size in (*q.shape, *k.shape)):
        raise Refusal(codes.SHAPE, f"a size is zero or depends on data: {shapes}")
    if not equal(call.key.heads, call.value.heads) or q.shape[1] % call.key.heads != 0:
        raise Refusal(codes.SHAPE, shapes)
    if q.shape[1] != example(call.node).shape[1]:
        raise Refusal(codes.SHAPE, "the queries' one head is broadcast to those of the keys")
    _check_kernel(call, q, v)
    if mask is not None:
        _check_mask(call, q, mask)
    elif call.causal is not False and not (call.causal is True and equal(q.shape[2], call.keys)):
        raise Refusal(codes.SHAPE, f"is_causal is set, and {shapes}")


def _check_kernel(call: Call, q: torch.Tensor, v: torch.Tensor) -> None:
    dtype, size = example(call.node).dtype, q.shape[3]
    if size != v.shape[3]:
        raise Refusal(codes.KERNEL, f"the head size is {size} for keys and {v.shape[3]} for values")
    if q.device.type == "cpu":
        return
    capability = torch.cuda.get_device_capability(q.device)
    if capability < (8, 0):
        raise Refusal(codes.KERNEL, f"the GPU's compute capability is {capability}")
    if dtype not in (torch.bfloat16, torch.float16):
        raise Refusal(codes.KERNEL, f"the dtype is {dtype}")
    if q.shape[0] > _GRID or q.shape[1] > _GRID:
        raise Refusal(codes.KERNEL, f"the queries are {tuple(q.shape)}, and a kernel's grid holds {_GRID} sequences")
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
        and (equal(batch, 1) or batch == q.shape[0])
        and (equal(heads, 1) or equal(mask.stride(-3), 0))
        and (equal(queries, 1) or queries == q.shape[2])
        and keys == call.keys
    )
    if not fits:
        raise Refusal(codes.SHAPE, f"the mask is {tuple(mask.shape)} and the queries are {tuple(q.shape)}")

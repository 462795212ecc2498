"""Which attention calls the kernels serve exactly as eager does. The others are refused."""

import torch
from torch.fx import Node

from coda_inductor import torch_private as private
from coda_inductor.attention import codes, inserted
from coda_inductor.attention.calls import Call, Term
from coda_inductor.attention.repeats import Heads
from coda_inductor.findings import Refusal
from coda_inductor.graph.nodes import example
from coda_inductor.graph.values import equal, guard_same_shape

_GRID = 65535


def check_device(node: Node) -> None:
    device = example(node).device
    nvidia = device.type == "cuda" and not torch.version.hip
    if device.type != "cpu" and not (nvidia and torch.backends.cuda.is_flash_attention_available()):
        raise Refusal(codes.KERNEL, f"there is no flash attention for {device} in this build of PyTorch")


def check(call: Call, *, same_random: bool) -> None:
    """Refuse a call that the kernels would not serve as eager does. `same_random` asks for eager's random numbers."""
    q, k, v = (heads.value for heads in (call.query, call.key, call.value))
    shapes = f"the queries are {tuple(q.shape)}, the keys {tuple(k.shape)} and the values {tuple(v.shape)}"
    if not all(private.number_hint(size) for size in (*q.shape, *k.shape, *v.shape)):
        raise Refusal(codes.SHAPE, f"a size is zero or depends on data: {shapes}")
    alike = guard_same_shape((q.shape[0], q.shape[3], *k.shape[:3]), (k.shape[0], k.shape[3], *v.shape[:3]))
    if not alike or q.shape[1] % k.shape[1] != 0:
        raise Refusal(codes.SHAPE, shapes)
    if not equal(q.shape[1], Heads(call.node, call.axes).value.shape[1]):
        raise Refusal(codes.SHAPE, "the queries' one head is broadcast to those of the keys")
    if call.form.scale <= 0:  # Flash attention hides a score before it scales it.
        raise Refusal(codes.KERNEL, f"the scale is {call.form.scale}")
    if call.causal is not False and (call.keeps or call.biases):
        raise Refusal(codes.SHAPE, "the call has both a mask and is_causal")
    if call.causal is not False and not (call.causal is True and equal(q.shape[2], k.shape[2])):
        raise Refusal(codes.SHAPE, f"is_causal is set, and {shapes}")
    for term in (*call.keeps, *call.biases):
        _check_term(term, q, k, keep=term in call.keeps)
    _check_dropout(call, q.is_cuda, same_random)
    _check_kernel(call.dtype, q, v)


def _check_dropout(call: Call, on_gpu: bool, same_random: bool) -> None:
    if not (dropout := call.form.dropout):
        return
    if same_random or not 0 < dropout < 1:
        raise Refusal(codes.DROPOUT, f"dropout_p is {dropout}" + ", and `fallback_random` is set" * same_random)
    if on_gpu and (call.form.cap or any(bias.dtype != call.dtype for bias in call.biases)):
        raise Refusal(codes.DROPOUT, f"dropout_p is {dropout}, beside a soft cap or a bias in another dtype")


def _check_kernel(dtype: torch.dtype, q: torch.Tensor, v: torch.Tensor) -> None:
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
    for size in (q.shape[3], v.shape[3]):
        if size % 8 != 0 or size > 256 or (192 < size <= 224 and capability not in ((8, 0), (9, 0))):
            raise Refusal(codes.KERNEL, f"the head size is {size}")


def _check_term(term: Term, q: torch.Tensor, k: torch.Tensor, *, keep: bool) -> None:
    given = example(term.node)
    if not private.is_plain_example(given) or given.device != q.device:
        raise Refusal(codes.KERNEL, "a mask is a tensor subclass, or is on another device")
    if not keep and not given.is_floating_point():
        raise Refusal(codes.ADDITIVE, f"the mask's dtype is {given.dtype}")
    batch, heads, queries, keys = shape_of(term)
    wanted = [1 if equal(own, 1) else size for own, size in zip((batch, heads, queries), q.shape, strict=False)]
    if not guard_same_shape((batch, heads, queries, keys), (*wanted, k.shape[2])) or (keep and not equal(heads, 1)):
        raise Refusal(codes.SHAPE, f"the mask is {tuple(given.shape)} and the queries are {tuple(q.shape)}")


def shape_of(term: Term) -> torch.Size:
    with private.faking(example(term.node)):
        return inserted.term(example(term.node), *term[1:]).shape

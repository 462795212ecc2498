"""FlashAttention-4, from the extra ``flash``. It is a beta, and its functions that take a log-sum-exp are private."""

import functools
import importlib
import importlib.machinery
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.attention.form import Form
from coda_inductor.attention.kernels.cuda import cudnn_gives_nan
from coda_inductor.attention.kernels.problem import Kernel, Problem, Result, flat, swapped

# Measured by `bench/attention.py`. A call takes the host 0.1 ms longer than one of PyTorch's, which so many
# multiplications in the forward repay: against cuDNN, and against FlashAttention-2.
_WORTH_WHOLE, _WORTH_SEGMENTS = 2**35, 2**33
_SHORTEST_SEGMENTS = 64
"""The fewest keys that the average query sees. Below it, the kernel's large tiles are mostly empty."""
_SHORTEST_ROWS = {True: 1024, False: 4096}
"""The fewest keys at which it beats cuDNN, with and without a backward."""
_WIDEST = 192
"""The largest head size at which it beats cuDNN."""


@functools.cache
def runs_on(device: torch.device) -> bool:
    """Whether it is installed, and this is the kind of GPU on which it was measured."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return False
    found = importlib.util.find_spec("flash_attn")
    return found is not None and any(_has_cute(folder) for folder in found.submodule_search_locations or ())


def _has_cute(folder: str) -> bool:
    return importlib.machinery.PathFinder.find_spec("cute", [folder]) is not None


@functools.cache
def interface() -> Any:
    warnings.filterwarnings("ignore", "Argument aux_data .* cannot be converted to a JitArgument")
    return importlib.import_module("flash_attn.cute.interface")


class Sizes(NamedTuple):
    device: torch.device
    q: tuple[int, ...]
    """[batch, heads, queries, head size]"""
    v: tuple[int, ...]
    """[batch, heads, keys, head size]"""
    scores: int
    against_cudnn: bool
    """Whether cuDNN is preferred, and the problem has no segments."""


def gains(sizes: Sizes, form: Form) -> bool:
    """Whether it can run a problem with no dense mask, and is the fastest there."""
    (batch, heads, queries, size), (_, groups, keys, value_size) = sizes.q, sizes.v
    if form.dropout or (form.trains and heads != groups and size != value_size) or not runs_on(sizes.device):
        return False
    if form.cap:
        return True
    products = sizes.scores * heads * (size + value_size)
    if sizes.against_cudnn and not (form.trains and cudnn_gives_nan(queries, keys)):
        return size <= _WIDEST and products >= _WORTH_WHOLE and keys >= _SHORTEST_ROWS[form.trains]
    return products >= _WORTH_SEGMENTS and sizes.scores >= _SHORTEST_SEGMENTS * batch * queries


def _takes(problem: Problem) -> bool:
    q, v = ((batch, heads, length, size) for batch, length, heads, size in (problem.q.shape, problem.v.shape))
    whole = problem.cudnn and problem.segments is None
    return problem.dense is None and gains(Sizes(problem.q.device, q, v, problem.scores, whole), problem.form)


def _caps(cap: float) -> Any:
    return importlib.import_module("coda_inductor.attention.kernels.flash4_caps").functions(cap)


def _arguments(problem: Problem, *tensors: Tensor) -> tuple[Sequence[Tensor], dict[str, Any]]:
    form, segments = problem.form, problem.segments
    options: dict[str, Any] = {"softmax_scale": form.scale, "causal": problem.causal}
    if form.cap:
        options |= {"softmax_scale": form.scale / form.cap, "score_mod": _caps(form.cap)[0]}
    if segments is None:
        return tensors, options
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    options |= dict(zip(names, segments[:4], strict=True), seqused_q=segments.used)
    return list(map(flat, tensors)), options | ({"window_size_left": segments.window - 1} if segments.window else {})


def _forward(problem: Problem) -> Result:
    q, (operands, options) = problem.q, _arguments(problem, *(x.detach() for x in problem[:3]))
    if problem.into is not None:
        options |= {"out": flat(problem.into[0]), "lse": problem.into[1].flatten(1)}
    with torch.cuda.device(q.device):
        out, lse = interface()._flash_attn_fwd(*operands, return_lse=True, **options)[:2]
    return out.view(*q.shape[:3], -1), lse.view(-1, *q.shape[:2]) if problem.segments else swapped(lse)


def _backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    operands, options = _arguments(problem, *(x.detach() for x in (*problem[:3], out, grad)))
    lse, fixed = lse.flatten(1) if problem.segments else swapped(lse), torch.are_deterministic_algorithms_enabled()
    options |= {"score_mod_bwd": _caps(problem.form.cap)[1]} if problem.form.cap else {}
    with torch.cuda.device(grad.device):
        found = interface()._flash_attn_bwd(*operands, lse, deterministic=fixed, **options)
    return [gradient.view(x.shape) for gradient, x in zip(found, problem[:3], strict=True)]


KERNEL = Kernel("flash-attn-4", _takes, _forward, _backward, optional=True)

"""Which kernel runs a problem: the first that takes it. One that fails is given up, with one warning."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from coda_inductor.attention.form import Form
from coda_inductor.attention.kernels import blockwise, cpu, cuda, flash4, flex
from coda_inductor.attention.kernels.flash4 import Sizes
from coda_inductor.attention.kernels.problem import Kernel, Problem

_Result = TypeVar("_Result")

_STRUCTURED = (cpu.KERNEL, flash4.KERNEL, cuda.CUDNN, cuda.CUDNN_SEGMENTS, cuda.FLASH)
_SHORT = (cpu.KERNEL, cuda.CUDNN, cuda.EFFICIENT, flex.KERNEL, blockwise.KERNEL)
_LONG = (flex.KERNEL, *_SHORT)
_LARGEST_MASK = 2**29
"""The most scores whose biases are written out. FlexAttention writes none, but costs the host some milliseconds."""

log = logging.getLogger(__name__)

ran: Counter[str] = Counter()
"""How many calls each kernel has served in this process, forward and backward."""
broken: set[str] = set()


def _is_large(*sizes: int) -> bool:
    return math.prod(sizes) > _LARGEST_MASK


def takers(problem: Problem) -> Iterator[Kernel]:
    large = _is_large(*problem.q.shape[:3], problem.k.shape[1])
    order = _STRUCTURED if problem.dense is None else _LONG if large else _SHORT
    return (kernel for kernel in order if kernel.name not in broken and kernel.takes(problem))


def foreseen(sizes: Sizes, form: Form, *, biased: bool) -> str | None:
    """For the report: the kernel that a causal or full mask gets, unless that is one of PyTorch's ready-made ones."""
    if not biased and flash4.KERNEL.name not in broken and flash4.gains(sizes, form) and _flash4_loads():
        return flash4.KERNEL.name
    large = biased and _is_large(*sizes.q[:3], sizes.v[2])
    flexible = sizes.device.type == "cuda" and not form.dropout and (form.cap or large)
    return flex.KERNEL.name if flexible else None


def _flash4_loads() -> bool:
    try:
        flash4.interface()
    except Exception as error:
        _give_up(flash4.KERNEL, error)
    return flash4.KERNEL.name not in broken


def _give_up(kernel: Kernel, error: Exception) -> None:
    broken.add(kernel.name)
    said = str(error).strip().partition("\n")[0]
    log.warning("coda does without %s, because it failed (%s: %s).", kernel.name, type(error).__name__, said)
    log.debug("How %s failed:", kernel.name, exc_info=error)


def run(problem: Problem, call: Callable[[Kernel], _Result]) -> _Result | None:
    """None if no kernel takes the problem. One with a dense mask is always taken."""
    for kernel in takers(problem):
        try:
            result = call(kernel)
        except Exception as error:
            if not kernel.optional or isinstance(error, torch.OutOfMemoryError):
                raise
            _give_up(kernel, error)
        else:
            ran[kernel.name] += 1
            return result
    return None

"""Draws truth values. One round of Philox gives eight, where Inductor spends a round on each."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from coda_inductor.lowering.plan import DRAW_LEVELS
from coda_inductor.lowering.triton.plain import Plain, pointer

_EACH, _WORDS = 8, 512
"""The values in one word, and the words of one block."""

KERNEL = Plain.of(
    "coda_pass_draws",
    {"seed": "*i64", "out": "*i64", "words": "i64", "least": "i32"},
    [
        f"word = tl.program_id(0).to(tl.int64) * {_WORDS} + tl.arange(0, {_WORDS})",
        "tl.store(out + word, eight_draws(tl.load(seed), word, least), word < words)",
    ],
    aligned=(1,),
)


def drawn(seed: Tensor, count: int, p: float) -> Tensor:
    """So many values, of which the share `p` is false."""
    out = seed.new_empty(words := -(-count // _EACH))
    if words:
        with torch.cuda.device_of(seed):
            launch = _launcher(seed.get_device())
            launch(-(-words // _WORDS), pointer(seed), pointer(out), words, round(p * DRAW_LEVELS))
    return out.view(torch.bool)[:count]


@functools.cache
def _launcher(index: int) -> Callable[..., None]:
    return KERNEL.launcher(index)

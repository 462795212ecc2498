"""A soft cap for FlashAttention-4, on scores that the softmax's scale has already divided by the cap.

Its own ``softcap`` divides each score, which makes the forward 40% slower at a head size of 256.
"""

import functools
from collections.abc import Callable
from typing import Any

from cutlass import cute


@functools.cache
def functions(cap: float) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Its ``score_mod`` and ``score_mod_bwd``. It keys its kernels by their source and by what they close over."""

    def capped(scores: Any, *_: Any, **__: Any) -> Any:
        return cap * cute.math.tanh(scores, fastmath=True)

    def slope(grad: Any, scores: Any, *_: Any, **__: Any) -> Any:
        tanh = cute.math.tanh(scores, fastmath=True)
        return grad * (cap - cap * tanh * tanh)

    return capped, slope

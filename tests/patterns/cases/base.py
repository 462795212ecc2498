"""How a case is written. Every axis but the batch has size 8, so that no confusion of axes shows in a shape."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F

WEIGHTS = {
    **dict.fromkeys(("w", "u", "v"), (8, 8)),
    **dict.fromkeys(("gain", "shift", "bias", "head_gain"), (8,)),
    **dict.fromkeys(("wq", "wk", "wv"), (64, 8)),
    "packed": (16, 8),
    "packed_bias": (16,),
    "qkv": (96, 8),
    "wide_gain": (64,),
    "down": (2, 8),
    "up": (8, 2),
    "wide_up": (64, 2),
    "packed_up": (16, 2),
    "vocabulary": (11, 8),
}
TABLES = {"cos": (8, 8), "sin": (8, 8), "batch_cos": (2, 8, 8), "batch_sin": (2, 8, 8), "pairs": (8, 4, 2)}


@dataclass(frozen=True)
class Case:
    function: Callable
    matched: list[str]
    """The kinds, sorted, once for each site."""
    declined: list[str]
    """``kind:code``, sorted."""
    dtype: torch.dtype
    disabled: frozenset[str]

    @property
    def name(self) -> str:
        return f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"

    def tensors(self) -> SimpleNamespace:
        generator = torch.Generator().manual_seed(0)

        def random(size):
            return torch.randn(size, generator=generator, dtype=torch.float64).to(self.dtype)

        tensors = {name: torch.nn.Parameter(random(size) * 0.6) for name, size in WEIGHTS.items()}
        tensors |= {name: (random((2, 8, 8)) * 0.6).requires_grad_() for name in ("x", "y")}
        tensors |= {name: random(size) for name, size in TABLES.items()}
        labels = torch.randint(8, (2, 8), generator=generator)
        return SimpleNamespace(**tensors, labels=labels, eps=1e-2, scale=0.3)


CASES: dict[str, Case] = {}


def case(matched="", declined="", dtype=torch.float64, disabled=""):
    def register(function):
        entry = Case(function, sorted(matched.split()), sorted(declined.split()), dtype, frozenset(disabled.split()))
        assert entry.name not in CASES
        CASES[entry.name] = entry
        return function

    return register


def rms(x, gain):
    return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2))


def swiglu(x, t):
    return F.silu(F.linear(x, t.w)) * F.linear(x, t.u)


def heads(z):
    return z.view(*z.shape[:2], -1, 8).transpose(1, 2)


def rotate_half(z):
    half = z.shape[-1] // 2
    return torch.cat((-z[..., half:], z[..., :half]), -1)


def rotate(z, cos, sin):
    return z * cos + rotate_half(z) * sin

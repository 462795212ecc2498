"""What a kernel is asked for.

Queries, keys, values, the output and their gradients are contiguous [batch, length, heads, head size], and keys may
have fewer heads than queries. The log-sum-exp is a contiguous [heads, batch, queries], of the scores as the softmax
sees them and in natural logarithms, so one kernel's backward can follow another's forward.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.attention.form import Form
from coda_inductor.attention.kernels.dense import Dense

Result = tuple[Tensor, Tensor]
"""The output and its log-sum-exp."""


class Segments(NamedTuple):
    """Runs of tokens, numbered through the whole batch. A query with no key gives zero.

    Causality and the window count from a segment's end, where its last query stands at its last key.
    """

    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    window: int = 0
    square: bool = False
    """Whether both have the same bounds."""
    used: Tensor | None = None
    """How many of each one's queries to write, where the others' results must stay as they are."""


class Problem(NamedTuple):
    """Every query sees its whole row, unless there are `segments`, or else a `dense` mask."""

    q: Tensor
    k: Tensor
    v: Tensor
    form: Form
    state: Tensor
    """Two int64, in which a forward leaves what its dropout drew."""
    scores: int
    """How many of one head's are not hidden."""
    cudnn: bool = False
    """Whether PyTorch preferred cuDNN in the forward."""
    causal: bool = False
    segments: Segments | None = None
    dense: Dense | None = None
    into: Result | None = None
    """What to write the used queries' results into."""


class Kernel(NamedTuple):
    name: str
    takes: Callable[[Problem], bool]
    forward: Callable[[Problem], Result]
    backward: Callable[[Problem, Tensor, Tensor, Tensor], Sequence[Tensor]]
    """From the output's gradient and the forward's `Result` to the gradients of q, k, v and the learned biases."""
    optional: bool = False
    """Whether it is built at run time, so that it can fail where another kernel still works."""


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def flat(x: Tensor) -> Tensor:
    return x.flatten(0, 1)


def heads_first(*tensors: Tensor) -> list[Tensor]:
    """As [batch, heads, length, head size] views."""
    return [x.transpose(1, 2) for x in tensors]


def swapped(lse: Tensor) -> Tensor:
    """From [batch, heads, queries] to [heads, batch, queries], or back."""
    return lse.transpose(0, 1).contiguous()


def from_heads_first(out: Tensor, lse: Tensor) -> Result:
    return out.transpose(1, 2).contiguous(), swapped(lse)

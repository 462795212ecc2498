"""The CPU takes the same routes as a GPU. It has no kernel for segments, so each is a call of its own."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.attention.kernels import blockwise
from coda_inductor.attention.kernels.dense import band
from coda_inductor.attention.kernels.problem import (
    Kernel,
    Problem,
    Result,
    flat,
    from_heads_first,
    heads_first,
    swapped,
)
from coda_inductor.operands import precise


def _is_plain(problem: Problem) -> bool:
    q, _, v, form = problem[:4]
    return not (form.cap or form.dropout or form.learned) and q.shape[3] == v.shape[3]


def _takes(problem: Problem) -> bool:
    if problem.q.device.type != "cpu" or problem.into is not None:
        return False
    dense = problem.dense
    return dense is None or (
        _is_plain(problem) and not dense.exact and all(x.dtype == problem.q.dtype for x in dense.biases)
    )


def _banded(problem: Problem, window: int = 0) -> Problem:
    return problem._replace(
        dense=band(problem.q.shape[1], problem.k.shape[1], problem.causal, window, problem.q.device)
    )


def _options(problem: Problem) -> dict[str, Any]:
    mask = problem.dense and problem.dense.additive(problem.k)
    return {
        "dropout_p": 0.0,
        "is_causal": problem.causal and mask is None,
        "attn_mask": mask,
        "scale": problem.form.scale,
    }


def _one_forward(problem: Problem, random: torch.Generator | None) -> Result:
    if not _is_plain(problem):
        return blockwise.forward(problem if problem.dense else _banded(problem), random)
    return from_heads_first(*private.cpu_attention(*heads_first(*problem[:3]), **_options(problem)))


def _one_backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor, random: Any) -> Sequence[Tensor]:
    if not _is_plain(problem):
        return blockwise.backward(problem if problem.dense else _banded(problem), grad, out, lse, random)
    found = private.cpu_attention_backward(*heads_first(grad, *problem[:3], out), swapped(lse), **_options(problem))
    return [x.transpose(1, 2).contiguous() for x in found]


def _each(problem: Problem) -> Iterator[tuple[slice, slice, Problem]]:
    """Each segment's queries and keys."""
    segments = problem.segments
    assert segments is not None
    q, k, v = (flat(x)[None] for x in problem[:3])
    bounds = zip(pairwise(segments.query_bounds.tolist()), pairwise(segments.key_bounds.tolist()), strict=True)
    for rows, columns in ((slice(*queries), slice(*keys)) for queries, keys in bounds):
        if rows.start < rows.stop and columns.start < columns.stop:
            one = problem._replace(q=q[:, rows], k=k[:, columns], v=v[:, columns], segments=None)
            one = one._replace(form=problem.form._replace(spelled=False))
            yield rows, columns, _banded(one, segments.window) if problem.causal or segments.window else one


def _forward(problem: Problem) -> Result:
    random, q = blockwise.generator(problem, fresh=True), problem.q
    if problem.segments is None:
        return _one_forward(problem, random)
    out, lse = q.new_zeros(*q.shape[:3], problem.v.shape[3]), precise(q.new_full((q.shape[2], *q.shape[:2]), math.inf))
    for rows, _, one in _each(problem):
        part, part_lse = _one_forward(one, random)
        flat(out)[rows], lse.flatten(1)[:, rows] = part[0], part_lse[:, 0]
    return out, lse


def _backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    random = blockwise.generator(problem, fresh=False)
    if problem.segments is None:
        return _one_backward(problem, grad, out, lse, random)
    gradients = [torch.zeros_like(x) for x in problem[:3]]
    for rows, columns, one in _each(problem):
        found = _one_backward(one, flat(grad)[None, rows], flat(out)[None, rows], lse.flatten(1)[:, None, rows], random)
        for whole, where, part in zip(gradients, (rows, columns, columns), found, strict=True):
            flat(whole)[where] = part[0]
    return gradients


KERNEL = Kernel("cpu", _takes, _forward, _backward)

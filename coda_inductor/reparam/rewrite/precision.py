"""Which sites stay in the model's precision under ``coda.precision="fp8"``."""

import math
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.fx import Node

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.findings import Refusal
from coda_inductor.graph.nodes import describe, example
from coda_inductor.lowering.choice import Target
from coda_inductor.operands import Linear, Routing
from coda_inductor.reparam import codes
from coda_inductor.reparam.rewrite.candidates import Candidate

_MULTIPLE = 16
_CHOOSERS = ("topk", "argmax", "sort", "argsort")
_USUAL_ROWS = 8192
"""Where their number is symbolic."""
_FLOPS_PER_BYTE = 540
"""A GEMM of so many operations gains from FP8 the time that a pass takes for one byte, on an H100."""
_LAUNCH_BYTES = 3 * 10**7
"""What the small kernels around one GEMM cost. Those that pick the forward's outliers cost as much again."""


def gives_scores(outputs: Iterable[Node], matched: Container[Node]) -> bool:
    """Whether something chooses among `outputs` before they reach a `matched` node, or they reach none."""
    seen, waiting, feeds = set[Node](), [user for output in outputs for user in output.users], False
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if describe(node) in _CHOOSERS:
            return True
        feeds |= node in matched
        waiting += () if node in matched else node.users
    return not feeds


def check(candidate: Candidate, target: Target, trains: bool) -> None:
    """Raises the `Refusal` that keeps `candidate` from FP8. Only on a GPU does ``auto`` ask what it would gain."""
    if candidate.scores:
        raise Refusal(codes.FP8_SCORES, "no later layer reads the result, or a choice is made from it")
    region, saved, moved = candidate.region, 0.0, 0.0
    rows = math.prod(example(region.input.x).shape[:-1])
    rows = rows if isinstance(rows, int) else target.rows or _USUAL_ROWS
    rows *= math.prod(routing.per_token for routing in tree.find(region, Routing))
    for linear in tree.find(region, Linear):
        count, width, depth = _sizes(linear)
        if width % _MULTIPLE or depth % _MULTIPLE or linear.dtype == torch.float64:
            raise Refusal(codes.FP8_SIZE, f"a layer has {depth} inputs and {width} outputs in {linear.dtype}")
        learns = trains and example(linear.weight).requires_grad
        saved += 2 * rows * width * depth * (1 + trains + learns) / _FLOPS_PER_BYTE
        moved += count * width * depth * (3 + 5 * trains) + _LAUNCH_BYTES * (2 + trains + learns)
        moved += rows * (3 * depth * (1 + learns) + width * (3 * trains + learns))
    if target.kernels == "auto" and target.capability and moved > saved:
        raise Refusal(codes.FP8_SLOWER, f"with {rows} rows the casts take {moved / max(saved, 1):.1f} times the gain")


def _sizes(linear: Linear) -> tuple[Any, ...]:
    """How many matrices it has, their outputs and their inputs."""
    *stack, width, depth = map(private.typical, example(linear.weight).shape)
    width, depth = (depth, width) if linear.transposed else (width, depth)
    return math.prod(stack), len(range(*linear.features or (width,))), depth

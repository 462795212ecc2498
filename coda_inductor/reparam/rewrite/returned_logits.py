"""Logits that a graph returns.

Were they a differentiable output, every backward would build a zero gradient of their size and add it. So they leave
the compiled graph detached, and get a backward of their own outside it, which runs only if something uses them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.graph.nodes import example
from coda_inductor.graph.splice import reads_only_size, relays
from coda_inductor.reparam.regions.protocol import Recipe
from coda_inductor.reparam.rewrite.candidates import Candidate


class _Place(NamedTuple):
    """An argument or a result of the compiled function."""

    is_result: bool
    position: int


class Logits(NamedTuple):
    positions: tuple[int, ...]
    """Among the graph's results."""
    recipe: Recipe
    """With a `_Place` for each operand."""
    places: list[_Place]
    appended: range
    """The results that were appended for the recipe."""


def detached_if_possible(candidate: Candidate, *, root: bool) -> Candidate:
    """`candidate`, with its first result detached if its region allows that and no gradient reaches it in the graph."""
    if (deferred := candidate.region.deferred()) is None:
        return candidate
    own, operands = candidate.cover.nodes, tree.find(deferred[1], Node)
    staying = relays(sorted(own), candidate.outputs)
    for user in (user for node in (candidate.outputs[0], *staying) for user in node.users):
        if user.op == "output":
            if not root or not all(isinstance(example(_carrier(node)), Tensor) for node in operands):
                return candidate
        elif user not in own and not reads_only_size(user) and _may_need_gradient(example(user)):
            return candidate
    return replace(candidate, region=deferred[0], detached=True)


def _may_need_gradient(value: Any) -> bool:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return any(not isinstance(item, Tensor) or item.requires_grad for item in values)


def _carrier(node: Node) -> Node:
    """A symbolic float cannot leave a graph, but the tensor that it was read from can."""
    return node.all_input_nodes[0] if node.target == "item" else node


def export(graph: Graph, recipe: Recipe, logits: Node) -> Logits | None:
    """Makes `graph` also return what is needed to differentiate `logits`, if it returns them and they need it."""
    output = graph.output_node()
    results: Any = output.args[0]
    positions = tuple(i for i, result in enumerate(results) if result is logits)
    if not (positions and example(logits).requires_grad):
        return None
    arguments = [node for node in graph.nodes if node.op == "placeholder"]
    extended = list(results)

    def place(node: Node) -> _Place:
        node = _carrier(node)
        if node.op == "placeholder":
            return _Place(False, arguments.index(node))
        if node not in extended:
            extended.append(node)
        return _Place(True, extended.index(node))

    recipe = tree.replace(recipe, Node, place)
    output.args = (tuple(extended),)
    return Logits(positions, recipe, _places(recipe), range(len(results), len(extended)))


def reattached(exported: Sequence[Logits], arguments: Sequence[Any], computed: Sequence[Any]) -> list[Any]:
    """What the graph has `computed`, with each of the `exported` logits differentiable."""
    results = list(computed)
    for positions, recipe, places, _ in exported:
        with torch.enable_grad():
            operands = ((arguments, computed)[kind][i] for kind, i in places)
            logits = _Attach.apply(recipe, computed[positions[0]], *operands)
        for position in positions:
            results[position] = logits
    return results


def _places(recipe: Recipe) -> list[_Place]:
    return list(dict.fromkeys(tree.find(recipe, _Place)))


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, logits: Tensor, *operands: Tensor) -> Tensor:
        ctx.recipe = recipe
        ctx.save_for_backward(*operands)
        return logits.data  # It counts its own writes, so autograd objects to none that the backward can bear.

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        wanted, twice = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad(), private.without_autocast():
            # The search stops at these views, even where one operand was computed from another.
            operands = [saved.view_as(saved) for saved in ctx.saved_tensors]
            values = dict(zip(_places(ctx.recipe), operands, strict=True))
            logits = tree.replace(ctx.recipe, _Place, values.__getitem__).result().view(d_logits.shape)
            inputs = [operand for operand, want in zip(operands, wanted, strict=True) if want]
            found = iter(torch.autograd.grad(logits.to(d_logits.dtype), inputs, d_logits, create_graph=twice))
        return None, None, *(next(found) if want else None for want in wanted)

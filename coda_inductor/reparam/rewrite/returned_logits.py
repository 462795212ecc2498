"""Logits that a graph returns.

Were they a differentiable output, every backward would build a zero gradient of their size and add it. So they leave
the compiled graph detached, and get a backward of their own outside it, which runs only if something uses them.
Lazy ones get their forward there too.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.findings import Refusal
from coda_inductor.graph.nodes import describe, example, source
from coda_inductor.graph.signatures import CASTS
from coda_inductor.graph.spelling import spell
from coda_inductor.graph.splice import reads_only_size, relays
from coda_inductor.graph.values import covers, dtype
from coda_inductor.reparam import codes
from coda_inductor.reparam.regions.protocol import Recipe
from coda_inductor.reparam.rewrite.candidates import Candidate
from coda_inductor.reparam.rewrite.lazy import LazyLogits, Promise


class _Place(NamedTuple):
    """An argument or a result of the compiled function."""

    is_result: bool
    position: int


class Logits(NamedTuple):
    positions: tuple[int, ...]
    """Among the graph's results."""
    lazy: tuple[torch.dtype, ...]
    """If they are lazy, the dtype at each of those."""
    recipe: Recipe
    """With a `_Place` for each operand."""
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


def made_lazy(candidate: Candidate, *, root: bool) -> Candidate:
    """`candidate`, without its first result if its region allows that. Returned logits that need no gradient stay."""
    if (deferred := candidate.region.deferred(lazy=True)) is None:
        return candidate
    own, logits = candidate.cover.nodes, candidate.outputs[0]
    casts, staying = _casts(logits), relays(sorted(own), candidate.outputs[:1]) - _after(candidate.outputs[1:], own)
    users = [(node, user) for node in sorted({*casts, *staying}) for user in node.users if user not in (*own, *casts)]
    returned = any(user.op == "output" for _, user in users)
    if returned and not example(logits).requires_grad:
        return detached_if_possible(candidate, root=root)
    for node, user in users:
        if not reads_only_size(user) and not (user.op == "output" and node in casts):
            raise Refusal(codes.LOGITS_READ, f"`{describe(user)}` reads them, at {source(user)}")
    operands = tree.find(deferred[1], Node)
    if returned and not (root and all(isinstance(example(_carrier(node)), Tensor) for node in operands)):
        raise Refusal(codes.LOGITS_READ, "they leave a checkpointed block or a graph that is precompiled")
    return replace(candidate, region=deferred[0], detached=True, lazy=True)


def _after(results: Sequence[Node], own: Collection[Node]) -> set[Node]:
    return {*results, *relays(sorted(own), results)}


def _casts(logits: Node) -> list[Node]:
    """`logits`, and the nodes that only widen them, as accelerate does to a model's results."""
    found = [logits]
    for node in found:
        users = (user for user in node.users if describe(user) in CASTS and spell(user).name in ("cast", "reshape"))
        wider = (user for user in users if user.args[0] is node and covers(dtype(user), dtype(node)))
        found += [user for user in wider if example(user).requires_grad == example(node).requires_grad]
    return found


def _may_need_gradient(value: Any) -> bool:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return any(not isinstance(item, Tensor) or item.requires_grad for item in values)


def _carrier(node: Node) -> Node:
    """A symbolic float cannot leave a graph, but the tensor that it was read from can."""
    return node.all_input_nodes[0] if node.target == "item" else node


def export(graph: Graph, recipe: Recipe, logits: Node, lazy: bool) -> Logits | None:
    """Makes `graph` also return what is needed to differentiate `logits`, if it returns them and they need it."""
    output = graph.output_node()
    results: Any = output.args[0]
    alike = _casts(logits) if lazy else [logits]
    positions = tuple(i for i, result in enumerate(results) if result in alike)
    if not (positions and example(logits).requires_grad):
        return None
    arguments = [node for node in graph.nodes if node.op == "placeholder"]
    extended = [logits if result in alike else result for result in results]

    def place(node: Node) -> _Place:
        node = _carrier(node)
        if node.op == "placeholder":
            return _Place(False, arguments.index(node))
        if node not in extended:
            extended.append(node)
        return _Place(True, extended.index(node))

    recipe = tree.replace(recipe, Node, place)
    output.args = (tuple(extended),)
    dtypes = tuple(dtype(results[i]) for i in positions if lazy)
    return Logits(positions, dtypes, recipe, range(len(results), len(extended)))


def in_live_rows(graph: Graph, exported: Logits, live: Node) -> Logits:
    """The same logits, once their region computes only the `live` rows."""
    output = graph.output_node()
    results: Any = output.args[0]
    output.args = ((*results, live),)
    return exported._replace(recipe=exported.recipe._replace(live=_Place(True, len(results))))


def reattaching(exported: Sequence[Logits]) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
    """From a graph's arguments and results to those results, with each of the `exported` logits differentiable."""
    return functools.partial(_reattached, [(logits, _places(logits.recipe)) for logits in exported])


def _reattached(
    exported: Sequence[tuple[Logits, list[_Place]]], arguments: Sequence[Any], computed: Sequence[Any]
) -> list[Any]:
    results = list(computed)
    for (positions, lazy, recipe, _), places in exported:
        operands = [(arguments, computed)[kind][i] for kind, i in places]
        given = computed[positions[0]]
        # Stored ones count their own writes, so autograd objects to none that the backward can bear.
        values = [given.data]
        if lazy:
            promise = Promise(functools.partial(_result, recipe), operands, computed)
            values = [LazyLogits(promise, given, each) for each in dict.fromkeys(lazy)]
        with torch.enable_grad():
            attached = {value.dtype: _Attach.apply(recipe, (value,), *operands) for value in values}
        for position, wanted in zip(positions, lazy or itertools.repeat(given.dtype), strict=False):
            results[position] = attached[wanted]
    return results


def _places(recipe: Recipe) -> list[_Place]:
    return list(dict.fromkeys(tree.find(recipe, _Place)))


def _result(recipe: Recipe, operands: Sequence[Tensor]) -> Tensor:
    with private.without_autocast():
        return tree.replace(recipe, _Place, dict(zip(_places(recipe), operands, strict=True)).__getitem__).result()


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, logits: tuple[Tensor], *operands: Tensor) -> Tensor:
        ctx.recipe = recipe
        ctx.save_for_backward(*operands)
        return logits[0]

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        wanted, twice = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad(), private.without_autocast():
            # The search stops at these views, even where one operand was computed from another.
            operands = [saved.view_as(saved) for saved in ctx.saved_tensors]
            logits = _result(ctx.recipe, operands).view(d_logits.shape)
            inputs = [operand for operand, want in zip(operands, wanted, strict=True) if want]
            found = iter(torch.autograd.grad(logits.to(d_logits.dtype), inputs, d_logits, create_graph=twice))
        return None, None, *(next(found) if want else None for want in wanted)

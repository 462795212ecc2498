"""Makes a backward raise if the caller has overwritten what one of its gradients needs.

Autograd would miss such a write, because a compiled graph saves that memory through a tensor of its own. And the caller
has a right to it: eager's backward reads neither a loss's logits, nor the input of a norm that first casts it, nor
the tokens that experts gather.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.graph.nodes import example, storages
from coda_inductor.operands import Routing
from coda_inductor.reparam.algebra.branches import Extra
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.rewrite.candidates import Candidate


def reread_by(candidate: Candidate) -> dict[Any, bool]:
    """The storages that its backward reads, where eager's may not, and whether it does for their own sake."""
    if not any(example(output).requires_grad for output in candidate.outputs):
        return {}
    normed = [input.x for input in tree.find(candidate.region, Input) if input.norm]
    extras = [extra.tensor for extra in tree.find(candidate.region, Extra)]
    routings = tree.find(candidate.region, Routing)
    gathered = tree.find((candidate.region.input.x, *routings), Node) if routings else []
    found = dict.fromkeys(storages([*normed, *extras, *gathered]), False)
    if not candidate.lazy and (deferred := candidate.region.deferred()):
        found |= dict.fromkeys(storages(candidate.outputs[:1]), deferred[1].curved)
    return found


class _Held(NamedTuple):
    """An argument or a result."""

    memory: set[Any]
    views: set[int]
    derived: set[int]
    """The results that share its memory, and those others that are computed from it."""


class Watch:
    """Make it before the graph is rewritten, and add to `reread` and `stand_ins` while it is."""

    def __init__(self, graph: Graph) -> None:
        returned: Any = graph.output_node().args[0]
        results = [returned] if isinstance(returned, Node) else list(returned or ())
        self.results = len(results)
        self.trains = any(getattr(example(x), "requires_grad", False) for x in results if isinstance(x, Node))
        self.reread: dict[Any, bool] = {}
        self.stand_ins: dict[int, int] = {}
        """For each result that is appended, the one whose gradient it receives."""
        self._held = _dependencies(graph, [*sorted(graph.find_nodes(op="placeholder")), *results], results)
        self._watched: dict[int, set[int]] | None = None
        self._empty: dict[int, Tensor] = {}

    def start(self, arguments: Sequence[Any], computed: Sequence[Any], results: Sequence[Any]) -> None:
        """After each forward. The caller gets `results`, which stand for what the graph has `computed`."""
        if (watched := self._watched) is None:
            watched = self._find(computed)
        held, needs = (*arguments, *results), defaultdict(list)
        for i, needers in watched.items():
            witness = held[i].detach()
            if i not in self._empty:
                self._empty[i] = witness.new_empty(0)
            witness.data = self._empty[i]  # It counts the same writes, and keeps no memory alive.
            for result in filter(_has_history, (_base(computed[j]) for j in needers)):
                needs[result.grad_fn].append((result.output_nr, witness, private.write_count(witness), held[i].shape))
        for node, own in needs.items():
            node.register_prehook(lambda gradients, own=own: _check(gradients, own))

    def _find(self, computed: Sequence[Any]) -> dict[int, set[int]]:
        """What to watch, each with the results whose gradients need it. Inductor may save any result, too."""
        nodes = {_base(result).grad_fn for result in computed if _has_history(result)}
        saved = [tensor for node in nodes for tensor in private.saved_tensors(node)]
        kept, first, watched = set(private.memories(saved)), len(self._held) - self.results, {}
        for i, (memory, views, derived) in enumerate(self._held):
            if memory & self.reread.keys() or (i >= first and kept.intersection(private.memories(computed[i - first]))):
                needers = derived | (views if any(map(self.reread.get, memory)) else set())
                watched[i] = needers | {j for j, position in self.stand_ins.items() if position in derived}
        watched = {i: needers for i, needers in watched.items() if needers}
        if all(isinstance(tensor, Tensor) for tensor in saved):  # or else a hook has hidden some
            self._watched = watched
        return watched


def _dependencies(graph: Graph, held: list[Any], results: list[Any]) -> list[_Held]:
    memories = [storages([node] if isinstance(node, Node) else []) for node in held]
    bits: dict[Any, int] = defaultdict(int)
    for i, memory in ((i, memory) for i, own in enumerate(memories) for memory in own):
        bits[memory] |= 1 << i
    reached: dict[Any, int] = defaultdict(int)
    for node in graph.nodes:
        own = set(private.memories(example(node)))  # of all its results, if it runs a body
        for mask in (*(bits[memory] for memory in own), *(reached[x] for x in node.all_input_nodes)):
            reached[node] |= mask
    first, found = len(held) - len(results), []
    for i, own in enumerate(memories):
        views = {j for j in range(len(results)) if own & memories[first + j]}
        found.append(_Held(own, views, {j for j, result in enumerate(results) if reached[result] >> i & 1} - views))
    return found


def _has_history(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _base(result: Any) -> Any:
    """A write to a view discards that view's own history."""
    base = private.base_of(result) if isinstance(result, Tensor) else None
    return base if _has_history(base) else result


def _check(gradients: Sequence[Tensor | None], needs: list[tuple[int, Tensor, int, Any]]) -> None:
    for position, witness, before, shape in needs:
        if gradients[position] is not None and private.write_count(witness) != before:
            raise RuntimeError(
                f"A tensor of shape {tuple(shape)} has been modified by an inplace operation since a compiled function "
                "took or returned it, and that function's backward needs it as it was. Modify a clone of it instead."
            )

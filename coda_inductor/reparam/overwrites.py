"""Makes a backward raise if the caller has overwritten what it reads.

Autograd would miss such a write, because a compiled graph saves that memory through a tensor of its own. And the caller
has a right to it: eager's backward reads neither a loss's logits, nor the input of a norm that first casts it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor.graphs import example, storages
from coda_inductor.reparam import tree
from coda_inductor.reparam.head import Head
from coda_inductor.reparam.operands import Extra, Input
from coda_inductor.reparam.sites import Site


class Boundary(NamedTuple):
    """The storages behind each argument and each result of a graph."""

    arguments: list[set[Any]]
    results: list[set[Any]]

    @staticmethod
    def of(graph: Graph) -> Boundary:
        returned: Any = graph.output_node().args[0]
        sides = sorted(graph.find_nodes(op="placeholder")), [returned] if isinstance(returned, Node) else returned or ()
        return Boundary(*([storages([x] if isinstance(x, Node) else []) for x in side] for side in sides))

    def watched(self, reread: Collection[Any]) -> Watched:
        return Watched(*(tuple(i for i, own in enumerate(side) if not own.isdisjoint(reread)) for side in self))


class Watched(NamedTuple):
    """Positions."""

    arguments: tuple[int, ...] = ()
    results: tuple[int, ...] = ()


def reread_by(site: Site) -> set[Any]:
    """The storages that the backward of `site` reads, where eager's may not."""
    if not any(example(output).requires_grad for output in site.outputs):
        return set()
    normed = [source.x for source in tree.find(site.region, Input) if source.norm]
    extras = [extra.tensor for extra in tree.find(site.region, Extra)]
    logits = site.outputs[:1] if isinstance(site.region, Head) else ()
    return storages([*logits, *normed, *extras])


def watching(compiled: Callable[..., Any], watched: Watched) -> Callable[..., Any]:
    if not any(watched):
        return compiled

    def run(*arguments: Any) -> Any:
        results = compiled(*arguments)
        _forbid_writes([*(arguments[i] for i in watched.arguments), *(results[i] for i in watched.results)], results)
        return results

    return run


def _forbid_writes(tensors: Sequence[Tensor], results: Sequence[Any]) -> None:
    witnesses = []
    for tensor in tensors:
        witness = tensor.detach()
        witness.data = tensor.new_empty(0)  # counts the same writes, and keeps no memory alive
        witnesses.append((witness, private.write_count(witness), tuple(tensor.shape)))

    def check(_: Any) -> None:
        for witness, before, shape in witnesses:
            if private.write_count(witness) != before:
                raise RuntimeError(
                    f"A tensor of shape {shape} has been modified by an inplace operation. It holds a loss's logits or "
                    "a norm's input, and the fused backward needs it as it was. Modify a clone, or add 'loss', "
                    "'rmsnorm' or 'layernorm' to the option coda.disable."
                )

    for node in {result.grad_fn for result in results if isinstance(result, Tensor) and result.grad_fn is not None}:
        node.register_prehook(check)

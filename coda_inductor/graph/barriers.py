"""Can one call stand for these nodes? The matchers recognise arithmetic; every other condition is checked here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from coda_inductor.findings import Refusal
from coda_inductor.graph import codes
from coda_inductor.graph.memory import is_hook
from coda_inductor.graph.nodes import describe, example, is_pure, source
from coda_inductor.graph.spelling import OPAQUE, spell
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import covers, dtype, is_tensor
from coda_inductor.operators import DEQUANTISE
from coda_inductor.torch_private import is_plain_example, memories


@dataclass(frozen=True)
class Cover:
    """The nodes that a match stands for."""

    nodes: frozenset[Node] = frozenset()
    inputs: frozenset[Node] = frozenset()
    """What the call reads, unless another part of the same cover makes it."""
    shared: frozenset[Node] = frozenset()
    """Nodes that others may read too, because they stay in the graph for those, or are checked elsewhere."""

    def __or__(self, other: Cover) -> Cover:
        return Cover(self.nodes | other.nodes, self.inputs | other.inputs, self.shared | other.shared)

    def union(self, others: Iterable[Cover]) -> Cover:
        return functools.reduce(Cover.__or__, others, self)

    def unshared(self) -> Cover:
        """For a cover whose input is itself inside a larger one, so that its casts are too."""
        return Cover(self.nodes, self.inputs)

    @staticmethod
    def of(nodes: Iterable[Node], inputs: Iterable[object] = (), shared: Iterable[Node] = ()) -> Cover:
        """Constants and absent operands among `inputs` are dropped."""
        shared = frozenset(shared)
        return Cover(frozenset(nodes) | shared, frozenset(node for node in inputs if isinstance(node, Node)), shared)


def check(
    survey: Survey, cover: Cover, outputs: Iterable[Node], precision: torch.dtype, inert: Container[Node] = ()
) -> None:
    """Raises a `Refusal` unless a call that computes in `precision` or better and returns `outputs` equals `cover`.

    The values of `inert` nodes cancel, so they may be rounded or detached.
    """
    nodes, inputs = survey.ordered(cover.nodes), survey.ordered(cover.inputs - cover.nodes)
    results = frozenset(outputs)
    _check_modes(survey, nodes)
    _check_tensors([*inputs, *nodes])
    _check_memory(survey, nodes, inputs, results)
    for node in nodes:
        if node not in inert:
            _check_arithmetic(survey, node, precision)
        if node not in results and node not in cover.shared:
            _check_readers(survey, node, cover)
    _check_order(survey, cover, inputs, results)


def check_draws(cover: Cover) -> None:
    """A call draws all its random numbers at once. Raises a `Refusal` if other draws may come between them."""
    nodes = sorted(cover.nodes - cover.shared)
    node = nodes[0]
    draws = any(spell(own).name == "dropout" for own in nodes)
    while draws and node is not nodes[-1]:
        node = node.next
        is_unknown = spell(node) is OPAQUE and bool(memories(example(node))) and not is_pure(node)
        if node not in cover.nodes and (spell(node).name == "dropout" or (is_unknown and node.target != DEQUANTISE)):
            raise Refusal(codes.ORDER, f"{at(node)} may draw random numbers between those of the site")


def at(node: Node) -> str:
    return f"`{describe(node)}` at {source(node)}"


def _check_modes(survey: Survey, nodes: list[Node]) -> None:
    mode = survey.mode[nodes[0]]
    if mode.transforms:
        raise Refusal(codes.TRANSFORM, f"{at(nodes[0])} runs under a transform")
    for node in nodes:
        if survey.mode[node] != mode:
            raise Refusal(codes.MODE, f"{at(node)} runs in another mode than {at(nodes[0])}")


def _check_tensors(nodes: list[Node]) -> None:
    for value in map(example, filter(is_tensor, nodes)):
        if not is_plain_example(value):
            kind = type(value).__name__ if value.layout == torch.strided else f"tensor of layout {value.layout}"
            raise Refusal(codes.SUBCLASS, f"an operand is a {kind}")


def _check_memory(survey: Survey, nodes: list[Node], inputs: list[Node], outputs: frozenset[Node]) -> None:
    members, start = frozenset(nodes), survey.position[nodes[0]]
    for node in (*inputs, *nodes):
        # What was written before the cover starts, or before an input was made, is part of that value.
        settled = start if node in members else max(start, survey.position[node])
        for writer in survey.memory.writers(node)[-1:]:
            if survey.position[writer] <= settled and writer not in members:
                continue
            if is_hook(writer):
                raise Refusal(codes.HOOK, f"{at(writer)} hooks the result of {at(node)}")
            culprit = "the calling graph" if writer.op == "output" else at(writer)
            raise Refusal(codes.IN_PLACE, f"{culprit} may overwrite the result of {at(node)}")
    for node in survey.ordered(outputs):
        if reader := survey.memory.pins_layout(node):
            raise Refusal(codes.LAYOUT, f"{at(reader)} depends on where the result of {at(node)} lies in memory")


def _check_arithmetic(survey: Survey, node: Node, precision: torch.dtype) -> None:
    if survey[node].name == "detach" and example(survey[node].input).requires_grad:
        raise Refusal(codes.DETACH, f"{at(node)} cuts the gradient")
    if dtype(node) != torch.bool and not covers(dtype(node), precision):
        raise Refusal(codes.NARROWING, f"{at(node)} gives {dtype(node)}, and the GEMM runs in {precision}")


def _check_readers(survey: Survey, node: Node, cover: Cover) -> None:
    for reader in survey.readers[node]:
        if reader not in cover.nodes:
            raise outside_reader(node, reader)


def outside_reader(node: Node, reader: Node) -> Refusal:
    if reader.op == "output":
        return Refusal(codes.RETURNED, f"the result of {at(node)} leaves the graph")
    return Refusal(codes.SECOND_READER, f"{at(reader)} also reads the result of {at(node)}")


def _check_order(survey: Survey, cover: Cover, inputs: list[Node], outputs: frozenset[Node]) -> None:
    """The call needs a place among the cover's nodes, after its inputs and before the readers of its results."""
    last = inputs[-1]
    place = min(node for node in cover.nodes if node > last)
    for reader in early_readers(outputs, place, lambda node: set(survey.readers[node]) - (cover.nodes - cover.shared)):
        if reader in inputs or not can_wait(reader, place):
            raise Refusal(codes.ORDER, f"{at(reader)} reads a result before {at(last)} has made an operand")


def early_readers(results: Iterable[Node], place: Node, readers: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """What reads `results` before `place`, directly or through nodes that can wait, in graph order."""
    found: set[Node] = set()
    pending = list(results)
    while pending:
        fresh = {reader for reader in readers(pending.pop()) if reader < place} - found
        found |= fresh
        pending += [reader for reader in fresh if can_wait(reader, place)]
    return sorted(found)


def can_wait(node: Node, place: Node) -> bool:
    """Whether `node` is a function of one tensor, and no node between it and `place` is there for an effect."""
    call = spell(node)
    if len(set(call.operands)) != 1 or call.name == "dropout" or call.in_place:
        return False
    while (node := node.next) is not place:
        if example(node) is None:
            return False
    return True

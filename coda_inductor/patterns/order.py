"""A call stands after its operands. Whatever reads its results before that place must be able to wait."""

from collections.abc import Callable, Iterable

from torch.fx import Node

from coda_inductor.graphs import example
from coda_inductor.patterns.spelling import spell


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

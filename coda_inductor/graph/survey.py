"""One pass over a graph, after which every question about a node is a look-up."""

import heapq
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import Any

from torch.fx import Graph, Node

from coda_inductor.graph import effects
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.spelling import OPAQUE, Call
from coda_inductor.graph.values import covers, dtype, hint, is_number, number, same_shape, same_width, shape

REACH = 96
"""How many nodes a matcher follows from one linear layer. It keeps the time linear in the size of the graph."""


class Survey:
    def __init__(self, graph: Graph, memory: Memory) -> None:
        self.calls = {node: memory.calls[node] for node in graph.nodes}
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.mode = effects.modes(graph)
        self.memory = memory
        self.readers: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        """The nodes that use a node's elements, in graph order. Size queries and dead code are not among them."""
        for node, call in reversed(self.calls.items()):
            if call is OPAQUE or call.in_place or self.readers[node]:
                for operand in self.operands(node):
                    self.readers[operand].append(node)
        for readers in self.readers.values():
            readers.reverse()

    def __getitem__(self, node: object) -> Call:
        return self.calls[node] if isinstance(node, Node) else OPAQUE

    def named(self, *names: str) -> list[Node]:
        """The live nodes that compute one of these operations."""
        return [node for node, call in self.calls.items() if call.name in names and self.readers[node]]

    def operands(self, node: Node) -> list[Node]:
        call = self.calls[node]
        return node.all_input_nodes if call is OPAQUE else list(dict.fromkeys(call.operands))

    def sole_reader(self, node: Node) -> Node | None:
        readers = self.readers[node]
        return readers[0] if len(readers) == 1 else None

    def ordered(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)

    def is_identity(self, node: Node) -> bool:
        """Whether `node` is its input again, but for rounding and gradients, which `barriers` judges."""
        call = self[node]
        return call.name in ("reshape", "cast", "detach") and same_shape(shape(node), shape(call.input))

    def is_lossless(self, node: Node) -> bool:
        """Whether `node` is exactly its input again, perhaps in a wider dtype."""
        call = self[node]
        return self.is_identity(node) and call.name != "detach" and covers(dtype(node), dtype(call.input))

    def keeps_rows(self, node: Node) -> bool:
        """Whether `node` is a reshape that regroups only the rows."""
        return self[node].name == "reshape" and same_width(node, self[node].input)

    def is_scaling(self, node: Node) -> bool:
        """Whether `node` multiplies one tensor by a number."""
        call = self[node]
        if call.name == "div":
            return is_number(call["other"]) and hint(call["other"]) != 0
        return call.name == "neg" or (call.name == "mul" and (is_number(call.input) or is_number(call["other"])))

    def factor(self, node: Node) -> Any:
        """The number of a node that `is_scaling`. A symbolic divisor is guarded on from here on."""
        call = self[node]
        if call.name == "div":
            return 1 / number(call["other"])
        return -1 if call.name == "neg" else next(filter(is_number, (call.input, call["other"])))

    def is_final(self, node: Node, since: Node | None = None) -> bool:
        """Whether nothing overwrites or hooks `node` after `since`, or after it is made."""
        writers = self.memory.writers(node)
        return not writers or self.position[writers[-1]] <= self.position[since or node]

    def origin(self, node: Node, reader: Node, through: Callable[[Node], bool]) -> tuple[Node, list[Node]]:
        """Steps back from `node` over what `through` accepts, as far as `reader` could read the earlier node instead.

        Gives that node, and those that were stepped over.
        """
        passed = []
        while through(node) and not self[node].in_place and self.mode[node] == self.mode[reader]:
            earlier = self[node].input
            if not (self.is_final(node) and self.is_final(earlier, since=node)):
                break
            passed.append(node)
            node = earlier
        return node, passed

    def spread(self, starts: Collection[Node], accept: Callable[[Node], bool]) -> Iterator[Node]:
        """Offers the readers of `starts` to `accept` in graph order, and goes on from, and yields, those it takes."""
        seen = {reader for start in starts for reader in self.readers[start]}
        waiting = sorted((self.position[node], node) for node in seen)
        taken = 0
        while waiting and taken < REACH * len(starts):
            _, node = heapq.heappop(waiting)
            if accept(node):
                taken += 1
                yield node
                for reader in self.readers[node]:
                    if reader not in seen:
                        seen.add(reader)
                        heapq.heappush(waiting, (self.position[reader], reader))

    def depends(self, late: Node, early: Node) -> bool:
        """Whether `late` is computed from `early`."""
        reached, node = {early}, early
        while node is not late:
            node = node.next
            reached.update(() if reached.isdisjoint(self.operands(node)) else [node])
        return late in reached

    def cone(self, output: Node, within: Container[Node]) -> list[Node]:
        """`output` and the nodes of `within` that it depends on through `within`, in graph order."""
        found, waiting = {output}, [output]
        while waiting:
            fresh = {operand for operand in self.operands(waiting.pop()) if operand in within} - found
            found |= fresh
            waiting += fresh
        return self.ordered(found)

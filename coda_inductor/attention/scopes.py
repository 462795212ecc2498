"""Values across the boundary of a checkpointed body, whose placeholders are its caller's arguments in order."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule, Node

from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import example
from coda_inductor.graph.survey import Survey


@dataclass(eq=False)
class Scope:
    module: GraphModule
    memory: Memory
    outer: "Scope | None" = None
    """The scope around a checkpointed body. Any other body stands alone, since it may run many times or not at all."""
    caller: Node | None = None
    _passed: dict[Node, Node] = field(default_factory=dict)

    def _placeholders(self) -> list[Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @functools.cached_property
    def survey(self) -> Survey:
        """Ask before the graph is changed."""
        return Survey(self.module.graph, self.memory)

    def chain(self) -> list["Scope"]:
        """This scope, and then those around it."""
        return [self, *(self.outer.chain() if self.outer else ())]

    def around(self, node: Node) -> "Scope":
        """The scope of the `chain` that holds `node`."""
        return next(scope for scope in self.chain() if scope.module.graph is node.graph)

    def origin(self, node: Node) -> Node:
        """`node`, or what a caller passes for it, as far out as nothing writes to it."""
        own = self.around(node)
        if own.outer is None or own.caller is None or node.op != "placeholder" or own.memory.writers(node):
            return node
        argument = own.caller.args[1 + sorted(own._placeholders()).index(node)]
        assert isinstance(argument, Node)
        return node if own.outer.memory.writers(argument) else self.origin(argument)

    def seen_from(self, outer: "Scope", node: Node) -> Node:
        """The node of `outer` that contains this scope's `node`."""
        return (
            node
            if self is outer or self.outer is None or self.caller is None
            else self.outer.seen_from(outer, self.caller)
        )

    def bring(self, node: Node) -> Node:
        """`node`, of this scope or of one around it, as a node of this scope."""
        if node.graph is self.module.graph:
            return node
        assert self.outer is not None and self.caller is not None
        if node not in self._passed:
            self.caller.args = (*self.caller.args, self.outer.bring(node))
            with self.module.graph.inserting_after(max(self._placeholders())):
                self._passed[node] = self.module.graph.placeholder(f"coda_mask_{len(self.caller.args)}")
            self._passed[node].meta["example_value"] = example(node)
        return self._passed[node]


def walk(scope: Scope, seen: set[GraphModule]) -> Iterator[tuple[Scope, Node]]:
    """Every node in and under `scope`, in the order in which they run."""
    seen.add(scope.module)
    graph = scope.module.graph
    for node in list(graph.nodes):
        yield scope, node
        for argument in node.all_input_nodes:
            body = getattr(scope.module, str(argument.target), None) if argument.op == "get_attr" else None
            if not isinstance(body, GraphModule) or body in seen:
                continue
            only_caller = sum(len(x.users) for x in graph.find_nodes(op="get_attr", target=argument.target)) == 1
            checkpointed = node.target is torch.ops.higher_order.tag_activation_checkpoint and only_caller
            memory = Memory(body.graph, scope.memory.replays)
            yield from walk(Scope(body, memory, scope, node) if checkpointed else Scope(body, memory), seen)

"""Which nodes share memory, and what each node may do to it. What cannot be shown harmless counts as a write."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import autograd
from torch.fx import Graph, GraphModule, Node

from coda_inductor import torch_private as private
from coda_inductor.graph.nodes import TRANSPARENT, bodies_of, describe, example
from coda_inductor.graph.replay import Replays, tensors
from coda_inductor.graph.signatures import name_of
from coda_inductor.graph.spelling import OPAQUE, Call, spell
from coda_inductor.graph.values import equal, is_tensor


def is_hook(node: Node) -> bool:
    name = describe(node)
    return "register_hook" in name or name == "retain_grad"


def is_inserted(node: Node) -> bool:
    """Whether a rewrite has put `node` there. Such a node writes to no operand."""
    return (getattr(node.target, "__module__", None) or "").startswith("coda_inductor.")


def fills_its_memory(node: Node) -> bool:
    value = example(node)
    return equal(value.untyped_storage().nbytes(), value.numel() * value.element_size())


class _Touches(NamedTuple):
    written: Collection[Node] = ()
    exposed: Collection[Node] = ()
    """The tensors whose layout in memory it can tell."""


class Memory:
    def __init__(self, graph: Graph, replays: Replays | None = None, overwritten: Collection[Node] = ()) -> None:
        """`overwritten` are the arguments and results of a body that its caller writes to once it has returned."""
        self.replays = replays or Replays()
        self.calls: dict[Node, Call] = {node: spell(node) for node in graph.nodes}
        self._memories = {node: private.memories(example(node)) for node in graph.nodes}
        self._aliases: dict[Any, list[Node]] = defaultdict(list)
        self._writers: dict[Any, list[Node]] = defaultdict(list)
        self._exposers: dict[Any, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            written, exposed = _Touches(overwritten) if node.op == "output" else self._touches(node)
            for table, targets in ((self._aliases, [node]), (self._writers, written), (self._exposers, exposed)):
                for memory in {memory for target in targets for memory in self._memories[target]}:
                    table[memory].append(node)

    def aliases(self, node: Node) -> list[Node]:
        """Every node that shares memory with `node`, itself and tuples of views included, in graph order."""
        return self._of(self._aliases, node)

    def writers(self, node: Node) -> list[Node]:
        """Every node that may overwrite or hook the memory of `node`, in graph order."""
        return self._of(self._writers, node)

    def is_shared_with_caller(self, node: Node) -> bool:
        """Whether the graph's caller can reach the memory of `node`."""
        aliases = self.aliases(node)
        return aliases[0].op in ("placeholder", "get_attr") or any(u.op == "output" for x in aliases for u in x.users)

    def pins_layout(self, node: Node) -> Node | None:
        """A node that could tell `node` from a compact copy of it, where it is only a part of its memory."""
        if fills_its_memory(node):
            return None
        aliases = self.aliases(node)
        # `contiguous` and `reshape` copy a view with gaps, and would give the compact tensor itself.
        copies = (user for alias in aliases for user in alias.users if spell(user).name == "reshape")
        copies = (copy for copy in copies if copy > node and copy not in aliases and describe(copy) != "clone")
        told = [copy for copy in copies if any(x > copy for x in (*self.writers(copy), *self.writers(node)))]
        return next((reader for reader in (*self._of(self._exposers, node), *told) if reader > node), None)

    def overwritten_in(self, caller: Node, body: GraphModule) -> list[Node]:
        """The arguments and results of `body` that may be written to after `caller`, which runs it."""
        results: dict[Any, Any] = dict(enumerate(_flat(body.graph.output_node().args)))
        pairs = [*_passed(caller, body), *((x, results.get(x.args[1])) for x in caller.users if _picks(x))]
        return [inner for outer, inner in pairs if inner and any(x > caller for x in self.writers(outer))]

    def _of(self, table: dict[Any, list[Node]], node: Node) -> list[Node]:
        found = [table.get(memory, []) for memory in self._memories[node]]
        return found[0] if len(found) == 1 else sorted({entry for entries in found for entry in entries})

    def _touches(self, node: Node) -> _Touches:
        call, operands = self.calls[node], tensors(node)
        if call is not OPAQUE:
            return _Touches([call.input] if call.in_place else ())
        if not operands or _picks(node) or is_inserted(node) or node.target is autograd.grad:
            return _Touches()
        if is_hook(node):
            return _Touches(operands[:1])
        if bodies := bodies_of(node):
            touches = [touch for body in bodies for touch in self._touches_of_body(node, body)]
            return _Touches(*([x for own in side for x in own] for side in zip(*touches, strict=True)))
        replay = None if private.is_higher_order(node.target) else self.replays.of(node)
        if replay is None:
            return _Touches(operands, operands)
        # These change a tensor, or reach around it, without an operator.
        silent = operands[:1] if describe(node) in ("requires_grad_", "detach_", "setattr") else []
        sees = operands[:1] if name_of(node) in ("_base", "untyped_storage", "data_ptr") else []
        return _Touches([operands[i] for i in replay.written] + silent, [operands[i] for i in replay.exposed] + sees)

    def _touches_of_body(self, caller: Node, body: GraphModule) -> Iterator[_Touches]:
        inner = Memory(body.graph, self.replays)
        for outer, argument in _passed(caller, body):
            touched = inner.writers(argument), inner._of(inner._exposers, argument)
            yield _Touches(*([outer] if nodes else [] for nodes in touched))


def _picks(node: Node) -> bool:
    return node.target is operator.getitem and not is_tensor(node.args[0])


def _flat(arguments: Any) -> list[Any]:
    nested = isinstance(arguments, tuple | list)
    return [item for argument in arguments for item in _flat(argument)] if nested else [arguments]


def _passed(caller: Node, body: GraphModule) -> list[tuple[Node, Node]]:
    """Each tensor of `caller`, with each argument of `body` that it may be."""
    arguments = sorted(body.graph.find_nodes(op="placeholder"))
    if describe(caller) in TRANSPARENT:
        pairs = list(zip(reversed(_flat(caller.args)), reversed(arguments), strict=False))
    else:
        pairs = [(outer, inner) for outer in caller.all_input_nodes for inner in arguments]
    return [(outer, inner) for outer, inner in pairs if is_tensor(outer) and is_tensor(inner)]

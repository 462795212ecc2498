"""Graph surgery: where a call goes, and the removal of the nodes that it stands for."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import SymInt, Tensor
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import Cover, can_wait, early_readers
from coda_inductor.graph.codes import ORDER, SIZE
from coda_inductor.graph.nodes import example, inherited, source
from coda_inductor.graph.spelling import spell


def reads_only_size(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim")
    return node.op != "output" and getattr(node.target, "__name__", node.target) in ("size", "numel", "dim")


def relays(nodes: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    """Those of `nodes` that lead from one of `outputs` to a reader outside, such as a cast that a metric reads too."""
    derived, found = set(outputs), set[Node]()
    for node in nodes:
        derived.update([node] if derived.intersection(node.all_input_nodes) else ())
    for node in reversed(nodes):
        readers = (user for user in node.users if not reads_only_size(user))
        if node in derived and node not in outputs and any(user in found or user not in nodes for user in readers):
            found.add(node)
    return found


class Splice:
    """The replacement of a cover, whose rows come from `start`. Constructing it changes nothing, and may refuse."""

    def __init__(
        self, start: Node, region: Any, cover: Cover, outputs: Sequence[Node], numbers: dict[Any, Node]
    ) -> None:
        self.start, self.outputs, self.numbers = start, outputs, numbers
        self.inputs = list(dict.fromkeys(tree.find(region, Node)))
        nodes = [node for node in cover.nodes if not private.is_erased(node) and node not in self.inputs]
        splits = (x for node in nodes for x in node.all_input_nodes if spell(x).name == "pieces")
        self.inside = sorted({*nodes, *splits})
        last = max(self.inputs)
        # One of the match's own nodes, so that the call runs under their grad mode.
        anchor = next((node for node in self.inside if node > last), None)
        if anchor is None:
            raise Refusal(ORDER, f"the results are complete before {source(last)} has made an operand")
        self.anchor, staying = anchor, relays(self.inside, outputs)
        self.inside = [node for node in self.inside if node not in staying]
        self.waiting = early_readers(outputs, anchor, self._outside_readers)
        for reader in self.waiting:
            early = (user for user in reader.users if reads_only_size(user) and user < anchor)
            spared = all(self._has_shape(reader, user) for user in early)
            if reader in self.inputs or not can_wait(reader, anchor) or not spared:
                raise Refusal(ORDER, f"{source(reader)} reads a result before {source(last)} has made an operand")
        for size in tree.find(region, SymInt):
            if not self._size(size, anchor):
                raise Refusal(SIZE, f"no input of the site has the size {size}")

    def _outside_readers(self, node: Node) -> list[Node]:
        return [user for user in node.users if user not in self.inside and not reads_only_size(user)]

    def insert(self, target: Callable[..., Any] | str, *args: Any, value: Any, before: Node | None = None) -> Node:
        graph, op = self.start.graph, "call_method" if isinstance(target, str) else "call_function"
        with graph.inserting_before(before or self.anchor):
            node = graph.create_node(op, target, args)
        node.meta.update(inherited(self.anchor), example_value=value)
        return node

    def with_sizes(self, region: Any, before: Node | None = None) -> Any:
        """`region` with a node for each symbolic size."""
        return tree.replace(region, SymInt, lambda size: cast(Any, self._size(size, before or self.anchor))())

    def finish(self, replacements: Sequence[Node]) -> None:
        for node in self.waiting:
            for user in [user for user in node.users if reads_only_size(user) and user < self.anchor]:
                self._spare(node, user)
            self.anchor.prepend(node)
        for old in self.inside:
            new = replacements[self.outputs.index(old)] if old in self.outputs else None
            for user in list(old.users):
                if reads_only_size(user) and (new is None or user < new):
                    self._spare(old, user)
                elif new is not None and user not in self.inside:
                    user.replace_input_with(old, new)
        for node in reversed(self.inside):
            if not node.users:
                node.graph.erase_node(node)

    def _spare(self, old: Node, reader: Node) -> None:
        """Lets `reader` take the shape from a tensor that costs nothing. Failing that, `old` stays for it."""
        if self._has_shape(old, reader):
            sizes = self.with_sizes(tuple(example(old).shape), reader)
            empty = self.insert("new_empty", self.start, sizes, value=example(old), before=reader)
            reader.replace_input_with(old, empty)

    def _has_shape(self, node: Node, before: Node) -> bool:
        return all(isinstance(size, int) or self._size(size, before) for size in example(node).shape)

    def _size(self, size: SymInt, before: Node) -> Callable[[], Any] | None:
        """A way to get `size` at that place in the graph."""
        wanted = private.simplified(size)
        if isinstance(wanted, int):
            return lambda: wanted
        if (known := self.numbers.get(wanted)) is not None and known < before:
            return lambda: known
        for node in (self.start, *self.inputs):  # Only the labels have the sizes of a loss on shifted rows.
            if isinstance(value := example(node), Tensor) and node < before:
                for axis, own in enumerate(value.shape):
                    if private.simplified(own) == wanted:
                        return lambda: self.insert("size", node, axis, value=size, before=before)
        shape = example(self.start).shape
        if private.simplified(math.prod(shape[:-1])) != wanted:
            return None

        def rows() -> Node:
            count = self.insert("numel", self.start, value=math.prod(shape), before=before)
            return self.insert(operator.floordiv, count, private.number_hint(shape[-1]), value=size, before=before)

        return rows


def numbers(graph: Graph) -> dict[Any, Node]:
    """The first node that has each symbolic size as its value."""
    return {private.simplified(example(x)): x for x in reversed(graph.nodes) if isinstance(example(x), SymInt)}

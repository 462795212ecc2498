"""The steps before and behind a grouped product: its gather, its bias, and the way back to the tokens."""

from collections.abc import Callable, Container
from typing import NamedTuple

from torch.fx import Node

from coda_inductor.graph.barriers import Cover
from coda_inductor.graph.indexing import read
from coda_inductor.graph.nodes import source
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, is_number, is_tensor, number, same_shape, shape
from coda_inductor.operands import Linear
from coda_inductor.patterns.experts.sorting import Sorting
from coda_inductor.patterns.matches import Layer


class Taken(NamedTuple):
    """By the graph's other matches."""

    nodes: Container[Node]
    inputs: Container[Node]


class Chain:
    """For the products that share their offsets."""

    def __init__(self, survey: Survey, sorting: Sorting, taken: Taken) -> None:
        self._survey, self._sorting, self._taken = survey, sorting, taken
        self.leaks: set[Node] = set()
        """The values in which a row of no expert holds a bias."""

    def layer(self, product: Node) -> Layer:
        """With its bias, and without the casts and masks on either side."""
        survey, call = self._survey, self._survey[product]
        weight, swaps = survey.origin(call["mat2"], product, lambda x: survey[x].args.get("dims") == (0, 2, 1))
        x, before = self._origin(call.input, product, self._is_neutral)
        linear = Linear(weight, None, (), dtype(product), transposed=len(swaps) % 2 == 0)
        layer = Layer(linear, x, product, source(product), Cover.of([product], (x, weight), before))
        while node := self._next(layer.output):
            if self._is_neutral(node):
                layer = self._extended(layer, node, Cover.of([node]))
            elif layer.linear.bias is None and (biased := self._biased(layer, node)):
                layer = biased
            else:
                break
        return layer

    def gathered(self, rows: Node) -> tuple[Node, int, Cover] | None:
        """The tokens of which `rows` are the sorted choices, and how many choices each has."""
        call = read(rows)
        count = call.name == "take" and self._sorting.per_token(call["index"])
        if not count or not equal(shape(call.input)[0] * count, shape(rows)[0]):
            return None
        return call.input, count, Cover.of([], [call.input], [rows, *self._spelling(rows)])

    def combined(self, tail: Layer, count: int) -> tuple[Layer, Node | None] | None:
        """`tail` as far as each token's sum, and the choices' weights."""
        state, weights = "sorted", None
        while node := self._next(value := tail.output):
            cover = Cover.of([node])
            if self._is_neutral(node) if state == "sorted" else self._keeps_rows(node):
                pass
            elif weights is None and state != "summed" and (found := self._weighted(value, node, state == "sorted")):
                weights, cover = found
            elif state == "sorted" and (moved := self._moved(value, node, count)):
                state, cover = moved, Cover.of([node], (), self._spelling(node))
            elif state == "chosen" and self._sums(value, node, count):
                state = "summed"
            else:
                break
            tail = self._extended(tail, node, cover)
        return (tail, weights) if state == "summed" else None

    def _biased(self, layer: Layer, node: Node) -> Layer | None:
        call, sorting = self._survey[node], self._sorting
        rows = self._other(layer.output, node) if call.name == "add" and call["alpha"] == 1 else None
        taken = read(rows)
        if rows is None or taken.name != "take" or not same_shape(shape(rows), shape(layer.output)):
            return None
        clamped, bias = sorting.is_clamped_expert(taken["index"]), taken.input
        if not (clamped or sorting.is_expert(taken["index"])) or not dtype(bias).is_floating_point:
            return None
        self.leaks.update([node] * clamped)
        fits = equal(shape(bias)[0], shape(layer.linear.weight)[0])
        return layer.extended(node, Cover.of([node], [bias], [rows]), bias=bias) if fits else None

    def _weighted(self, value: Node, node: Node, is_sorted: bool) -> tuple[Node, Cover] | None:
        survey = self._survey
        weights = self._other(value, node) if survey[node].name == "mul" else None
        if weights is None or not same_shape(shape(weights), (*shape(value)[:-1], 1)):
            return None
        passed: list[Node] = []
        if is_sorted:
            rows, passed = self._origin(weights, node, lambda x: survey[x].name in ("reshape", "cast"))
            call = read(rows)
            if call.name != "take" or not self._sorting.is_order(call["index"]):
                return None
            weights, passed = call.input, [*passed, rows]
            if not equal(shape(weights)[0], shape(value)[0]):
                return None
        weights, views = self._origin(weights, node, lambda x: survey[x].name == "reshape")
        return (weights, Cover.of([node], [weights], passed + views)) if dtype(weights).is_floating_point else None

    def _moved(self, value: Node, node: Node, count: int) -> str | None:
        call, sorting = read(node), self._sorting
        if call.name == "take":
            return "chosen" if call.input is value and sorting.is_inverse(call["index"]) else None
        if call.args.get("source") is not value or (blank := read(call.input)).name != "blank":
            return None
        if call.name == "put":
            return "chosen" if same_shape(shape(node), shape(value)) and sorting.is_order(call["index"]) else None
        fits = blank["zeros"] and equal(shape(node)[0] * count, shape(value)[0])
        return "summed" if fits and sorting.per_token(call["index"]) == count else None

    def _sums(self, value: Node, node: Node, count: int) -> bool:
        call, rank = self._survey[node], len(shape(value))
        dims = call["dim"] if call.name == "sum" else None
        dims = list(dims) if isinstance(dims, tuple | list) else [dims]
        return rank > 2 and dims in ([-2], [rank - 2]) and equal(shape(value)[-2], count)

    def _spelling(self, move: Node) -> list[Node]:
        """The blank tensor that it fills, and the index that it has repeated along the rows."""
        call = read(move)
        kept = (call["index"], call.input if call.name == "take" else call["source"])
        return [x for x in move.all_input_nodes if x not in kept]

    def _extended(self, layer: Layer, node: Node, cover: Cover) -> Layer:
        if layer.output in self.leaks and not self._is_mask(node):
            self.leaks.add(node)
        return layer.extended(node, cover)

    def _keeps_rows(self, node: Node) -> bool:
        return self._survey.is_identity(node) or self._survey.keeps_rows(node)

    def _is_neutral(self, node: Node) -> bool:
        return self._survey.is_identity(node) or self._is_mask(node)

    def _is_mask(self, node: Node) -> bool:
        call = self._survey[node]
        zeroes = call.name == "masked_fill" and is_number(call["value"]) and number(call["value"]) == 0
        return zeroes and same_shape(shape(node), shape(call.input)) and self._sorting.is_expertless(call["mask"])

    def _origin(self, node: Node, reader: Node, through: Callable[[Node], bool]) -> tuple[Node, list[Node]]:
        return self._survey.origin(node, reader, lambda x: x not in self._taken.nodes and through(x))

    def _next(self, value: Node) -> Node | None:
        """The only reader of its elements, if that is free."""
        readers = [node for node in self._survey.readers[value] if read(node).name != "blank"]
        free = len(readers) == 1 and value not in self._taken.inputs and readers[0] not in self._taken.nodes
        return readers[0] if free and is_tensor(readers[0]) else None

    def _other(self, value: Node, node: Node) -> Node | None:
        return next((x for x in self._survey.operands(node) if x is not value), None)

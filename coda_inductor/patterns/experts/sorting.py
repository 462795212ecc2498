"""What the integers around a grouped product mean, if its offsets count the tokens that chose each expert.

A *choice* is one of a token's experts. The product's rows are the choices, sorted by expert.
"""

from typing import Any

import torch
from torch.fx import Node

from coda_inductor.graph.indexing import read
from coda_inductor.graph.nodes import example, traced
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, is_number, is_tensor, same_shape, shape

_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)


class Sorting:
    """Each answer is no unless it is shown. Only one sort counts as the order, since two may break ties differently."""

    def __init__(self, survey: Survey, offsets: Node, experts: int, rows: Any) -> None:
        self._survey, self._experts, self._rows = survey, experts, rows
        self.nodes: set[Node] = set()
        """All that the questions have passed through."""
        self._sort: Node | None = None
        self.chosen = self._counted(offsets)
        """Each token's experts, in any shape. None if the offsets are not known to count them."""

    def is_order(self, node: Any) -> bool:
        """Whether it holds the choice that each sorted row stands for."""
        sort = self._sorted(node, 1)
        if sort is None or not self._is_chosen(read(sort).input) or self._sort not in (None, sort):
            return False
        self._sort = sort
        return True

    def is_inverse(self, node: Any) -> bool:
        """Whether it holds each choice's sorted row."""
        if sort := self._sorted(node, 1):
            return self.is_order(read(sort).input)
        call = self._step(node, "put")
        fills = call and self._step(call.input, "blank") and self._step(call["source"], "arange")
        return bool(fills) and self.is_order(call["index"]) and same_shape(shape(call.input), (self._rows,))

    def per_token(self, node: Any) -> int | None:
        """If it holds each sorted row's token: how many choices a token has."""
        call = self._step(node, "floordiv")
        order, count = (call.input, traced(call["other"])) if call else (node, 1)
        return int(count) if isinstance(count, int | torch.SymInt) and self.is_order(order) and count > 0 else None

    def is_expert(self, node: Any) -> bool:
        """Whether it holds each sorted row's expert."""
        sort = self._sorted(node, 0)
        if sort is not None:
            return self._is_chosen(read(sort).input)
        call = self._step(node, "take")
        return bool(call) and self._is_chosen(call.input) and self.is_order(call["index"])

    def is_clamped_expert(self, node: Any) -> bool:
        """The same, where a row that belongs to no expert has the last one."""
        node = self._plain(node)
        call = self._survey[node]
        fits = call.name == "clamp" and call["min"] in (None, 0) and _is(call["max"], self._experts - 1)
        return fits and self._pass(node) and self.is_expert(call.input)

    def is_expertless(self, node: Any) -> bool:
        """Whether it is a column that marks the rows behind the last expert's, as expert parallelism leaves them."""
        if not is_tensor(node) or not same_shape(shape(node), (self._rows, 1)):
            return False
        node = self._plain(node)
        call = self._survey[node]
        fits = call.name in ("ge", "gt") and _is(call["other"], self._experts - (call.name == "gt"))
        return fits and self._pass(node) and self.is_expert(call.input)

    def with_unread(self) -> set[Node]:
        """`nodes`, and what the model computes from them and never reads."""
        found, survey = list(self.nodes), self._survey
        for node in found:
            known = (
                x
                for x in node.users
                if survey[x].name not in ("opaque", "metadata", "pieces") and not survey[x].in_place
            )
            found += [x for x in known if not survey.readers[x] and x not in found and not dtype(x).is_floating_point]
        return set(found)

    @property
    def is_settled(self) -> bool:
        """Whether each of those nodes has had one value."""
        first = min(self.nodes, default=None)
        read_nodes = self.nodes | ({self.chosen} if self.chosen else set())
        return not any(first and writer >= first for node in read_nodes for writer in self._survey.memory.writers(node))

    def _counted(self, offsets: Node) -> Node | None:
        summed = self._step(offsets, "cumsum")
        counts = summed and self._step(summed.input, "histc")
        if not counts or not _is(counts["bins"], self._experts) or not _is(counts["min"], 0):
            return None
        chosen = self._plain(counts.input)
        if sort := self._sorted(chosen, 0):
            chosen = self._plain(read(sort).input)
        if dtype(chosen) not in (torch.int32, torch.int64) or not equal(example(chosen).numel(), self._rows):
            return None
        fits = _is(counts["max"], self._experts - 1) or (
            _is(counts["max"], self._experts) and self._is_in_range(chosen)
        )
        return chosen if fits else None

    def _is_in_range(self, chosen: Node) -> bool:
        item = read(chosen)
        top = read(item.input) if item.name == "item" and not self._survey.memory.writers(chosen) else item
        return top.name == "topk" and equal(shape(top.input)[top["dim"]], self._experts)

    def _is_chosen(self, node: Node) -> bool:
        return self.chosen is not None and self._plain(node) is self.chosen

    def _sorted(self, node: Any, which: int) -> Node | None:
        """The sort of which `node` is the values (0) or the indices (1)."""
        node = self._plain(node)
        call = read(node)
        sort = call.input if call.name == "item" and call["which"] == which else node
        known = read(sort).name == ("sort" if sort is not node else "argsort" if which else None)
        return sort if known and self._pass(node) and self._pass(sort) else None

    def _step(self, node: Any, name: str) -> Any:
        node = self._plain(node)
        call = read(node)
        return call if call.name == name and self._pass(node) else None

    def _plain(self, node: Any) -> Any:
        """Steps back over reshapes, and over conversions of whole numbers."""
        while is_tensor(node):
            call = self._survey[node] if self._survey[node].name == "reshape" else read(node)
            if call.name != "reshape" and not (
                call.name == "convert" and dtype(node) in _EXACT and _is_whole(call.input)
            ):
                break
            self._pass(node)
            node = call.input
        return node

    def _pass(self, node: Node) -> bool:
        self.nodes.add(node)
        return True


def _is_whole(node: Node) -> bool:
    call = read(node)
    counts = call.name == "histc" or (call.name == "cumsum" and _is_whole(call.input))
    return dtype(node) in _EXACT and (counts or not dtype(node).is_floating_point)


def _is(value: Any, number: int) -> bool:
    return is_number(value) and equal(traced(value), number)

"""Follows the rows of a graph from the regions that would skip some, and shows that no live row reads a skipped one."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import Node

from coda_inductor import tree
from coda_inductor.attention.inserted import attend
from coda_inductor.attention.scopes import Scope
from coda_inductor.findings import Refusal
from coda_inductor.graph.nodes import CHECKPOINT, describe, example
from coda_inductor.graph.spelling import Call, Cut
from coda_inductor.graph.values import hint, same_shape, shape
from coda_inductor.padding import regions
from coda_inductor.padding.axes import leading, long, sizes
from coda_inductor.padding.operations import Rows, call_of, refusal, through
from coda_inductor.reparam.rewrite.call import coda_region

Placed = tuple[Scope, Node]


class Flow:
    """With no `streams`, every region starts one, and what cannot be followed is dropped. That finds `attended`."""

    def __init__(self, nodes: Sequence[Placed], streams: Collection[Node] | None = None) -> None:
        self.rows: dict[Node, Rows] = {}
        self.regions: list[Placed] = []
        self.heads: list[Placed] = []
        self.attentions: list[Placed] = []
        self.cuts: list[tuple[Any, tuple[Cut, ...]]] = []
        """The positions that the graph picks out, which stay live: the sizes of the tokens' axes, and cuts of those."""
        self._streams, self._results = streams, dict[Node, Any]()
        for scope, node in nodes:
            try:
                if (rows := self._of(scope, node)) is not None:
                    self.rows[node] = rows
                    if writers := scope.memory.writers(node):
                        raise refusal(writers[0], "writes to such rows in place, or hooks them")
            except Refusal:
                if streams is not None:
                    raise

    @property
    def attended(self) -> set[Node]:
        """The streams whose padding a mask tells."""
        return {self.rows[node].stream for _, node in self.attentions}

    def _of(self, scope: Scope, node: Node) -> Rows | None:
        read = [x for x in node.all_input_nodes if x in self.rows]
        if node.op == "placeholder" and scope.caller:
            rows = self.rows.get(scope.caller.args[1 + sorted(node.graph.find_nodes(op=node.op)).index(node)])  # type: ignore
            return rows and rows._replace(origin=None)
        if node.op == "output" and scope.caller:
            inner = (self.rows.get(x) for x in node.args[0])  # type: ignore
            self._results[scope.caller] = [rows and rows._replace(origin=None) for rows in inner]
        elif node.target is operator.getitem and node.args[0] in self._results:
            rows = self._results[node.args[0]][node.args[1]]  # type: ignore
            return rows._replace(origin=node) if rows and rows.origin else rows
        elif node.target is coda_region:
            self._region(scope, node, read)
        elif node.target is attend and read:
            return self._attention(scope, node, read)
        elif read and node.op != "output" and not self._enters(node):
            call = call_of(node)
            picks = call.name == "slice" and self._picks(node, call)
            return None if call.name == "metadata" or picks else through(node, call, self.rows)
        return None

    def _enters(self, node: Node) -> bool:
        return describe(node) == CHECKPOINT and len(node.all_input_nodes[0].users) == 1

    def _picks(self, node: Node, call: Call) -> bool:
        """Whether it takes a few positions, such as each row's last."""
        x, axes = call.input, self.rows[call.input].axes
        cuts = tuple(cut._replace(axis=axes.index(cut.axis)) for cut in call["cuts"] if cut.axis in axes)
        fixed = all(bound is None or isinstance(bound, int) for cut in cuts for bound in cut)
        if not cuts or not fixed or 2 * hint(example(node).numel()) > hint(example(x).numel()):
            return False
        self.cuts.append((sizes(shape(x), axes), cuts))
        return True

    def _region(self, scope: Scope, node: Node, read: list[Node]) -> None:
        region = regions.of(node)
        x = region.input.x
        tokens = shape(x)[:-1]
        streams = {self.rows[operand].stream for operand in read} or {scope.origin(x)}
        if not read and (regions.is_head(region) or (self._streams is not None and not streams <= set(self._streams))):
            return
        in_order = (self.rows[x].axes == leading(shape(x), tokens) for x in read)
        others = tree.find(regions.with_rows(region, lambda _: None), Node)
        if len(streams) > 1 or not all(in_order) or set(read) & set(others) or not long(tokens, range(len(tokens))):
            raise refusal(node, "reads rows in another order than the attention does")
        if not regions.routes_by_token(region):
            raise refusal(node, "shares its rows out by their position")
        if not regions.scales_by_token(region):
            raise refusal(node, "has one factor for several rows, as a drop-path does")
        if regions.is_head(region) and region.input.norm and not hint(region.input.norm.eps) > 0:
            raise refusal(node, "has a norm with no eps")
        (self.heads if regions.is_head(region) else self.regions).append((scope, node))
        stream, origin = streams.pop(), None if regions.is_head(region) else node
        results = enumerate(regions.result_axes(node))  # A head's norm runs on all rows, and may shift their zeros.
        self._results[node] = [axes and Rows(stream, axes, origin, zeros=bool(origin) or not i) for i, axes in results]

    def _attention(self, scope: Scope, node: Node, read: list[Node]) -> Rows:
        operands: Any = node.args[:3]
        (mask, name), biases = node.args[3:5], tree.find(node.kwargs["biases"], Node)
        if not mask or name:
            raise refusal(node, "has a mask that does not follow the padding")
        if any(example(x).requires_grad for x in biases) or not set(read) <= {*operands} or set(read) & {*biases}:
            raise refusal(node, "has a bias that is learned, or is computed from the rows")
        grid = sizes(shape(operands[0]), (0, 2))
        for x in operands:
            rows = self.rows.get(x)
            own = rows and rows.stream is self.rows[read[0]].stream and rows.axes == long(shape(x), (0, 2))
            if not own or not same_shape(sizes(shape(x), (0, 2)), grid):
                raise refusal(node, "attends to other tokens than its queries, such as those of a cache")
        self.attentions.append((scope, node))
        return Rows(self.rows[read[0]].stream, long(shape(node), (0, 2)), node, zeros=True)

"""Edits a graph whose regions and attentions are in place, so that they run on the live rows alone."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.attention.form import Form
from coda_inductor.attention.inserted import classify_live
from coda_inductor.attention.masks import PARTS
from coda_inductor.attention.scopes import Scope, walk
from coda_inductor.findings import Refusal
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import describe, example, inherited, is_pure, nodes_in, source
from coda_inductor.graph.replay import Replays
from coda_inductor.graph.spelling import OPAQUE, spell
from coda_inductor.graph.values import dtype, same_shape, shape
from coda_inductor.operands import Dropout
from coda_inductor.padding import codes, inserted, regions
from coda_inductor.padding.axes import long, sizes
from coda_inductor.padding.flow import Flow
from coda_inductor.reparam.algebra.losses import LossTerms
from coda_inductor.reparam.rewrite.returned_logits import Logits, in_live_rows
from coda_inductor.reparam.runtime.layout import Layout

CACHEABLE = (
    *(classify_live, inserted.read_rows, inserted.is_live, inserted.take, inserted.spread, inserted.zeroed),
    inserted.attend_rows,
)


def rewrite(
    module: GraphModule, replays: Replays, logits: list[Logits], *, mixed: bool, same_random: bool
) -> list[Logits]:
    """Gives the exported `logits` anew. Raises a `Refusal`, before any change, unless all regions that can do skip.

    A `mixed` graph is one layer among others that are built differently.
    """
    if mixed:
        raise Refusal(codes.FRAGMENT, "the model has layers of several kinds, and one may read another's padded rows")
    root, modules = Scope(module, Memory(module.graph, replays)), set[GraphModule]()
    nodes = [(scope, node) for scope, node in walk(root, modules) if scope.chain()[-1] is root]
    if not (streams := Flow(nodes).attended):
        raise Refusal(codes.UNKNOWN, "no fused layer feeds a self-attention whose mask depends on an input")
    flow = Flow(nodes, streams)
    if same_random and any(tree.find(regions.of(node), Dropout) for _, node in flow.regions):
        raise Refusal(codes.READ, "`fallback_random` asks for eager's dropout, which draws for the padded rows too")
    if not flow.heads and (private.ends_in_graph_break(module) or private.is_inner_frame()):
        raise Refusal(codes.FRAGMENT, "the compiled function has a graph break, and this part has no loss")
    edit = _Edit(root, flow)
    results: Any = module.graph.output_node().args[0]
    skipped = [results[each.positions[0]] in flow.rows for each in logits]
    edit.apply()
    logits = [in_live_rows(module.graph, x, edit.live) if own else x for x, own in zip(logits, skipped, strict=True)]
    for each in modules:
        each.graph.lint()
        each.recompile()
    return logits


class _Edit:
    def __init__(self, root: Scope, flow: Flow) -> None:
        """Works out what the rows' one classification reads, and may refuse."""
        self.root, self.flow = root, flow
        self._masks = {node: self._mask(scope, node) for scope, node in flow.attentions}
        call, index = next(iter(self._masks.values()))
        self._grid = tuple(call.args[1][2 * index : 2 * index + 2])
        tokens = sizes(shape(flow.attentions[0][1]), (0, 2))
        if not all(same_shape(sizes(shape(node), (0, 2)), tokens) for _, node in flow.attentions):
            raise Refusal(codes.UNKNOWN, "its attentions differ in their batch size or length")
        self._losses = [self._loss(scope, node, tokens) for scope, node in flow.heads]
        self._cuts = [_bounds(own, cuts, tokens) for own, cuts in flow.cuts]
        self._described = {key: key[0].args[0][key[1]] for key in self._masks.values()}
        self._first = min(scope.seen_from(root, node) for scope, node in flow.regions)
        self._early = self._to_move(nodes_in((self._grid, self._losses, list(self._described.values()))))
        self._taken: dict[tuple[Node, Any], Node] = {}

    def _mask(self, scope: Scope, node: Any) -> tuple[Any, int]:
        """The call that classifies an attention's mask, and which of its masks that is."""
        part = scope.origin(node.args[3][0])
        if part.graph is not self.root.module.graph:
            raise Refusal(codes.UNKNOWN, f"the mask at {source(node)} is made inside a checkpointed block")
        return part.args[0], node.args[6]

    def _loss(self, scope: Scope, node: Node, tokens: list[Any]) -> Any:
        head = regions.of(node)
        own = shape(head.input.x)[:-1] if not head.terms.selection else example(node)[0].shape[:-1]
        is_flat = len(own) == 1 or not head.terms.selection
        if scope is not self.root or not (is_flat or same_shape(own, tokens)):
            raise Refusal(codes.READ, f"the rows that the loss at {source(node)} reads cannot be told beforehand")
        return tree.encode((LossTerms(head.terms.terms, (), head.terms.selection), head.labels, is_flat))

    def _to_move(self, needed: Iterable[Node]) -> list[Node]:
        """What must come before the first region, and does not yet."""
        late, pending = set(), list(needed)
        while pending:
            node = pending.pop()
            if node not in late and node >= self._first:
                known = is_pure(node) or (spell(node) is not OPAQUE and describe(node) != "dropout")
                written = any(self.root.memory.writers(x) for x in (node, *node.all_input_nodes))
                if not known or written or node in self.flow.rows or getattr(example(node), "requires_grad", False):
                    where = f"`{describe(node)}` at {source(node)}"
                    raise Refusal(codes.UNKNOWN, f"the mask or the labels need {where}, which cannot run earlier")
                late.add(node)
                pending += node.all_input_nodes
        if writers := [x for node in needed for x in self.root.memory.writers(node) if x >= self._first]:
            raise Refusal(codes.UNKNOWN, f"the mask or the labels are written to at {source(writers[0])}")
        return sorted(late)

    def apply(self) -> None:
        flow = self.flow
        self._classify()
        whole = {node: self._spread(scope, node, layout) for scope, node, layout in self._results()}
        self._original = {new: old for old, new in whole.items()}
        for scope, node in flow.regions:
            region = regions.with_rows(regions.of(node), functools.partial(self._compact, scope, node))
            node.update_arg(0, tree.encode(tree.replace(region, Layout, lambda layout: Layout(None, layout.dtype))))
        for scope, node in flow.attentions:
            self._attend(scope, node)
        for _, node in flow.heads:
            node.update_arg(0, tree.encode(regions.of(node)._replace(live=self.live)))
        self._zero_results()
        old = [x for call, _ in self._described for x in (call, *call.users)]
        for node in reversed([*old, *(x for own in flow.rows for x in (own, whole.get(own)) if x)]):
            if not node.users and node.op != "placeholder" and not private.is_erased(node):
                node.graph.erase_node(node)

    def _classify(self) -> None:
        for node in self._early:
            self._first.prepend(node)
        keyless_read = dict.fromkeys(self._described, False)
        for node, key in self._masks.items():
            form = Form.loads(str(node.kwargs["form"]))
            keyless_read[key] |= (
                not form.zero_without_keys or bool(node.kwargs["biases"]) or math.isfinite(form.fill.value)
            )
        described, like = list(self._described.values()), nodes_in(list(self._described.values()))[0]
        read = _insert(self._first, inserted.read_rows, like, self._grid, self._losses, self._cuts)
        call = _insert(self._first, classify_live, described, read, list(keyless_read.values()))
        count = (PARTS + 1) * len(described)
        *parts, self._index, self._place = (_insert(self._first, operator.getitem, call, i) for i in range(count + 2))
        self._parts = {key: parts[i * (PARTS + 1) : (i + 1) * (PARTS + 1)] for i, key in enumerate(self._described)}
        self.live = _insert(self._first, inserted.is_live, self._place)

    def _results(self) -> list[tuple[Scope, Node, Layout | None]]:
        """Each value that will have only the computed rows, and how the model holds it."""
        found: list[tuple[Scope, Node, Layout | None]] = []
        for scope, node in self.flow.regions:
            layouts: Any = regions.layouts(node)
            found += [(scope, user, layouts[user.args[1]]) for user in node.users]
        for scope, node in self.flow.attentions:
            natural = (*map_arg(self._grid, scope.bring), int(shape(node)[1]), -1)
            found.append((scope, node, Layout(natural, node.kwargs["dtype"], (0, 2, 1, 3))))  # type: ignore[arg-type]
        return found

    def _lists(self, scope: Scope) -> tuple[Node, Node]:
        return scope.bring(self._index), scope.bring(self._place)

    def _spread(self, scope: Scope, node: Node, layout: Layout | None) -> Node:
        whole = _insert(node.next, inserted.spread, node, tree.encode(layout), *self._lists(scope), like=node)
        whole.meta["example_value"] = example(node)
        node.replace_all_uses_with(whole, lambda user: user is not whole)
        return whole

    def _compact(self, scope: Scope, reader: Node, x: Node) -> Node:
        rows = self.flow.rows.get(self._original.get(x, x))
        if rows and rows.origin and dtype(rows.origin) == dtype(x) == rows.origin.kwargs.get("dtype", dtype(x)):
            return rows.origin
        key = x, reader if example(x).requires_grad else None  # Readers may differ in their grad mode.
        if key not in self._taken:
            self._taken[key] = _insert(reader, inserted.take, x, rows.axes if rows else (), *self._lists(scope))
        return self._taken[key]

    def _attend(self, scope: Scope, node: Node) -> None:
        operands: Any = node.args[:3]
        mask = [scope.bring(part) for part in self._parts[self._masks[node]]]
        rows = (map_arg(self._grid, scope.bring), *self._lists(scope))
        heads = [int(shape(x)[1]) for x in operands]
        node.target, node.args = (
            inserted.attend_rows,
            (*(self._compact(scope, node, x) for x in operands), heads, mask, rows),
        )

    def _zero_results(self) -> None:
        output = self.root.module.graph.output_node()
        for node in output.all_input_nodes:
            if (rows := self.flow.rows.get(node)) and not rows.zeros and dtype(node).is_floating_point:
                output.replace_input_with(node, _insert(node.next, inserted.zeroed, node, rows.axes, self._place))


def _bounds(own: list[Any], cuts: Any, tokens: list[Any]) -> list[tuple[Any, ...]]:
    """The cuts of a tensor whose tokens' axes have these `own` sizes, as a slice of the batch and one of the length."""
    axes = long(tokens, (0, 1))
    if not same_shape(own, sizes(tokens, axes)):
        raise Refusal(codes.READ, "the graph picks positions from flattened rows")
    bounds = {axes[cut.axis]: tuple(cut[1:]) for cut in cuts}
    return [bounds.get(axis, (None,)) for axis in (0, 1)]


def _insert(before: Node, target: Callable[..., Any], *args: Any, like: Node | None = None) -> Node:
    """It gets no example, since a size that depends on data would have to be known to Dynamo."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta.update(inherited(like or before))
    return node

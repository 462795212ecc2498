"""Where in a graph each mask is classified, so that all calls that read it share one host sync."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.attention import codes, constants, limits, origin
from coda_inductor.attention.axes import in_heads
from coda_inductor.attention.calls import Call
from coda_inductor.attention.inserted import classify
from coda_inductor.attention.masks import PARTS
from coda_inductor.attention.scopes import Scope
from coda_inductor.attention.structure import Route
from coda_inductor.findings import Refusal
from coda_inductor.graph.nodes import example, run
from coda_inductor.graph.values import equal, same_shape, shape


@dataclass(eq=False)
class Classified:
    """A mask in the innermost scope that makes one of its terms, at one batch size and number of queries."""

    scope: Scope
    terms: Any
    """Its keeps, its biases and its fill."""
    first_reader: Node
    grid: tuple[Any, Any]
    written: bool
    recipe: origin.Recipe | None
    route: Route | None
    """Known already where the mask is a constant."""
    readers: list[tuple[Scope, Call]] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return tree.find(self.terms, Node)


def plain(value: Any) -> Any:
    """Named tuples as plain ones, which a graph's code can spell."""
    return tuple(map(plain, value)) if isinstance(value, tuple) else value


def mask_of(scope: Scope, call: Call, known: list[Classified]) -> Classified:
    """One of the `known` masks, or a new one that is added to them."""
    terms, (batch, _, queries, _) = (call.keeps, call.biases, call.form.fill), call.query.value.shape
    nodes: list[Node] = tree.find(terms, Node)
    # A mask that is written in place may differ at each reader, so each classifies it for itself.
    written = any(scope.around(node).memory.writers(node) for node in nodes)
    home = scope if written else min(map(scope.around, nodes), key=scope.chain().index)
    for mask in known:
        if mask.terms == terms and mask.scope is home and not written and same_shape(mask.grid, (batch, queries)):
            return mask
    shapes = [limits.shape_of(term) for term in (*call.keeps, *call.biases)]
    for size, axis in ((batch, 0), (queries, 2)):
        if all(equal(own[axis], 1) for own in shapes) and _size_node(home, size) is None:
            raise Refusal(codes.SHAPE, f"the mask is broadcast to the size {size}, which is unknown where it is made")
    local = not written and all(scope.around(node) is home for node in nodes)
    recipe = origin.recipe(nodes, home.memory) if local else None
    route, keys = None, shapes[0][3]
    if recipe and not recipe.sizes and isinstance(queries, int) and isinstance(keys, int) and _is_one_keep(call):
        route = constants.route(recipe, queries, keys, negated=call.keeps[0].factor < 0)
    known.append(Classified(home, terms, scope.seen_from(home, call.node), (batch, queries), written, recipe, route))
    return known[-1]


def _is_one_keep(call: Call) -> bool:
    """Whether the mask is one boolean, with its axes as `scaled_dot_product_attention` has them."""
    if call.biases or len(call.keeps) != 1:
        return False
    order, rank = call.keeps[0].axes.order, len(shape(call.keeps[0].node))
    return order == tuple(range(rank - len(order), rank)) and (len(order) == 4 or rank <= 2)


def _size_node(scope: Scope, size: Any) -> Node | int | None:
    if isinstance(size, int):
        return size
    inputs = scope.module.graph.find_nodes(op="placeholder")
    return next((node for node in inputs if type(example(node)) is type(size) and equal(example(node), size)), None)


def insert_all(masks: list[Classified], advises: bool) -> Iterator[tuple[Scope, Call, Any]]:
    """Gives each reader with its arguments for `attend`. `masks` are in the order of their first use."""
    for group in _groups([mask for mask in masks if mask.readers]):
        first, graph = group[0], group[0].scope.module.graph
        described = map_arg([plain((*x.terms, x.route in (None, Route.DENSE))) for x in group], first.scope.bring)
        last = max(*graph.find_nodes(op="placeholder"), *(first.scope.bring(x) for mask in group for x in mask.nodes))
        with graph.inserting_before(first.first_reader if first.written else last.next):
            grids = [size for mask in group for size in _grid(mask)]
            recipes = [(mask.recipe, plain(mask.terms)) for mask in group if mask.recipe is not None]
            name = "-".join(recipe.fingerprint(use) for recipe, use in recipes)
            sizes = [*(size for recipe, _ in recipes for size in recipe.sizes), *grids] if recipes else []
            like = first.scope.bring(first.nodes[0])
            classified = insert(like, classify, described, grids, name, sizes, advises)
            parts = [insert(like, operator.getitem, classified, index) for index in range(PARTS * len(group))]
        for index, mask in enumerate(group):
            for scope, call in mask.readers:
                yield scope, call, (parts[index * PARTS : (index + 1) * PARTS], name, sizes, index)


def _groups(masks: list[Classified]) -> list[list[Classified]]:
    """Masks that can share one sync: all of a group are made before any is read."""
    groups: list[list[Classified]] = []
    for mask in masks:
        group = next((group for group in groups if _can_join(mask, group[0])), None)
        if group is None:
            groups.append(group := [])
        group.append(mask)
    return groups


def _can_join(mask: Classified, first: Classified) -> bool:
    alike = mask.scope is first.scope and (mask.recipe is None) == (first.recipe is None)
    if not alike or mask.written or first.written or example(mask.nodes[0]).device != example(first.nodes[0]).device:
        return False
    return all(node < first.first_reader for node in mask.nodes if node.graph is first.first_reader.graph)


def _grid(mask: Classified) -> list[Node | int]:
    sizes = []
    for size, axis in zip(mask.grid, (0, 2), strict=True):
        if (known := _size_node(mask.scope, size)) is None:
            term = next(x for x in (*mask.terms[0], *mask.terms[1]) if not equal(limits.shape_of(x)[axis], 1))
            node = mask.scope.bring(term.node)
            known = insert(node, "size", insert(node, in_heads, node, *plain(term.axes)), axis)
        sizes.append(known)
    return sizes


def insert(like: Node, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
    """A new node at the graph's insertion point, with the example that its arguments give and `like`'s source line."""
    node = like.graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
    with private.faking(example(like)):
        node.meta.update(example_value=run(node, example), stack_trace=like.meta.get("stack_trace"))
    return node

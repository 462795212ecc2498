"""Rewrite the attention calls of a Dynamo graph, so that they reach PyTorch's fastest kernel for their mask."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from coda_inductor import torch_private as private
from coda_inductor.attention import calls, codes, constants, limits, origin
from coda_inductor.attention.calls import Call
from coda_inductor.attention.inserted import attend, attend_one_query, attend_unmasked, classify, copy_heads
from coda_inductor.attention.ops import PARTS
from coda_inductor.attention.repeats import Heads
from coda_inductor.attention.scopes import Scope, walk
from coda_inductor.attention.structure import Route
from coda_inductor.findings import Declined, Fused, Refusal
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import example, is_pure, source
from coda_inductor.graph.replay import Replays
from coda_inductor.graph.values import equal, same_shape

CACHEABLE = (classify, attend, attend_unmasked, attend_one_query, copy_heads)


@dataclass(eq=False)
class _Mask:
    """A mask in the scope that makes it, at one batch size and number of queries."""

    scope: Scope
    node: Node
    first_reader: Node
    grid: tuple[Any, Any]
    written: bool
    recipe: origin.Recipe | None
    route: Route | None
    """Known already where the mask is a constant."""
    readers: list[tuple[Scope, Call, float]] = field(default_factory=list)


def rewrite(graph_module: GraphModule, *, cudagraphs: bool, replays: Replays | None = None) -> list[Fused | Declined]:
    """Rewrite in place, bodies of higher-order ops included, and give one finding for each attention call."""
    graphs = (module.graph for module in graph_module.modules() if isinstance(module, GraphModule))
    if not any(calls.is_attention(node) for graph in graphs for node in graph.nodes):
        return []
    modules: set[GraphModule] = set()
    nodes = list(walk(Scope(graph_module, Memory(graph_module.graph, replays)), modules))
    pinned = any(private.pins_attention_kernel(node.target) for _, node in nodes)
    pinned = pinned or not torch.backends.cuda.flash_sdp_enabled()
    findings: list[Fused | Declined] = []
    masks: list[_Mask] = []
    replaced: list[tuple[Call, Node]] = []
    for scope, node in nodes:
        if not calls.is_attention(node):
            continue
        call = calls.read(node, scope.memory)
        try:
            limits.check_device(call)
            if call.mask is not None or call.repeats:
                if pinned:
                    raise Refusal(codes.PINNED, "the graph enters `sdpa_kernel`, or flash attention is disabled")
                limits.check(call)
                if new := _rewrite_or_defer(scope, call, masks, cudagraphs):
                    replaced.append((call, new))
            findings.append(Fused("mask", source(node), "torch"))
        except Refusal as refusal:
            findings.append(Declined("mask", source(node), refusal.code, refusal.reason))
    for group in _groups([mask for mask in masks if mask.readers]):
        replaced += _classify_and_attend(group)
    for call, new in replaced:
        call.node.replace_all_uses_with(new)
        call.node.graph.erase_node(call.node)
    for call, _ in replaced:
        for repeat in call.repeats:
            _prune(repeat, keep=(call.key.node, call.value.node))
    if replaced:
        for module in modules:
            module.graph.lint()
            module.recompile()
    return findings


def _rewrite_or_defer(scope: Scope, call: Call, masks: list[_Mask], cudagraphs: bool) -> Node | None:
    """The call's replacement, or None if it has joined the readers of a mask that is classified at run time."""
    scale = limits.scale_of(call)
    if call.mask is None:
        return _replacement(call, attend_unmasked, causal=call.causal, scale=scale)
    if equal(example(call.query).shape[2], 1):
        return _replacement(call, attend_one_query, call.mask, scale=scale)
    mask = _mask_of(scope, call, call.mask, masks)
    if mask.route in (Route.CAUSAL, Route.FULL):
        return _replacement(call, attend_unmasked, causal=mask.route is Route.CAUSAL, scale=scale)
    if mask.route is Route.DENSE:
        raise Refusal(codes.IRREGULAR, f"the mask of shape {tuple(example(call.mask).shape)} has no such structure")
    if cudagraphs and mask.recipe is None and example(call.query).is_cuda:
        raise Refusal(codes.CUDA_GRAPHS, "CUDA graphs are on, and the mask is an input or is made from one")
    mask.readers.append((scope, call, scale))
    return None


def _mask_of(scope: Scope, call: Call, inner: Node, masks: list[_Mask]) -> _Mask:
    home, node, reader = scope.outermost(inner, call.node)
    # A mask that is written in place may differ at each reader, so each classifies it for itself.
    written = bool(scope.memory.writers(inner) or home.memory.writers(node))
    if written:
        home, node, reader = scope, inner, call.node
    batch, _, queries, _ = example(call.query).shape
    for mask in masks:
        if mask.node is node and not written and same_shape(mask.grid, (batch, queries)):
            return mask
    own_batch, _, own_queries, _ = (1, 1, 1, *example(node).shape)[-4:]
    for size, own in ((batch, own_batch), (queries, own_queries)):
        if equal(own, 1) and _size_node(home, size) is None:
            raise Refusal(codes.SHAPE, f"the mask is broadcast to the size {size}, which is unknown where it is made")
    recipe = None if written else origin.recipe(node, home.memory)
    route = None
    if recipe is not None and not recipe.sizes and all(isinstance(size, int) for size in (queries, call.keys)):
        route = constants.route(recipe, queries, call.keys)
    masks.append(_Mask(home, node, reader, (batch, queries), written, recipe, route))
    return masks[-1]


def _size_node(scope: Scope, size: Any) -> Node | int | None:
    if isinstance(size, int):
        return size
    inputs = scope.module.graph.find_nodes(op="placeholder")
    return next((node for node in inputs if type(example(node)) is type(size) and equal(example(node), size)), None)


def _groups(masks: list[_Mask]) -> list[list[_Mask]]:
    """Masks that can share one sync: all of a group are made before any is read. `masks` are in order of first use."""
    groups: list[list[_Mask]] = []
    for mask in masks:
        for group in groups:
            first = group[0]
            alike = mask.scope is first.scope and (mask.recipe is None) == (first.recipe is None)
            if (
                alike
                and not (mask.written or first.written)
                and mask.node < first.first_reader
                and _device(mask) == _device(first)
            ):
                group.append(mask)
                break
        else:
            groups.append([mask])
    return groups


def _device(mask: _Mask) -> Any:
    return example(mask.node).device


def _classify_and_attend(group: list[_Mask]) -> list[tuple[Call, Node]]:
    first = group[0]
    graph = first.scope.module.graph
    last_input = max(graph.find_nodes(op="placeholder"))
    with graph.inserting_before(
        first.first_reader if first.written else max(last_input, *(x.node for x in group)).next
    ):
        grids = [size for mask in group for size in _grid(mask)]
        recipes = [mask.recipe for mask in group if mask.recipe is not None]
        name = "-".join(recipe.fingerprint() for recipe in recipes)
        sizes = [*(size for recipe in recipes for size in recipe.sizes), *grids] if recipes else []
        classified = _insert(first.node, classify, [mask.node for mask in group], grids, name, sizes)
        parts = [_insert(first.node, operator.getitem, classified, index) for index in range(PARTS * len(group))]
    replaced = []
    for index, mask in enumerate(group):
        for scope, call, scale in mask.readers:
            own = map_arg((parts[index * PARTS : (index + 1) * PARTS], name, sizes, index), scope.bring)
            replaced.append((call, _replacement(call, attend, *own, scale=scale, dtype=example(call.node).dtype)))
    return replaced


def _grid(mask: _Mask) -> list[Node | int]:
    sizes = []
    for size, dim in zip(mask.grid, (-4, -2), strict=True):
        known = _size_node(mask.scope, size)
        sizes.append(_insert(mask.node, "size", mask.node, dim) if known is None else known)
    return sizes


def _insert(like: Node, target: Callable[..., Any] | str, *args: Any) -> Node:
    """A new node at the graph's insertion point, with the example that its arguments give and `like`'s source line."""
    values = map_arg(args, example)
    with example(like).fake_mode:
        value = getattr(values[0], target)(*values[1:]) if isinstance(target, str) else target(*values)
    node = like.graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args)
    node.meta.update(example_value=value, stack_trace=like.meta.get("stack_trace"))
    return node


def _replacement(call: Call, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    def heads_first(heads: Heads) -> Node:
        node = _insert(heads.node, "transpose", heads.node, 1, 2) if heads.transposed else heads.node
        return _insert(node, copy_heads, node) if heads.copied else node

    strides = [private.number_hint(stride) for stride in example(call.node).stride()]
    order = tuple(sorted(range(4), key=lambda dim: -strides[dim]))
    with call.node.graph.inserting_before(call.node):
        operands = call.query, heads_first(call.key), heads_first(call.value)
        node = call.node.graph.call_function(function, (*operands, *args), {**kwargs, "order": order})
    node.meta.update(call.node.meta)
    return node


def _prune(node: Node, keep: Sequence[Node]) -> None:
    """Erase a repeat that nothing reads any more, from its last step back to `keep`."""
    while node not in keep and node.all_input_nodes and _is_unread(node):
        before = node.all_input_nodes[0]
        _erase(node)
        node = before


def _is_unread(node: Node) -> bool:
    return is_pure(node) and all(_is_unread(user) for user in node.users)


def _erase(node: Node) -> None:
    while node.users:
        _erase(next(iter(node.users)))
    node.graph.erase_node(node)

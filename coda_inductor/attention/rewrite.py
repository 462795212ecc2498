"""Rewrites each attention of a Dynamo graph, so that it reaches the fastest kernel for its mask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from coda_inductor import torch_private as private
from coda_inductor.attention import calls, classified, codes, limits, spelled, terms
from coda_inductor.attention.axes import USUAL, from_heads, in_heads, laid_out
from coda_inductor.attention.calls import Call
from coda_inductor.attention.classified import Classified, insert, plain
from coda_inductor.attention.inserted import attend, attend_one_query, attend_unmasked, classify, copy_heads
from coda_inductor.attention.kernels import choice, cuda, flash4
from coda_inductor.attention.ops import constant_header
from coda_inductor.attention.repeats import Heads
from coda_inductor.attention.scopes import Scope, walk
from coda_inductor.attention.structure import Route
from coda_inductor.findings import Declined, Fused, Kind, Refusal
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import describe, example, is_pure, source
from coda_inductor.graph.replay import Replays
from coda_inductor.graph.spelling import OPAQUE, spell
from coda_inductor.graph.values import dtype, equal

CACHEABLE = (classify, attend, attend_unmasked, attend_one_query, copy_heads, in_heads, from_heads, laid_out)

_PYTORCH = "pytorch"


class Settings(NamedTuple):
    cudagraphs: bool = False
    same_random: bool = False
    """Whether Inductor is asked to draw the random numbers that eager would."""
    spelled: bool = True
    """Whether the kind ``attention`` is wanted."""
    advises: bool = False
    """Whether to tell of much padding, which an option would skip."""


def rewrite(graph_module: GraphModule, settings: Settings, replays: Replays | None = None) -> list[Fused | Declined]:
    """Rewrite in place, bodies of higher-order ops included, and give one finding for each attention."""
    graphs = (module.graph for module in graph_module.modules() if isinstance(module, GraphModule))
    if not any(calls.is_attention(node) or describe(node) == "softmax" for graph in graphs for node in graph.nodes):
        return []
    modules: set[GraphModule] = set()
    nodes = list(walk(Scope(graph_module, Memory(graph_module.graph, replays)), modules))
    pinned = any(private.pins_attention_kernel(node.target) for _, node in nodes)
    plan = _Plan(settings, pinned or not torch.backends.cuda.flash_sdp_enabled())
    for scope, node in nodes:
        if calls.is_attention(node):
            plan.site("mask", scope, node, [node])
        elif settings.spelled and describe(node) == "softmax" and (path := spelled.path_through(scope.survey, node)):
            plan.site("attention", scope, node, path)
    made = [
        *plan.fixed,
        *((*each[:2], attend, each[2]) for each in classified.insert_all(plan.masks, settings.advises)),
    ]
    replaced = [(scope, call, _replacement(scope, call, function, args)) for scope, call, function, args in made]
    for _, call, new in replaced:
        call.node.replace_all_uses_with(new)
    for scope, call, _ in replaced:
        _erase(call.node, scope.memory, plan.inside)
    for module in modules if replaced else ():
        module.graph.lint()
        module.recompile()
    return plan.findings


class _Plan:
    """What becomes of each attention. Nothing is changed until all are known."""

    def __init__(self, settings: Settings, pinned: bool) -> None:
        self.settings, self.pinned = settings, pinned
        self.findings: list[Fused | Declined] = []
        self.masks: list[Classified] = []
        self.fixed: list[tuple[Scope, Call, Callable[..., Any], Any]] = []
        """The calls whose route is known already."""
        self.inside: set[Node] = set()

    def site(self, kind: Kind, scope: Scope, node: Node, path: list[Node]) -> None:
        call = None
        try:
            limits.check_device(node)
            call = calls.read(node, scope.survey) if kind == "mask" else spelled.read(scope.survey, path)
            if self.pinned:
                raise Refusal(codes.PINNED, "the graph enters `sdpa_kernel`, or flash attention is disabled")
            call = terms.unfolded(call, scope)
            limits.check(call, same_random=self.settings.same_random)
            provider = self._route(scope, call)
            self.inside.update(path)
        except Refusal as refusal:
            if not _is_served(node, call):
                self.findings += refusal.declining((kind, source(node)))
                return
            provider = _PYTORCH
        self.findings.append(Fused(kind, source(node), "torch", provider))

    def _route(self, scope: Scope, call: Call) -> str:
        """Gives the provider."""
        q, form, masked = call.query.value, call.form, bool(call.keeps or call.biases)
        if equal(q.shape[2], 1) and (masked or form.spelled):
            self.fixed.append((scope, call, attend_one_query, (plain(call.keeps),)))
            return _PYTORCH
        mask = classified.mask_of(scope, call, self.masks) if masked else None
        route = mask.route if mask else Route.CAUSAL if call.causal else Route.FULL
        if mask and route is Route.DENSE and not form.spelled:
            raise Refusal(
                codes.IRREGULAR, f"the mask of shape {tuple(limits.shape_of(call.keeps[0]))} has no such structure"
            )
        with private.real_tensors():
            cudnn = cuda.prefers_cudnn(q.device)
        name = "full" if route is Route.FULL else "causal"
        provider = _provider(call, name, cudnn)
        if mask and route not in (Route.CAUSAL, Route.FULL):
            if self.settings.cudagraphs and mask.recipe is None and q.is_cuda:
                raise Refusal(codes.CUDA_GRAPHS, "CUDA graphs are on, and the mask is an input or is made from one")
            mask.readers.append((scope, call))
        elif _needs_our_op(call, provider) or (cudnn and _gets_a_strided_gradient(call.node)):
            self.fixed.append((scope, call, attend, ([], name, [], int(cudnn))))
        elif not _is_served(call.node, call):
            self.fixed.append((scope, call, attend_unmasked, (route is Route.CAUSAL,)))
        return provider


def _is_served(node: Node, call: Call | None) -> bool:
    """Whether PyTorch has a fast kernel for this call as it stands: one of its own, with no mask and no repeat."""
    known = calls.is_attention(node) and example(node).device.type in ("cpu", "cuda") and not torch.version.hip
    return known and calls.arguments(node).get("attn_mask") is None and not (call and call.grouped)


def _needs_our_op(call: Call, provider: str) -> bool:
    q, v = call.query.value, call.value.value
    may_grow = not isinstance(q.numel(), int) and flash4.runs_on(q.device) and not call.form.dropout
    return bool(provider != _PYTORCH or may_grow or call.form.cap or call.sinks or not equal(q.shape[3], v.shape[3]))


def _gets_a_strided_gradient(node: Node) -> bool:
    """Whether it is joined to something else, as in Flux's single blocks. Our op makes that gradient contiguous.

    PyTorch keeps cuDNN's plans under a key that lacks the gradient's strides (pytorch#191576), so calls of one size
    must agree on those.
    """
    readers = [(reader, spell(reader).name) for reader in node.users] if example(node).requires_grad else []
    views = (reader for reader, name in readers if name in ("permute", "reshape", "cast"))
    return any(name in ("cat", "stack") for _, name in readers) or any(map(_gets_a_strided_gradient, views))


def _provider(call: Call, name: str, cudnn: bool) -> str:
    """For a causal or a full mask, at the traced sizes. A bias counts as real if it is learned or differs by head."""
    q, v = (tuple(map(private.number_hint, heads.value.shape)) for heads in (call.query, call.value))
    biased = any(example(x.node).requires_grad or not equal(limits.shape_of(x)[1], 1) for x in call.biases)
    form = call.form._replace(trains=example(call.node).requires_grad)
    scores = constant_header(name, cudnn, q[0], q[2], v[2]).scores
    device = example(call.node).device
    return choice.foreseen(flash4.Sizes(device, q, v, scores, cudnn), form, biased=biased) or _PYTORCH


def _replacement(scope: Scope, call: Call, function: Callable[..., Any], args: Any) -> Node:
    def tensor(each: Any) -> Node:
        node = each.node if each.axes == USUAL else insert(each.node, in_heads, each.node, *plain(each.axes))
        return insert(node, copy_heads, node) if getattr(each, "copied", False) else node

    graph, old = call.node.graph, example(call.node)
    options: dict[str, Any] = {"form": call.form.dumps(), "dtype": call.dtype}
    with graph.inserting_before(call.node):
        if function is not attend_unmasked:
            options |= {"biases": plain(call.biases), "sinks": call.sinks and tensor(call.sinks)}
        operands = [tensor(heads) for heads in (call.query, call.key, call.value)]
        node = graph.call_function(function, *map_arg(((*operands, *args), options), scope.bring))
        node.meta.update(call.node.meta)
        if call.axes != USUAL:
            node.meta["example_value"] = Heads(call.node, call.axes).value
            node = graph.call_function(from_heads, (node, *plain(call.axes)))
            node.meta.update(call.node.meta)
        if call.dtype != dtype(call.node):
            node = graph.call_method("to", (node, dtype(call.node)))
            node.meta.update(call.node.meta)
        if call.axes != USUAL or not _reads_by_token(call.node):
            strides: Any = [private.number_hint(stride) for stride in old.stride()]
            node = graph.call_function(laid_out, (node, tuple(sorted(range(old.dim()), key=lambda x: -strides[x]))))
            node.meta.update(call.node.meta)
    return node


def _reads_by_token(result: Node) -> bool:
    """Whether all readers first bring it to [batch, length, heads, head size] in memory, as the kernels leave it."""
    swaps = [spell(reader) for reader in result.users]
    readers = (reader for swap in result.users for reader in swap.users if spell(reader).name != "metadata")
    swapped = all(swap.name == "permute" and swap["dims"] == (0, 2, 1, 3) for swap in swaps)
    return swapped and all(describe(reader) in ("contiguous", "reshape") for reader in readers)


def _erase(node: Node, memory: Memory, inside: set[Node]) -> None:
    """Removes a replaced node, and what only it has read: the other steps of its attention, a repeat, a mask."""
    if private.is_erased(node) or node not in memory.calls or node.op == "placeholder":
        return
    call = memory.calls[node]
    known = (call is not OPAQUE and not call.in_place and call.name != "dropout") or describe(node) in ("max", "amax")
    if not (known or node in inside or is_pure(node)):
        return
    for reader in [reader for reader in node.users if not reader.users and is_pure(reader)]:
        node.graph.erase_node(reader)
    if not node.users:
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in reversed(operands):
            _erase(operand, memory, inside)

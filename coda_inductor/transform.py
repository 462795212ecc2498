"""The pass: finds the patterns of a Dynamo graph and of the bodies that it calls, and rewrites them in place."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import autograd
from torch.fx import Graph, GraphModule, Node

from coda_inductor.attention import rewrite as attention
from coda_inductor.attention import sharing
from coda_inductor.findings import KINDS, Declined, Fused, Refusal
from coda_inductor.graph import four_bit
from coda_inductor.graph.codes import TRANSFORM
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import CHECKPOINT, TRANSPARENT, bodies_of, describe
from coda_inductor.graph.nodes import source as source_of
from coda_inductor.graph.normal import normalise
from coda_inductor.graph.replay import Replays
from coda_inductor.lowering.choice import Target
from coda_inductor.lowering.run import Launch, kernel_of
from coda_inductor.operators import DEQUANTISE
from coda_inductor.options import Options
from coda_inductor.padding import rewrite as padding
from coda_inductor.patterns.find import find
from coda_inductor.patterns.matches import Matches
from coda_inductor.reparam.codes import SMALL_STEP
from coda_inductor.reparam.rewrite import call, policies
from coda_inductor.reparam.rewrite.apply import Record, rewrite
from coda_inductor.reparam.rewrite.overwrites import Watch
from coda_inductor.reparam.rewrite.returned_logits import Logits, reattaching
from coda_inductor.reparam.rewrite.trial import Trials

CACHEABLE = (*call.CACHEABLE, *attention.CACHEABLE, *padding.CACHEABLE)
"""Every function that the pass puts into a graph."""


@dataclass
class Transformed:
    watch: Watch
    fused: list[Fused] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    regions: dict[str, list[Record]] = field(default_factory=dict)
    """By the path of the body that holds them, which is empty for the graph itself."""
    targets: set[Target] = field(default_factory=set)
    checkpointed: bool = False
    """Whether a region lies in a checkpointed body."""
    unpacks: bool = False
    """Whether it has 4-bit layers."""
    logits: list[Logits] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        records = (record for records in self.regions.values() for record in records)
        return [launch for record in records for launch in record.forward + record.backward]

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """The rewritten graph may have more results than the original. This gives `compiled` the original's."""
        watch, reattached = self.watch, reattaching(self.logits)

        def run(*arguments: Any) -> Any:
            computed = compiled(*arguments)
            results = reattached(arguments, computed)
            watch.start(arguments, computed, results)
            return tuple(results[: watch.results])

        return run if watch.trains else compiled


def transform(
    module: GraphModule,
    options: Options,
    target: Target | None = None,
    *,
    cudagraphs: bool = False,
    same_random: bool = False,
    search: bool = False,
    wrapped: bool = True,
    uniform: bool | None = None,
) -> Transformed:
    """`target` defaults to each site's own device. Raises `KernelUnavailable` if a forced family cannot run there.

    Unless it will be `wrapped`, the graph keeps its results, and all of them their gradients. If it is a layer of a
    stack, `uniform` tells whether the others are built like it.
    """
    skips, asked = "rows" not in options.disable, options.padding == "skip" or options.logits == "lazy"
    trials = Trials(target or options.kernels, search=search, skips=skips, asked=asked, fp8=options.precision == "fp8")
    unfused = options.disable >= set(KINDS) - {"attention", "rows", "experts"}
    for _, body, callers in () if unfused else list(_bodies(module, "", (), set())):
        if set(callers) <= {CHECKPOINT, "invoke_subgraph"} and four_bit.respell(body.graph):
            body.recompile()
    bodies = list(_bodies(module, "", (), set()))
    twice = any(_differentiates_twice(body.graph) for _, body, _ in bodies)
    replays = Replays()
    memories = {} if unfused else _memories([body for _, body, _ in bodies], replays)
    result = Transformed(Watch(module.graph))
    result.unpacks = any(body.graph.find_nodes(op="call_function", target=DEQUANTISE) for _, body, _ in bodies)
    operations = [policies.remember(body, replays) for _, body, _ in bodies]
    for path, body, callers in bodies if memories else ():
        found = find(body.graph, memories[body], options.disable)
        result.declined += () if "bwd_body" in path else found.declined  # A handwritten backward has no sites.
        if opaque := [caller for caller in callers if caller not in TRANSPARENT]:  # they trace past a backward
            result.declined += _refuse(found, f"the site is in the body of {opaque[0]}")
            continue
        if twice:
            result.declined += _refuse(found, "the graph calls `autograd.grad` with `create_graph=True`")
            continue
        root, lazy = wrapped and body is module, options.logits == "lazy"
        done = rewrite(body.graph, found, trials, root=root, lazy=lazy, same_random=same_random)
        result.fused += [site for record in done.records for site in record.sites]
        result.declined += done.declined
        result.logits += done.logits
        result.watch.reread |= done.reread
        result.watch.stand_ins |= {i: logits.positions[0] for logits in done.logits for i in logits.appended}
        if done.records:
            result.regions[path] = done.records
            result.checkpointed |= CHECKPOINT in callers
            body.graph.lint()
            body.recompile()
    if "mask" not in options.disable and not twice:
        advises = options.padding == "exact" and "rows" not in options.disable and bool(result.regions)
        settings = attention.Settings(cudagraphs, same_random, "attention" not in options.disable, advises)
        masks = attention.rewrite(module, settings, replays)
        result.fused += [finding for finding in masks if isinstance(finding, Fused)]
        result.declined += [finding for finding in masks if isinstance(finding, Declined)]
    if result.regions and "rows" not in options.disable:
        facts = {"mixed": uniform is False, "same_random": same_random}
        _rows(module, result, replays, options.padding == "skip", trials.too_small, **facts)
    if uniform is not None:
        sharing.mark(module, replays)
    for (path, body, _), own in zip(bodies, operations, strict=True):
        policies.honour(body, own, {record.name: record.replaced for record in result.regions.get(path, ())})
    result.targets = trials.targets
    return result


def _rows(
    module: GraphModule, result: Transformed, replays: Replays, skips_forward: bool, too_small: bool, **facts: bool
) -> None:
    """A graph whose GEMMs skip rows is one site, at its first region's line."""
    sites = (site for records in result.regions.values() for record in records for site in record.sites)
    source = next((site.source for site in sites), source_of(module.graph.output_node()))
    gemms = [launch for launch in result.launches if launch.has_a_choice]
    skipping = [launch for launch in gemms if launch.program.skips]
    if skips_forward:
        try:
            result.logits = padding.rewrite(module, replays, result.logits, **facts)
            skipping = gemms
        except Refusal as refusal:
            result.declined += refusal.declining(("rows", source))
    narrow = (launch for launch in result.launches if launch.program.is_narrow and launch.program.skips)
    if kernel := kernel_of(skipping or narrow):
        result.fused.append(Fused("rows", source, kernel))
    elif too_small:
        result.declined += Refusal(SMALL_STEP, "the layers' GEMMs are short").declining(("rows", source))


def _memories(bodies: list[GraphModule], replays: Replays) -> dict[GraphModule, Memory]:
    """Normalises each graph. `bodies` come before the graphs that call them."""
    memories: dict[GraphModule, Memory] = {}
    overwritten: dict[GraphModule, list[Node]] = defaultdict(list)
    for module in reversed(bodies):
        memory = memories[module] = normalise(module.graph, replays, overwritten[module])
        module.recompile()
        for node in module.graph.nodes:
            for body in bodies_of(node):
                overwritten[body] += memory.overwritten_in(node, body)
    return memories


def _bodies(
    module: GraphModule, path: str, callers: tuple[str, ...], seen: set[GraphModule]
) -> Iterator[tuple[str, GraphModule, tuple[str, ...]]]:
    """`module` and each body under it, with the names of the higher-order ops around it."""
    seen.add(module)
    for node in module.graph.find_nodes(op="get_attr"):
        body = getattr(module, node.target, None)
        if isinstance(body, GraphModule) and body not in seen:
            users = map(describe, node.users)
            yield from _bodies(body, f"{path}.{node.target}".lstrip("."), (*callers, *users), seen)
    yield path, module, callers


def _differentiates_twice(graph: Graph) -> bool:
    """A region's backward has no derivative of its own, so the second-order terms would be lost."""
    calls = graph.find_nodes(op="call_function", target=autograd.grad)
    return any(node.kwargs.get("create_graph") or any(node.args[4:5]) for node in calls)


def _refuse(found: Matches, reason: str) -> list[Declined]:
    return Refusal(TRANSFORM, reason).declining(*(site for match in found.all for site in match.sites))

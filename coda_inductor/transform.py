"""The pass: finds the patterns of a Dynamo graph and of the bodies that it calls, and rewrites them in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import SymFloat, autograd
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from coda_inductor.attention import rewrite as attention
from coda_inductor.findings import Declined, Fused
from coda_inductor.graphs import describe, example
from coda_inductor.lowering.choice import Target
from coda_inductor.lowering.run import Launch
from coda_inductor.options import Options
from coda_inductor.patterns import codes
from coda_inductor.patterns.find import find
from coda_inductor.patterns.matches import Matches
from coda_inductor.reparam import call, sites
from coda_inductor.reparam.overwrites import Boundary, Watched, watching
from coda_inductor.reparam.returned_logits import Logits, reattaching
from coda_inductor.reparam.rewrite import Record, rewrite
from coda_inductor.reparam.trial import Trials

CACHEABLE = (*call.CACHEABLE, *attention.CACHEABLE)
"""Every function that the pass puts into a graph."""

_CHECKPOINT = "tag_activation_checkpoint"
_TRANSPARENT = (_CHECKPOINT, "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled", "invoke_subgraph")
"""Higher-order ops whose bodies autograd sees as they are. The others would trace past a region's own backward."""


@dataclass
class Transformed:
    fused: list[Fused] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    regions: dict[str, list[Record]] = field(default_factory=dict)
    """By the path of the body that holds them, which is empty for the graph itself."""
    targets: set[Target] = field(default_factory=set)
    checkpointed: bool = False
    """Whether a region lies in a checkpointed body."""
    logits: list[Logits] = field(default_factory=list)
    watched: Watched = field(default_factory=Watched)

    @property
    def launches(self) -> list[Launch]:
        records = (record for records in self.regions.values() for record in records)
        return [launch for record in records for launch in record.forward + record.backward]

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """The rewritten graph may have more results than the original. This gives `compiled` the original's."""
        return reattaching(watching(compiled, self.watched), self.logits)


def transform(
    module: GraphModule,
    options: Options,
    target: Target | None = None,
    *,
    cudagraphs: bool = False,
    search: bool = False,
) -> Transformed:
    """`target` defaults to each site's own device. Raises `KernelUnavailable` if a forced family cannot run there."""
    result, trials = Transformed(), Trials(target or options.kernels, search=search)
    boundary, reread = Boundary.of(module.graph), set()
    bodies = list(_bodies(module, "", (), set()))
    twice = any(_differentiates_twice(body.graph) for _, body, _ in bodies)
    for path, body, callers in bodies:
        read_floats_first(body.graph)
        found = find(body.graph, options.disable)
        result.declined += found.declined
        if opaque := [caller for caller in callers if caller not in _TRANSPARENT]:
            result.declined += _refuse(found, f"the site is in the body of {opaque[0]}")
            continue
        if twice:
            result.declined += _refuse(found, "the graph calls `autograd.grad` with `create_graph=True`")
            continue
        done = rewrite(body.graph, found, trials, root=body is module)
        result.fused += [site for record in done.records for site in record.sites]
        result.declined += done.declined
        result.logits += done.logits
        reread |= done.reread
        if done.records:
            result.regions[path] = done.records
            result.checkpointed |= _CHECKPOINT in callers
            body.graph.lint()
            body.recompile()
    if "mask" not in options.disable and not twice:
        masks = attention.rewrite(module, cudagraphs=cudagraphs)
        result.fused += [finding for finding in masks if isinstance(finding, Fused)]
        result.declined += [finding for finding in masks if isinstance(finding, Declined)]
    result.targets, result.watched = trials.targets, boundary.watched(reread)
    return result


def read_floats_first(graph: Graph) -> None:
    """Under ``dynamic=True`` a Python float arrives in a tensor, and is read just before its first use.

    That is too late for a norm's eps, which the GEMM before the norm needs. Dynamo can also leave a size's placeholder
    in the middle of the graph, where the rest of the pass takes every argument to exist from the start.
    """
    arguments = graph.find_nodes(op="placeholder")
    for node in reversed(arguments):
        if (first := next(iter(graph.nodes))) is not node:
            first.prepend(node)
    for node in graph.find_nodes(op="call_method", target="item"):
        value, given = example(node), node.all_input_nodes[0].op == "placeholder"
        if given and isinstance(value, SymFloat) and not has_free_unbacked_symbols(value):
            arguments[-1].append(node)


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
    kinds = [kind for projection in found.projections for kind in sites.kinds(projection)]
    kinds += [kind for residual in found.residuals for kind in sites.residual_kinds(residual)]
    return [Declined(kind, source, codes.TRANSFORM, reason) for kind, source in kinds]

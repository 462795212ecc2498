"""Has Inductor's workers compile an edited graph's kernels, which would else compile in turn, at their first launch."""

import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor.lowering.choice import start_compiling
from coda_inductor.lowering.peepholes.launches import LAUNCH, call_of
from coda_inductor.lowering.plan import capability_of, extents
from coda_inductor.torch_private import value

_coda = torch.ops.coda


def start_all(graph: Graph) -> None:
    # Layers repeat their launches, so each is read once.
    distinct = {node.args[1:]: node for node in graph.find_nodes(op="call_function", target=LAUNCH)}
    calls = list(map(call_of, distinct.values()))
    for call in calls:
        start_compiling(call.program, call.plan)
    needs = [(call.node, ("program", call.program, call.plan)) for call in calls if call.plan.family == "triton"]
    jobs = [(value(node.all_input_nodes[0]).device, job) for node, job in (*needs, *_plain_jobs(graph))]
    for device, job in dict.fromkeys(jobs):
        if device.type == "cuda":
            build = importlib.import_module("coda_inductor.lowering.triton.ahead").build
            private.in_a_worker(build, private.triton_cache_directory(device.index), capability_of(device), *job)


def _plain_jobs(graph: Graph) -> Iterator[tuple[Node, tuple[Any, ...]]]:
    """The plain kernels' ops, each with what tells its kernels apart. Operands are taken as aligned."""
    for search in graph.find_nodes(op="call_function", target=_coda.nonzero_blocks.default):
        tensors, by_kernel, known = search.args
        if by_kernel:
            scanned = ((x.dtype, *map(private.typical, extents(x)), True) for x in map(value, tensors))
            yield search, ("blocks", tuple(scanned), known is not None)
    for node in graph.find_nodes(op="call_function", target=_coda.sums.default):
        yield node, ("sums", value(node)[0].dtype)
    for node in graph.find_nodes(op="call_function", target=_coda.draws.default):
        yield node, ("draws",)
    for node in graph.find_nodes(op="call_function", target=_coda.unpack.default):
        yield node, ("unpack", value(node).dtype, node.args[3], bool(node.args[5]))
    for node in graph.find_nodes(op="call_function", target=_coda.cast_rows.default):
        x, apart = value(node.all_input_nodes[0]), value(node)[2]
        yield node, ("cast", x.dtype, int(x.shape[1]), int(apart.shape[1]), node.args[2])

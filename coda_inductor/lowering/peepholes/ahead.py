"""Has Inductor's workers compile an edited graph's kernels, which would else compile in turn, at their first launch."""

import importlib
import math
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor.lowering.choice import start_compiling
from coda_inductor.lowering.peepholes.launches import LAUNCH, call_of
from coda_inductor.torch_private import value

_coda = torch.ops.coda


def start_all(graph: Graph) -> None:
    for call in map(call_of, graph.find_nodes(op="call_function", target=LAUNCH)):
        start_compiling(call.program, call.plan)
    jobs = ((value(node.all_input_nodes[0]).device, job) for node in graph.nodes if (job := _job(node)))
    for device, job in dict.fromkeys(jobs):
        if device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(device)
            build = importlib.import_module("coda_inductor.lowering.triton.ahead").build
            private.in_a_worker(build, private.triton_cache_directory(device.index), 10 * major + minor, *job)


def _job(node: Node) -> tuple[Any, ...] | None:
    """Which Triton kernels it needs, and what tells those apart. Operands are taken as aligned."""
    arguments: Any = node.args
    if node.target is LAUNCH and (call := call_of(node)).plan.family == "triton":
        return "program", call.program, call.plan
    if node.target is _coda.sums.default:
        return "sums", value(node)[0].dtype
    if node.target is _coda.nonzero_blocks.default and arguments[1]:
        scanned = ((x.dtype, private.typical(math.prod(x.shape[1:])), True) for x in map(value, arguments[0]))
        return "blocks", tuple(scanned), arguments[2] is not None
    return None

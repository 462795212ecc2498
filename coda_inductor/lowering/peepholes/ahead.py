"""Has Inductor's workers compile an edited graph's kernels, which would else compile in turn, at their first launch."""

import importlib
import math
from typing import Any

import torch
from torch.fx import Graph

from coda_inductor import torch_private as private
from coda_inductor.lowering.choice import family, start_compiling
from coda_inductor.lowering.peepholes.launches import LAUNCH, call_of
from coda_inductor.torch_private import value

_coda = torch.ops.coda


def start_all(graph: Graph) -> None:
    started = set()
    for node in graph.nodes:
        if node.target not in (LAUNCH, _coda.nonzero_blocks.default, _coda.sums.default):
            continue
        if node.target is LAUNCH and (call := call_of(node)).plan.family == "cute":
            start_compiling(call.program, call.plan)
        elif (device := value(node.all_input_nodes[0]).device).type != "cuda" or node.args[1] is False:
            continue  # The second is a search by the reference.
        elif (job := _job(node)) not in started:
            major, minor = torch.cuda.get_device_capability(device)
            private.in_a_worker(_build, private.triton_cache_directory(device.index), 10 * major + minor, *job)
            started.add(job)


def _job(node: Any) -> tuple[Any, ...]:
    """A module of the Triton family, and the arguments that tell its kernels apart. Operands are taken as aligned."""
    if node.target is LAUNCH:
        return "family", *call_of(node)[2:]
    if node.target is _coda.sums.default:
        return "sums", value(node)[0].dtype
    scanned = ((x.dtype, private.typical(math.prod(x.shape[1:])), True) for x in map(value, node.args[0]))
    return "blocks", tuple(scanned), node.args[2] is not None


def _build(directory: str, capability: int, module: str, *arguments: Any) -> None:
    """Leaves them in Triton's cache."""
    import triton

    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = directory
        if module == "family":
            program, plan = arguments
            family(plan.family).binary(program, plan, capability)
            return
        for kernel in importlib.import_module(f"coda_inductor.lowering.triton.{module}").kernels(*arguments):
            kernel.build(capability)

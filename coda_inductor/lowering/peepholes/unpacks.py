"""In a graph that launches our kernels, has one of those unpack each 4-bit weight."""

import math
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.node import map_arg

from coda_inductor.lowering.peepholes.launches import LAUNCH
from coda_inductor.operators import DEQUANTISE
from coda_inductor.torch_private import value

_NESTED = [torch.uint8, torch.float32, torch.float32]


def replace_all(graph: Graph) -> int:
    launches = graph.find_nodes(op="call_function", target=LAUNCH)
    found = graph.find_nodes(op="call_function", target=DEQUANTISE) if launches else []
    taken = [node for node in found if _is_usual(*map_arg(node.args, value))]  # type: ignore[misc]
    for node in taken:
        node.target = torch.ops.coda.unpack.default
    return len(taken)


def _is_usual(packed: Any, shape: Any, scales: Any, block: int, kind: str, nested: Any, dtype: torch.dtype) -> bool:
    dtypes = [x.dtype for x in nested] in ([], _NESTED) and scales.dtype == torch.float32 and dtype.itemsize <= 4
    laid_out = all(x.is_contiguous() and x.device == packed.device for x in (packed, scales, *nested))
    return dtypes and laid_out and math.prod(shape) % 8 == block % 8 == 0

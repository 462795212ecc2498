"""What the backend says through `logging`. It is quiet, but warns once of each set-up that costs the fusions."""

import logging
from collections import Counter
from pathlib import Path

import torch
from torch.fx import GraphModule

from coda_inductor import torch_private as private
from coda_inductor.findings import EPILOGUE_KINDS, Declined
from coda_inductor.graph.codes import RETURNED
from coda_inductor.graph.nodes import describe, example, source
from coda_inductor.options import Options
from coda_inductor.patterns import codes
from coda_inductor.transform import Transformed

log = logging.getLogger("coda_inductor")

_LINEAR = ("linear", "addmm")
_NO_PATTERN = (
    "No norm, residual sum, activation, rotation or loss is in the same graph as they are. If the model has them, a "
    "graph break has probably come between: TORCH_LOGS=graph_breaks shows where"
)
_DDP = (
    "Dynamo cuts this model's graph at the edges of DDP's buckets, and coda cannot fuse across a cut. Use "
    "`coda_inductor.compile(model)`, or keep the graph whole with `torch._dynamo.config.optimize_ddp = False`, under "
    "which gradients are reduced after the backward, not during it."
)
_CACHE = (
    "Dynamo compiles each of these layers apart, because each has its own place in a key-value cache, and past its "
    "limit leaves the rest to eager. Use `coda_inductor.compile(model)`, or pass `use_cache=False`."
)
_CHECKPOINT = (
    "Dynamo could not trace a checkpointed block, because it has a side effect, so coda may not see the layers. Use "
    "`coda_inductor.compile(model)`, or add "
    "`torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True`."
)
_CPU = (
    "On the CPU, coda runs its fusions as plain PyTorch operations with fp32 GEMMs. That is for checking, not for "
    "speed: the kernels need an NVIDIA GPU."
)
_FRAGMENTS = (RETURNED, codes.LOSS_NO_HEAD, codes.LOSS_PATH, codes.NORM_ROWS)
"""What the rest of a model is declined for, where its layers are in a graph of their own."""


class Log:
    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._earlier_breaks = private.checkpoint_breaks()
        self._has_fused = False
        self._cached_layers: set[tuple[str, ...]] = set()
        self._unfused: str | None = None
        """Why a graph fused nothing. It waits until no graph break promises another graph."""

    def graph(self, module: GraphModule, options: Options, transformed: Transformed) -> None:
        log.info("fused %s", dict(Counter(site.kind for site in transformed.fused)) or "nothing")
        for site in dict.fromkeys(transformed.declined):
            log.info("%s: %s declined [%s]: %s", site.source, site.kind, site.code.name, site.reason)
        for kept in dict.fromkeys(site for site in transformed.fused if site.not_fp8):
            assert kept.not_fp8 is not None
            log.info("%s: %s is not in FP8 [%s]: %s", kept.source, kept.kind, kept.not_fp8[0].name, kept.not_fp8[1])
        if private.checkpoint_breaks() > self._earlier_breaks:
            self._warn("checkpoint", _CHECKPOINT)
        if transformed.regions and (layer := _layer_with_a_cache(module)):
            if layer in self._cached_layers:
                self._warn("cache", _CACHE)
            self._cached_layers.add(layer)
        automatic = [target for target in transformed.targets if target.kernels == "auto"]
        if transformed.regions and any(target.capability is None and not target.device for target in automatic):
            self._warn("cpu", _CPU)
        self._has_fused |= bool(transformed.regions)
        if device := next((target.device for target in automatic if target.device), None):
            self._warn("device", f"coda has no kernels for {device}, and leaves the whole model to Inductor.")
        elif _has_linear_layers(module):
            self._linear_layers(module, options, transformed)
        if self._unfused and not self._has_fused and not private.ends_in_graph_break(module):
            self._warn("nothing", f"coda fused nothing into the linear layers. {self._unfused}")

    def _linear_layers(self, module: GraphModule, options: Options, transformed: Transformed) -> None:
        declined = [site for site in transformed.declined if site.kind in EPILOGUE_KINDS]
        if private.is_cut_by_ddp(module):
            self._warn("ddp", _DDP)
        elif transformed.regions or options.disable & EPILOGUE_KINDS:
            return
        elif not self._has_fused:
            self._unfused = self._unfused or _likely_cause(declined)
        elif refused := [site for site in declined if site.code not in _FRAGMENTS]:
            self._warn("nothing", f"One graph fused nothing, unlike an earlier one. {_likely_cause(refused)}")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)


def _layer_with_a_cache(module: GraphModule) -> tuple[str, ...] | None:
    """What tells one such graph from another, if it updates a cache just once."""
    lines = [line for node in module.graph.nodes if Path((line := source(node)).path).name == "cache_utils.py"]
    if not lines or len(set(lines)) < len(lines):
        return None
    values = (example(node) for node in module.graph.find_nodes(op="placeholder"))
    return str(torch.is_grad_enabled()), *(str(getattr(value, "shape", "")) for value in values)


def _has_linear_layers(module: GraphModule) -> bool:
    graphs = (body.graph for body in module.modules() if isinstance(body, GraphModule))
    return any(describe(node) in _LINEAR for graph in graphs for node in graph.nodes)


def _likely_cause(declined: list[Declined]) -> str:
    if not declined:
        return f"{_NO_PATTERN}."
    ((code, _),) = Counter(site.code for site in declined).most_common(1)
    site = next(site for site in declined if site.code == code)
    return f"Most sites were declined as [{code.name}], such as {site.source}, where {site.reason}. {code.remedy}"

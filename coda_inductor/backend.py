"""``torch.compile(model, backend="coda")``: options, then the pass, then Inductor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from coda_inductor import operators
from coda_inductor import torch_private as private
from coda_inductor.attention import live
from coda_inductor.cache_key import cache_key
from coda_inductor.debug import dump, snapshot
from coda_inductor.debug.log import Log
from coda_inductor.graph.four_bit import unpack_again
from coda_inductor.lowering.choice import start_compiling
from coda_inductor.lowering.peepholes import apply as peepholes
from coda_inductor.options import Options, split
from coda_inductor.reparam.rewrite.checkpoints import save_block_outputs
from coda_inductor.reparam.rewrite.saved import separate
from coda_inductor.transform import CACHEABLE, Transformed, transform

_CACHEABLE = "unsafe_marked_cacheable_functions"
_JOINT_PASS = "joint_custom_post_pass"
_PARTITIONER = "custom_partitioner_fn"
_LAST_PASS = "post_grad_custom_post_pass"
_NO_REUSE = {"inplace_buffers": False, "allow_buffer_reuse": False}
"""A nested region may save its own argument. Inductor misses that alias, and would give the buffer to another value."""


class Backend:
    __name__ = "coda"

    def __init__(self) -> None:
        self._log = Log()

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
        uniform: bool | None = None,
    ) -> Callable[..., Any]:
        """For a layer of a stack, `uniform` tells whether the others are built like it."""
        ours, others = split(options)
        if torch.cuda.is_initialized():
            private.use_the_workers_assembler()
        settings = private.inductor_settings(mode, others)
        cudagraphs = private.uses_cuda_graphs(module, settings)
        search = bool(private.inductor_setting("max_autotune", settings))
        saved_alone = private.is_precompiling()

        dumping = ours.dump and (dump.into(ours.dump), snapshot.Snapshot.of(module))
        same_random = bool(private.inductor_setting("fallback_random", settings))
        transformed = transform(
            module,
            ours,
            cudagraphs=cudagraphs,
            same_random=same_random,
            search=search,
            wrapped=not saved_alone,
            uniform=uniform,
        )
        for program, plan, _ in transformed.launches:
            start_compiling(program, plan)
        self._log.graph(module, ours, transformed)
        settings |= _settings_for(transformed, ours, settings, saved_alone)
        if transformed.fused and transformed.watch.trains and private.calls_nested_regions(module):
            settings |= _NO_REUSE
        after = snapshot.code(module) if dumping else ""
        operators.call_directly()
        compiled = private.compile_with_inductor(module, inputs, settings, name)
        if dumping:  # only now, because Inductor may make Dynamo start this graph again
            destination, before = dumping
            destination.add(before, after, transformed)
        private.guard_parameters()
        return private.serialisable(compiled) if saved_alone else transformed.wrap(compiled)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        self._log = Log()
        live.advised.clear()


def _settings_for(transformed: Transformed, options: Options, settings: dict[str, Any], alone: bool) -> dict[str, Any]:
    """What Inductor needs for this graph, on top of the user's own values of the same settings.

    A graph that may run `alone` has no watch on the caller's writes, so it saves copies of what those could reach.
    """
    if not (transformed.fused or transformed.unpacks):
        return {}
    key = cache_key(options, transformed) + "-alone" * alone
    functions = {f"{function.__module__}.{function.__name__}": key for function in CACHEABLE}
    needed = {_CACHEABLE: private.inductor_setting(_CACHEABLE, settings) | functions}
    existing = private.inductor_setting(_PARTITIONER, settings)
    needed[_PARTITIONER] = private.with_partition_pass(existing, functools.partial(separate, copies=alone), key)
    for joint_pass in [save_block_outputs] * transformed.checkpointed + [unpack_again] * transformed.unpacks:
        existing = private.inductor_setting(_JOINT_PASS, settings | needed)
        needed[_JOINT_PASS] = private.with_graph_pass(existing, joint_pass, key)
    if transformed.regions:
        existing = private.inductor_setting(_LAST_PASS, settings)
        needed[_LAST_PASS] = private.with_graph_pass(existing, peepholes.apply, key)
    return needed


private.trace_default_device()
backend = Backend()

"""Every private name of PyTorch that the package uses, so that a new release breaks one file."""

import functools
import inspect
import logging
import multiprocessing
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def cache_directory() -> str:
    """Inductor's cache on disk, which ``TORCHINDUCTOR_CACHE_DIR`` moves."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def triton_cache_directory(device: int) -> str:
    """Triton's cache, once Inductor has loaded a kernel for that device."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    return triton_cache_dir(device)


def use_the_workers_assembler() -> None:
    """Inductor's workers take PyTorch's ptxas, and this process only once it has compiled a kernel for Inductor itself.

    Triton's cache tells the two apart, so a kernel of ours could miss what a worker or an earlier run has left there.
    """
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    _set_triton_ptxas_path()


def in_a_worker(function: Callable[..., None], *arguments: Any) -> Future[None] | None:
    """Calls it in one of Inductor's compiling processes, if there are any."""
    from torch._inductor.async_compile import AsyncCompile, get_compile_threads

    if get_compile_threads() <= 1 or multiprocessing.current_process().daemon:
        return None
    return AsyncCompile.process_pool().submit(function, *arguments)


def add_json_to_mega_cache(path: str, content: object) -> None:
    """Loading the mega-cache writes it to `path`, within Inductor's cache."""
    from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact
    from torch.compiler._cache import CacheArtifactManager

    CacheArtifactManager.record_artifact(AutotuneCacheArtifact.type(), path, content)


def current_raw_stream(device: int) -> int:
    """The current CUDA stream's handle, without the cost of a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


def is_current(device: int) -> bool:
    """Whether a launch would go to the device of that index. The CPU's is negative."""
    return device < 0 or device == torch._C._cuda_getDevice()


def allocator(device: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """For the current GPU, or the CPU if `device` is negative. It takes sizes and strides, and skips the dispatcher."""
    return _ALLOCATORS[device >= 0]


_ALLOCATORS = torch._C._dynamo.guards._empty_strided_cpu, torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

# Attention kernels that give their log-sum-exp, their backwards, and the choice that the public function makes.
attention_choice = torch._fused_sdp_choice
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
efficient_attention_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
flash_attention = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default
cudnn_segments = torch.ops.aten._cudnn_attention_forward.default
cudnn_segments_backward = torch.ops.aten._cudnn_attention_backward.default

masked_index_put = torch.ops.aten._unsafe_masked_index_put_accumulate.default


def cudnn_takes_segments(q: Any, k: Any, v: Any, bounds: Any, most: int, causal: bool, trains: bool) -> bool:
    from torch.nn.attention import varlen

    reasons = getattr(varlen, "_cudnn_rejection_reasons", None)
    return reasons is not None and not reasons(q, k, v, bounds, bounds, most, [-1, causal - 1], needs_backward=trains)


@functools.cache
def _keys_of_a_new_thread() -> list[Any]:
    with ThreadPoolExecutor(1) as pool:
        asked = map(pool.submit, (torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set))
        return [future.result() for future in asked]


@contextmanager
def outside_the_dispatcher(*, grad: bool) -> Iterator[None]:
    """Inside an op, the dispatcher has turned off the layers above it, which autograd and `torch.compile` need."""
    keys = torch._C._ForceDispatchKeyGuard(*_keys_of_a_new_thread())
    with torch.inference_mode(False), keys, torch.set_grad_enabled(grad):
        yield


def compiling_many_variants() -> AbstractContextManager[Any]:
    """For a function that must never run uncompiled, and whose floats are constants."""
    return torch._dynamo.config.patch(recompile_limit=256, specialize_float=True)


def pins_attention_kernel(target: object) -> bool:
    """Whether a node with this target is Dynamo's trace of entering or leaving `sdpa_kernel`."""
    from torch.nn.attention import _sdpa_kernel

    return target is _sdpa_kernel


def value(node: Any) -> Any:
    """The example of a node in one of Inductor's graphs, or a constant itself."""
    return node.meta.get("val") if isinstance(node, torch.fx.Node) else node


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def is_operator(target: object) -> bool:
    """Whether `target` is one of ``torch.ops``, whose name may be anybody's."""
    return isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def is_grouped_product(target: object) -> bool:
    """PyTorch's, or the op that transformers runs where that one does not take the dtype."""
    names = ("aten._grouped_mm", "transformers.grouped_mm_fallback")
    return target is torch._grouped_mm or (is_operator(target) and str(target).removesuffix(".default") in names)


def is_plain_example(value: torch.Tensor) -> bool:
    """Whether Dynamo's example stands for an ordinary strided tensor, outside any ``torch.func`` transform."""
    from torch._subclasses.fake_tensor import FakeTensor

    return type(value) is FakeTensor and value.layout is torch.strided and not value.is_nested


def has_data(value: torch.Tensor) -> bool:
    return type(value) is torch.Tensor and not value.is_meta


def write_count(value: torch.Tensor) -> int:
    """How often `value`, or a view of it, has been written in place."""
    return value._version


def base_of(value: torch.Tensor) -> torch.Tensor | None:
    return value._base


def saved_tensors(node: Any) -> list[Any]:
    """What the backward of a compiled graph has kept, as a hook has packed it if there is one. Nothing is unpacked."""
    checked = [saved.data for saved in getattr(node, "_raw_saved_tensors", ())]
    return [*checked, *getattr(node, "_tensors_no_vc_check", ())]


assert_later = torch._assert_async
"""Takes a truth value and a message. On a GPU it fails on the device, so it needs no sync."""
without_autocast = torch._C._DisableAutocast  # `torch.autocast` raises for a device that lacks it
dispatch_modes = torch._C._len_torch_dispatch_stack

CHECKPOINT_CONTEXTS = "_checkpoint_context_fn"
"""Where in its `meta` a checkpointed body keeps its `context_fn`."""


def is_shown_to_policies(op: Any) -> bool:
    return op not in torch.utils.checkpoint.SAC_IGNORED_OPS


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def keeps_shape_in_place(name: str) -> bool:
    """Whether ATen has an operator of this name that writes elements in place, and no size or stride."""
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    tags = [tag for each in packet.overloads() for tag in getattr(packet, each).tags] if packet else None
    return tags is not None and torch.Tag.inplace_view not in tags and name not in ("requires_grad_", "detach_")


def memories(value: Any) -> tuple[Any, ...]:
    """The storages behind a tensor, a wrapper of tensors, or a tuple of them."""
    if not isinstance(value, torch.Tensor):
        return tuple(x for item in value for x in memories(item)) if isinstance(value, tuple | list) else ()
    if torch._C._functorch.is_functorch_wrapped_tensor(value):
        return memories(torch._C._functorch.get_unwrapped(value))
    if hasattr(value, "__tensor_flatten__"):
        return memories([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    return (value.untyped_storage() if value.layout is torch.strided else id(value),)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """What an operator's schema says it writes. Batch norms and collectives in place write more than they declare."""
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    names = [x.name for x in parameters if (x.alias_info and x.alias_info.is_write) or x.name.startswith("running_")]
    return [given.get(name) for name in names] or list(args[:1] if op._schema.name.endswith("_") else ())


def observing(observer: Callable[[Any, Any, Any, Any], None]) -> AbstractContextManager[Any]:
    """A context that tells `observer` of each operator that runs, its arguments, its keywords and its result."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Observing(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = op(*args, **(kwargs or {}))
            observer(op, args, kwargs or {}, result)
            return result

    return Observing()


def number_hint(value: Any) -> Any:
    """The value that a number had when it was traced, with no guard. None for one that depends on a tensor's data."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value


def typical(size: Any) -> int:
    """The same for a size, with a large number wherever it depends on data."""
    if (hint := number_hint(size)) is not None:
        return hint
    return int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, 2**12)))


def real_tensors() -> AbstractContextManager[Any]:
    """A context in which tensors are real and nothing is traced, even while compiling."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def without_data() -> AbstractContextManager[Any]:
    """A context in which new tensors have a shape, a dtype and a device, but no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def simplified(size: int | torch.SymInt) -> int | str:
    """A size's value if it is fixed, or else its formula. Dynamo leaves exact divisions such as ``s**2 // s`` open."""
    from torch.utils._sympy.functions import FloorDiv

    if isinstance(size, int):
        return size
    formula = size.node.expr.replace(FloorDiv, lambda a, b: a / b if (a / b).is_integer else FloorDiv(a, b))
    return int(formula) if formula.is_Integer else str(formula)


@contextmanager
def faking(like: Any) -> Iterator[None]:
    """A context that runs operations and autograd on Dynamo's examples, such as `like`, and leaves no trace."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo import compiled_autograd
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
    from torch._subclasses.fake_tensor import maybe_get_fake_mode

    mode: Any = maybe_get_fake_mode(like)
    shapes = mode.shape_env
    with (
        mode,
        enable_python_dispatcher(),
        shapes.suppress_guards() if shapes else nullcontext(),
        shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext(),
        compiled_autograd._disable(),
        _disable_saved_tensors_hooks_during_tracing(),
        torch.inference_mode(False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """What ``torch.compile`` makes of its `mode` and `options` for Inductor. It raises for unknown ones."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def inductor_setting(name: str, settings: dict[str, Any]) -> Any:
    """A setting's value in `settings`, or else in Inductor's global configuration."""
    from torch._inductor import config

    return settings[name] if name in settings else operator.attrgetter(name)(config)


def _briefly(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Names an op that Inductor meets for the first time. In torch 2.11 it spells out the arguments, logged or not.

    Each would be spelled with all the launches before it, along every path, which takes exponential time.
    """
    return f"  target: {target}\n  arguments: {[type(x).__name__ for x in (*args, *kwargs.values())]}"


def compile_with_inductor(module: Any, inputs: Sequence[Any], settings: dict[str, Any], name: str | None) -> Any:
    from torch._dynamo.backends.inductor import inductor
    from torch._inductor.exc import OperatorIssue

    OperatorIssue.operator_str = staticmethod(_briefly)  # type: ignore[method-assign]
    return inductor(module, inputs, config_patches=settings, **({"compile_region_name": name} if name else {}))


def uses_cuda_graphs(module: torch.fx.GraphModule, settings: dict[str, Any]) -> bool:
    """By ``override_cudagraphs``, or else by the settings."""
    forced = getattr(module.meta.get("cudagraph_annotation"), "fwd", None)
    return bool(inductor_setting("triton.cudagraphs", settings) if forced is None else forced)


def is_precompiling() -> bool:
    """Whether PyTorch may save AOTAutograd's function, and later run it without what the backend put around it."""
    return bool(torch._functorch.config.bundled_autograd_cache or torch._dynamo.config.caching_precompile)


def serialisable(compiled: Any) -> Any:
    """Inductor's function as ``aot_compile`` wants it, if that is who asks."""
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

    asked = torch._functorch.config.bypass_autograd_cache_key and getattr(compiled, "serialize", None)
    return BundledAOTAutogradSerializableCallable(compiled) if asked else compiled


def with_graph_pass(existing: Any, function: Callable[[torch.fx.Graph], None], identity: str) -> Any:
    """A value for one of Inductor's custom-pass settings, which runs the `existing` one and then `function`."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    earlier = list(existing) if isinstance(existing, list | tuple) else [existing] if existing else []

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            for step in (*earlier, function):
                step(graph)

        def uuid(self) -> Any:  # None keeps the graph out of the cache, as a pass with no identity must
            identities = [step.uuid() if isinstance(step, CustomGraphPass) else None for step in earlier]
            return (*identities, identity) if all(identities) else None

    return Pass()


def with_partition_pass(existing: Any, function: Callable[[torch.fx.Graph, int, Any], None], identity: str) -> Any:
    """A value for Inductor's custom partitioner, which runs the `existing` or the usual one, and then `function`.

    That gets the forward's graph, how many of its results are not saved ones, and the positions of its parameters.
    """
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.custom_graph_pass import CustomPartitionerFn

    class Partitioner(CustomPartitionerFn):
        def __call__(self, gm: Any, joint_inputs: Any, **settings: Any) -> Any:
            forward, backward = (existing or min_cut_rematerialization_partition)(gm, joint_inputs, **settings)
            function(forward.graph, settings["num_fwd_outputs"], settings.get("static_lifetime_input_indices") or ())
            forward.recompile()
            return forward, backward

        def uuid(self) -> Any:
            return (existing.uuid() and (existing.uuid(), identity)) if existing else identity

        def __reduce__(self) -> Any:  # Unlike a pass, it is pickled into the cache's key.
            return (repr, (self.uuid(),)) if self.uuid() else super().__reduce__()

        def __deepcopy__(self, memo: Any) -> Any:
            return self

    return Partitioner()


def stride_order() -> Any:
    """The op that makes Inductor lay a tensor's axes out in the order of the given strides."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order


def trace_default_device() -> None:
    """In torch 2.11, Dynamo overlooks the default device for `arange` and most other factories. Later ones do this."""
    from torch._dynamo.variables.torch import get_overridable_functions
    from torch.utils._device import _device_constructors

    get_overridable_functions().update(_device_constructors())


def guard_parameters() -> None:
    """Makes the guards that Dynamo builds next, which are those of the graph being compiled, look at each parameter.

    Before torch 2.13 they take one for unchanged while its module holds the same object, even once unfrozen or cast.
    """
    from torch._dynamo import config, convert_frame

    if torch.__version__ >= "2.13":
        return
    module: Any = convert_frame
    build = module.CheckFunctionManager

    def once(*args: Any, **kwargs: Any) -> Any:
        module.CheckFunctionManager = build
        with config.patch(skip_tensor_guards_with_matching_dict_tags=False):
            return build(*args, **kwargs)

    module.CheckFunctionManager = once


def calls_nested_regions(module: torch.fx.GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    return any(graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph) for graph in graphs)


def ends_in_graph_break(module: torch.fx.GraphModule) -> bool:
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False))


def is_inner_frame() -> bool:
    """Whether Dynamo is compiling a function that the user's compiled one calls, or resumes in, after a break."""
    frame, called = inspect.currentframe(), False
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        module = frame.f_globals.get("__name__") or ""
        called = module != "torch._dynamo.convert_frame" and (called or not module.startswith("torch."))
        frame = frame.f_back
    return frame is not None and called


def size_from_data(like: Any, least: int) -> Any:
    """A new symbol for a size of an op's result, whatever ``capture_dynamic_output_shape_ops`` says."""
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    size = like.fake_mode.shape_env.create_unbacked_symint()
    _constrain_range_for_size(size, min=least)
    return size


def wrapper_of(kind: Any, like: torch.Tensor, dtype: torch.dtype) -> Any:
    """A contiguous tensor of the subclass `kind` that has no memory."""
    return torch.Tensor._make_wrapper_subclass(kind, like.shape, dtype=dtype, device=like.device)


map_leaves = torch.utils._pytree.tree_map
without_overrides = torch._C.DisableTorchFunctionSubclass


def is_cut_by_ddp(module: torch.fx.GraphModule) -> bool:
    """Whether `module` is one of the pieces into which Dynamo cuts a graph at the edges of DDP's buckets."""
    return getattr(getattr(module, "compile_subgraph_reason", None), "reason", "").startswith("DDPOptimizer")


def checkpoint_breaks() -> int:
    """How often a side effect has kept Dynamo from tracing a checkpointed block, in this process."""
    from torch._dynamo.utils import counters

    found = (item for name in ("graph_break", "unimplemented") for item in counters.get(name, {}).items())
    return sum(count for reason, count in found if "skip_fwd_side_effects_in_bwd_under_checkpoint" in reason)


def call_directly(op: Any, function: Callable[..., Any], *, checked: bool) -> None:
    """Makes Inductor's Python call the module-level `function` in place of `op`, which skips the dispatcher."""
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
    from torch._inductor.virtualized import V

    alias = op.name().replace("::", "_")

    def write(node: Any, _: Any) -> None:
        wrapper = outermost = V.graph.wrapper_code
        while hasattr(outermost, "parent_wrapper"):
            outermost = outermost.parent_wrapper
        outermost.add_import_once(f"from {function.__module__} import {function.__name__} as {alias}")
        node.python_kernel_name = alias
        for result in () if checked else node.outputs:
            result.skip_size_stride_alignment_checks = True
        wrapper.generate_fallback_kernel(node)

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=write)


class _AndWarningOnce(list[Any]):
    """transformers gives loggers that method, and each call of it would break a graph.

    It is not listed, because torch 2.11 writes the list as JSON, and logs an error for a function.
    """

    def __contains__(self, function: object) -> bool:
        return function is getattr(logging.Logger, "warning_once", self) or super().__contains__(function)


def compiling_a_part(*, head: bool = False) -> AbstractContextManager[Any]:
    """Dynamo's settings for one call of a graph that many modules share, and that needs no cut for DDP's overlap."""
    config = torch._dynamo.config
    return config.patch(
        ignore_logging_functions=_AndWarningOnce(config.ignore_logging_functions),
        recompile_limit=max(64, config.recompile_limit),
        optimize_ddp=False,
        capture_dynamic_output_shape_ops=head or config.capture_dynamic_output_shape_ops,  # to pick the labelled rows
        skip_nnmodule_hook_guards=False,
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    )


def tracing_through_checkpoints() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo may still trace it as part of a caller."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def expect_other_sizes(x: torch.Tensor, axes: Sequence[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(x, list(axes))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1

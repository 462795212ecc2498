"""One of two processes that train a Llama together. Each checks its gradients against one process's on both batches."""

import copy
import logging
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from support import LAYER, Traced, assert_same, dumping, fused_in, llama_counts, tiny_llama, without_code
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import coda_inductor
from coda_inductor import torch_private
from coda_inductor.debug.log import Log


class Logged(Traced):
    def __init__(self):
        super().__init__()
        self.log = Log()

    def __call__(self, module, inputs):
        compiled = super().__call__(module, inputs)
        self.log.graph(module, self.options, self.results[-1])
        return compiled


def gradients(model, call, ids):
    call(input_ids=ids, labels=ids).loss.backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}


def ddp(model, backend):
    return torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)


def fsdp(model, backend):
    mesh = dist.init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        layer.compile(backend=backend)
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, backend):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, dist.init_device_mesh("cpu", (2,)), plan)
    return torch.compile(model, backend=backend, fullgraph=True)


def by_layers(wrap, start, share, expected):
    """With `coda_inductor.compile` and checkpointing. Gives what fused, and the order of the backward's events."""
    model, events = copy.deepcopy(start).train(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.model.layers:
        layer.register_full_backward_pre_hook(lambda *_: events.append("layer"))
    no_code = mock.patch.object(torch_private, "compile_with_inductor", without_code)
    with no_code, tempfile.TemporaryDirectory() as dump:
        call = wrap(coda_inductor.compile(model, dump=dump), events)
        for _ in range(2):  # DDP orders its buckets in the first step.
            events.clear()
            model.zero_grad()
            assert_same(gradients(model, call, share), expected, 2e-5)
        return [own for own in fused_in(next(Path(dump).rglob("report.json")).parent) if own], events


def watched_ddp(model, events):
    def reduce(group, bucket):
        events.append("bucket")
        return allreduce_hook(group, bucket)

    wrapped = DistributedDataParallel(model, bucket_cap_mb=1)
    wrapped.register_comm_hook(None, reduce)
    return wrapped


def sharded(model, events):
    mesh = dist.init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def by_hand(ids, share):
    # Gate, up and down each fill one of DDP's buckets.
    start = tiny_llama(num_hidden_layers=1, intermediate_size=8192)
    whole = copy.deepcopy(start)
    expected = gradients(whole, whole, ids)

    def run(wrap, ids=share):
        torch.compiler.reset()
        model, backend = copy.deepcopy(start), Logged()
        assert_same(gradients(model, wrap(model, backend), ids), expected, 2e-5)
        return backend

    assert len(run(ddp).results) > 1
    with torch._dynamo.config.patch(optimize_ddp=False), tempfile.TemporaryDirectory() as dump:
        run(lambda model, _: torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), **dumping(dump)))
        assert fused_in(next(Path(dump).rglob("report.json")).parent) == [llama_counts(1)]
    assert run(fsdp).fused == {"rmsnorm": 2, "residual": 2, "gated": 1, "rope": 1}
    assert run(tensor_parallel, ids).fused == {"rmsnorm": 2, "residual": 1, "rope": 1, "loss": 1}


def layerwise(ids, share):
    start = tiny_llama(intermediate_size=8192, use_cache=True)
    whole = copy.deepcopy(start)
    expected = gradients(whole, whole, ids)
    fused, events = by_layers(watched_ddp, start, share, expected)
    assert fused == [LAYER, {"loss": 1}], fused
    assert "layer" in events[events.index("bucket") :], events
    fused, _ = by_layers(sharded, start, share, expected)
    assert fused == [LAYER, {"loss": 1}], fused


def fp8(ids, share):
    def in_fp8(wrap, ids):
        model, backend = copy.deepcopy(start), Traced(precision="fp8")
        found = gradients(model, wrap(model, backend), ids)
        assert backend.fused == {"rmsnorm": 2, "residual": 2, "gated": 1, "rope": 1}
        assert all(site.fp8 for record in backend.regions for site in record.sites)
        return found

    def layers_alone(model, backend):
        for layer in model.model.layers:
            layer.compile(backend=backend)
        return model

    start = tiny_llama(num_hidden_layers=1)
    found, (first, second) = in_fp8(fsdp, share), (in_fp8(layers_alone, own) for own in ids.chunk(2))
    assert_same(found, {name: (x + second[name]) / 2 for name, x in first.items()}, 2e-5)  # Each rank has its scales.


def main():
    logging.basicConfig()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    ids = torch.randint(96, (4, 9))
    for name in sys.argv[1:]:
        globals()[name](ids, ids.chunk(2)[dist.get_rank()])
        print(f"{name} agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

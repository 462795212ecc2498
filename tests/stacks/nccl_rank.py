"""The only rank of a job over NCCL. It checks DDP's or FSDP2's gradients against those of the plain model."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from stacks.on_gpu import DEVICE, LAYER, LENGTH, ROWS, Watched, assert_as_exact, gradients, small_llama
from support import batch, llama_counts
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def ddp(model, watched, arguments):
    torch._dynamo.config.optimize_ddp = False
    compiled = torch.compile(DistributedDataParallel(model), **watched.settings)
    for _ in range(2):  # DDP rebuilds its buckets after the first step
        found = gradients(model, compiled, arguments)
    watched.assert_fused(llama_counts(1), gemms=2 * 8)
    return found


def fsdp(model, watched, arguments):
    mesh = dist.init_device_mesh(DEVICE, (1,))
    for layer in model.model.layers:
        layer.compile(**watched.settings)
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for _ in range(2):  # the weights are freed and gathered again in between
        found = gradients(model, model, arguments)
    watched.assert_fused(LAYER, gemms=2 * 7)
    return {name: gradient.full_tensor() for name, gradient in found.items()}


def main(setup, folder):
    dist.init_process_group(dist.get_default_backend_for_device(DEVICE))
    torch.manual_seed(0)
    model = small_llama(torch.bfloat16)
    arguments, plain, wide = batch(model, ROWS, LENGTH), copy.deepcopy(model), copy.deepcopy(model).float()
    found = {"ddp": ddp, "fsdp": fsdp}[setup](model, Watched(folder), arguments)
    assert_as_exact(found, gradients(plain, plain, arguments), gradients(wide, wide, arguments))
    print(f"{setup} agrees over {dist.get_backend()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

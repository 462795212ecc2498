"""Takes one gradient through ``backend="coda"`` in several processes at once. Each prints a line of JSON.

The kernels run in Triton's interpreter, so Inductor has no C++ to compile and a cold cache costs seconds.
"""

import argparse
import json
import multiprocessing
import sys
from pathlib import Path

import torch
import torch._inductor.compile_fx  # once, before the fork
import torch.nn.functional as F
from torch._dynamo.utils import counters

from coda_inductor import backend
from coda_inductor.lowering import op


def activation(x, w):
    return F.silu(F.linear(x, w))


def job(start):
    x, w = torch.randn(4, 16), torch.randn(16, 16, requires_grad=True)
    compiled = torch.compile(activation, backend="coda", options={"coda.kernels": "triton"})
    start.wait()
    found, expected = (torch.autograd.grad(f(x, w).sum(), w)[0] for f in (compiled, activation))
    scale = (found.norm() / expected.norm()).item()
    torch.testing.assert_close(found, scale * expected)
    assert sum(kernel.launches for kernel in op.kernels.values()) == 3  # with the weight's gradient
    result = {"scale": round(scale, 4), "warm": bool(counters["aot_autograd"]["autograd_cache_hit"])}
    sys.stdout.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--upgrade", nargs=2, metavar=("FILE", "TEXT"), help="rewrite a file of the imported package")
    options = parser.parse_args()
    if options.upgrade:
        (Path(backend.__file__).parent / options.upgrade[0]).write_text(options.upgrade[1])
    context = multiprocessing.get_context("fork")
    start = context.Barrier(options.processes)
    processes = [context.Process(target=job, args=(start,)) for _ in range(options.processes)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))

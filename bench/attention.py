"""Times every attention kernel that can take each of some problems, on a GPU: ``python -m bench.attention``.

The rules in ``coda_inductor/attention/kernels`` follow from this table. A star marks the kernel that they pick.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from bench.turns import Turns
from coda_inductor.attention import inserted, ops, routes
from coda_inductor.attention.form import Fill, Form
from coda_inductor.attention.kernels import choice, flash4
from coda_inductor.attention.kernels.problem import Kernel, Problem

HEADS = {"64": (32, 8, 64, 64), "128": (32, 8, 128, 128), "256": (8, 4, 256, 256), "192-128": (16, 16, 192, 128)}
"""Heads of queries and of keys, and the head sizes of keys and of values."""
_CALLS = 8


class Case(NamedTuple):
    batch: int
    length: int
    document: int = 0
    window: int = 0
    causal: bool = True
    cap: float = 0.0
    bias: str = ""


CASES = {
    "causal 4 x 4096": Case(4, 4096),
    "causal 8 x 2048": Case(8, 2048),
    "causal 1 x 2048": Case(1, 2048),
    "full 32 x 512": Case(32, 512, causal=False),
    "documents of 512": Case(4, 4096, document=512),
    "documents of 64": Case(4, 4096, document=64),
    "window of 128": Case(4, 4096, window=128),
    "capped 2 x 4096": Case(2, 4096, cap=50.0),
    "ALiBi 2 x 4096": Case(2, 4096, bias="alibi"),
    "ALiBi 8 x 1024": Case(8, 1024, bias="alibi"),
    "ALiBi 16 x 512": Case(16, 512, bias="alibi"),
    "learned bias, full 16 x 512": Case(16, 512, causal=False, bias="learned"),
    "learned bias 4 x 2048": Case(4, 2048, bias="learned"),
}


def problems(case: Case, heads: tuple[int, ...]) -> Iterator[Problem]:
    """By its structure, unless it has a bias, and score by score, if it has a bias or a cap."""
    (count, groups, size, value_size), n = heads, case.length
    query, key = torch.arange(n)[:, None], torch.arange(n)
    keep = ((query >= key) | (not case.causal)) & (query // (case.document or n) == key // (case.document or n))
    keep &= query - key < (case.window or n)
    shapes = {"": [], "alibi": [(1, count, 1, n)], "learned": [(1, count, n, n)]}[case.bias]
    biases, usual = [torch.randn(shape).bfloat16() for shape in shapes], ((0, 1, 2, 3), ())
    terms = [(keep[None, None], usual, 1.0, torch.bool)], [(bias, usual, 1.0, bias.dtype) for bias in biases]
    parts = inserted.classify([(*terms, Fill(), True)], (case.batch, n), "", [], False)
    q, k, v = (torch.randn(case.batch, n, *x).bfloat16() for x in ((count, size), (groups, size), (groups, value_size)))
    form = Form(size**-0.5, case.cap, trains=True, learned=(0,) * (case.bias == "learned"))
    attention = ops.attention_of(q, k, v, torch.zeros(routes.STATE).long(), parts, biases, "", [], 0, form.dumps())
    yield from () if case.bias else [attention.main()]
    yield from [attention.dense()] if case.bias or case.cap else ()


def _milliseconds(call: Callable[[], object]) -> tuple[float, float]:
    """On the GPU, which is kept from waiting for the host, and on the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**8)
    start.record()
    began = time.perf_counter()
    for _ in range(_CALLS):
        call()
    host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / _CALLS, 1e3 * host / _CALLS


def _both_ways(kernel: Kernel, problem: Problem) -> Callable[[], object]:
    grad: Tensor = torch.randn(*problem.q.shape[:3], problem.v.shape[3]).bfloat16()
    return lambda: kernel.backward(problem, grad, *kernel.forward(problem))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--cases", nargs="+", default=[""], metavar="WORD", help="only those with one of these")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "bench.attention needs a CUDA GPU\n")
    turns, rows = Turns(), {}
    for heads in arguments.heads:
        for name in (name for name in CASES if any(word in name for word in arguments.cases)):
            with torch.device("cuda"):
                own = list(problems(CASES[name], HEADS[heads]))
                picked = next(kernel for problem in own for kernel in choice.takers(problem))
                with mock.patch.object(flash4, "gains", lambda sizes, form: flash4.runs_on(sizes.device)):
                    takers = {kernel: problem for problem in own for kernel in choice.takers(problem)}
                calls = {
                    x.name + "*" * (x is picked): _both_ways(x, takers[x]) for x in takers if x.name != "blockwise"
                }
            for call in calls.values():
                call()
            rows[f"{heads} | {name}"] = calls
    with turns.machine():
        print(f"{torch.cuda.get_device_name()}. Forward and backward, in ms on the GPU (and on the host).")
        for name, calls in rows.items():
            times = {kernel: _milliseconds(call) for kernel, call in calls.items()}
            print(name, *(f"{kernel} {gpu:.2f} ({host:.2f})" for kernel, (gpu, host) in times.items()), sep=" | ")


if __name__ == "__main__":
    main()

"""Times GPU kernels side by side."""

import random
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from coda_inductor.epilogue import blocks
from coda_inductor.epilogue.program import ITEMSIZE, Program

Name = TypeVar("Name", bound=Hashable)
Call = Callable[[], object]

_SUSTAINED_MS, _SHORT_MS = (100, 120), (2, 12)
"""How long a burst settles, and how long it is timed."""
_HOST_BOUND_MS = 0.12
_GRAPHED_CALLS = 20


def operands(program: Program, rows: int, device: str = "cuda", depth: int = 0) -> list[Tensor]:
    """Random operands, from a generator of their own. Zeros would draw less power, and so run faster.

    All blocks are live. `depth` is for a program that takes K at run time.
    """
    generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
    tensors = []
    for i, (role, dtype, width, transposed, _) in enumerate(program.operands):
        if role == "blocks":
            count = blocks.count(depth if program.skips == "depth" else rows)
            tensors.append(torch.arange(-1, count, dtype=torch.int32, device=device).remainder(count + 1))
            continue
        width = width or depth
        shape = {"row": (rows,), "column": (width,)}.get(role, (program.heights.get(i, rows), width))
        drawn = torch.bfloat16 if ITEMSIZE[dtype] == 1 else getattr(torch, dtype)
        tensor = torch.empty(shape[:: -1 if transposed else 1], dtype=drawn, device=device)
        if role in ("a", "b"):
            tensor.normal_(std=width**-0.25, generator=generator)
        else:
            tensor.uniform_(0.5, 1.5, generator=generator)
        tensor = tensor.to(getattr(torch, dtype))
        tensors.append(tensor.t() if transposed else tensor)
    return tensors


def error(got: Tensor, want: Tensor) -> float:
    """Relative, over at most 1,024 rows from all over the result."""
    stride = max(1, len(want) // 1024)
    got, want = got[::stride].float(), want[::stride].float()
    return ((got - want).norm() / want.norm()).item()


def interleaved(calls: dict[Name, Call], rounds: int) -> dict[Name, list[float]]:
    """Microseconds per call, in each round. A round runs a burst of each call, in shuffled order.

    The card is limited by power, and takes a while to find the clock that a kernel can sustain. In short bursts every
    kernel would run at the same clock, and one that wastes energy would look as good as one that does not. So a burst
    settles before it is timed. Calls too short for the host to keep up are replayed from CUDA graphs, in short bursts.
    """
    for call in calls.values():
        call()
    each, lengths = 1, _SUSTAINED_MS
    if min(map(_milliseconds, calls.values())) < _HOST_BOUND_MS:
        pool = torch.cuda.graph_pool_handle()
        calls = {name: _graphed(call, pool) for name, call in calls.items()}
        each, lengths = _GRAPHED_CALLS, _SHORT_MS
    repeats = {}
    for name, call in calls.items():
        once = _milliseconds(call)
        repeats[name] = [max(1, round(length / once)) for length in lengths]
    events: dict[Name, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    shuffler = random.Random()  # The clock swings slowly after the load begins, so a fixed order would favour a place.
    first = next(iter(calls))
    _burst(calls[first], 3 * repeats[first][0])  # the card has been idle
    for _ in range(rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            settling, timed = repeats[name]
            _burst(calls[name], settling)
            events[name].append(_burst(calls[name], timed))
    torch.cuda.synchronize()
    return {
        name: [1e3 * start.elapsed_time(end) / repeats[name][1] / each for start, end in pairs]
        for name, pairs in events.items()
    }


def _graphed(call: Call, pool: Any) -> Call:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        for _ in range(_GRAPHED_CALLS):
            call()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def _milliseconds(call: Call) -> float:
    start, end = _burst(call, 2)
    end.synchronize()
    return start.elapsed_time(end) / 2


def _burst(call: Call, repeats: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    return start, end

"""Times GPU kernels side by side."""

import random
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from coda_inductor.lowering.op import Kernel

Name = TypeVar("Name", bound=Hashable)
Call = Callable[[], object]

_HOST_BOUND_MS = 0.2
_GRAPHED_CALLS = 20


def launch(kernel: Kernel, operands: Sequence[Tensor]) -> list[Tensor]:
    outputs = kernel.allocate(operands)
    kernel.fill(operands, outputs)
    return outputs


def error(got: Tensor, want: Tensor) -> float:
    """Relative, over at most 1,024 rows from all over the result."""
    stride = max(1, len(want) // 1024)
    got, want = got[::stride].float(), want[::stride].float()
    return ((got - want).norm() / want.norm()).item()


def interleaved(calls: dict[Name, Call], rounds: int, burst_ms: float) -> dict[Name, list[float]]:
    """Microseconds per call, in each round. A round runs a burst of each call, in shuffled order.

    The card is limited by power, so it stays loaded throughout, after a first round that is not counted. Short calls
    are replayed from CUDA graphs, so that the host's time stays out.
    """
    for call in calls.values():
        call()
    each = 1
    if min(map(_milliseconds, calls.values())) < _HOST_BOUND_MS:
        pool = torch.cuda.graph_pool_handle()
        calls, each = {name: _graphed(call, pool) for name, call in calls.items()}, _GRAPHED_CALLS
    repeats = {name: max(1, round(burst_ms / _milliseconds(call))) for name, call in calls.items()}
    events: dict[Name, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for name in shuffler.sample(list(calls), len(calls)):
            events[name].append(_burst(calls[name], repeats[name]))
    torch.cuda.synchronize()
    return {
        name: [1e3 * start.elapsed_time(end) / repeats[name] / each for start, end in pairs[1:]]
        for name, pairs in events.items()
    }


def _graphed(call: Call, pool: tuple[int, int]) -> Call:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
        graph.capture_begin(pool)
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

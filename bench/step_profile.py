"""Where one step's time goes, kernel by kernel."""

import re
from collections import Counter
from typing import Any
from unittest import mock

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from coda_inductor.measure import Bench, Step

# The first match decides. Inductor names its kernels after the ops around them, so those come first.
_GROUPS = {
    "inductor": re.compile(r"^triton_"),
    "coda": re.compile(r"coda_(gemm|pass)"),
    "attention": re.compile(r"cudnn|flash|fmha|sdpa|attention"),
    "gemm": re.compile(r"nvjet|gemm|gemv|cublas|xmma|splitKreduce|aten::(add|b)?mm", re.IGNORECASE),
    "other": re.compile(""),
}
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|(at::native|std|c10|pytorch_flash)::|kernel_cutlass_|_Int32.*")
_NAME_WIDTH = 84


def kernel_times(bench: Bench, step: Step) -> list[dict[str, Any]]:
    """The kernels of one step (on the CPU, its ops), slowest first. Those that differ by a serial number are one."""
    gpu = bench.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU]) as trace:
        bench.first_step(step)
    times: Counter[tuple[str, str]] = Counter()
    calls: Counter[tuple[str, str]] = Counter()
    for event in trace.events():
        if event.is_user_annotation or (gpu and event.device_type != DeviceType.CUDA):
            continue
        key = next(group for group, pattern in _GROUPS.items() if pattern.search(event.name)), short(event.name)
        times[key] += event.time_range.elapsed_us() if gpu else event.self_cpu_time_total
        calls[key] += 1
    return [{"group": key[0], "name": key[1], "ms": us / 1e3, "calls": calls[key]} for key, us in times.most_common()]


def saved_bytes(bench: Bench, step: Step) -> int:
    """The GPU's memory that the forward of one step leaves taken, when the backward begins."""
    before, taken, backward = torch.cuda.memory_allocated(), [0], torch.Tensor.backward

    def measured(loss: torch.Tensor) -> None:
        taken.append(torch.cuda.memory_allocated() - before)
        backward(loss)

    with mock.patch.object(torch.Tensor, "backward", measured):
        bench.first_step(step)
    return taken[-1]


def short(name: str) -> str:
    name = _NOISE.sub("", name)
    return (re.sub(r"_\d+$", "", name) if name.startswith("triton_") else name)[:_NAME_WIDTH]


def by_group(kernels: list[dict[str, Any]]) -> dict[str, float]:
    return {group: sum(each["ms"] for each in kernels if each["group"] == group) for group in _GROUPS}


def lines(kernels: list[dict[str, Any]], top: int) -> list[str]:
    groups = by_group(kernels)
    summary = ", ".join(f"{group} {ms:.1f}" for group, ms in groups.items() if ms)
    return [
        f"busy {sum(groups.values()):.1f} ms in {sum(each['calls'] for each in kernels)} launches: {summary}",
        *(f"{each['ms']:8.2f} {each['calls']:4} {each['group']:9} {each['name']}" for each in kernels[:top]),
    ]

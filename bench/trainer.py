"""Times whole steps of TRL's `SFTTrainer`, optimizer included: ``python -m bench.trainer``.

Every batch has the lengths of the workload's, and all other settings are TRL's defaults. Each contender has a process,
because Liger patches transformers. They compile at once, and are timed in turn. The exit status is 1 if one
fails, or if one of ours has left a kind unfused.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer

import coda_inductor
from bench import step_run
from bench.turns import VARIABLE, Turns, graph_count
from bench.workloads import QUICK_WORKLOADS, WORKLOADS, Workload

_WARMUP = 3
_SETTINGS: dict[str, dict[str, Any]] = {"inductor": {"torch_compile": True}, "liger": {"use_liger_kernel": True}}
_OURS: dict[str, dict[str, Any]] = {"coda": {}, "coda-skip": {"padding": "skip"}}
_KINDS = {"rmsnorm", "rope", "gated", "residual", "mask", "rows"}


class Result(NamedTuple):
    median_ms: float
    spread_ms: float
    peak_gib: float
    """Of the timed steps."""
    mean_loss: float
    late_graphs: int
    """Compiled while steps were timed."""


class _Clock(TrainerCallback):
    """Takes the machine once the first steps are done."""

    def __init__(self, take: Callable[[], Any], device: torch.device) -> None:
        self._take, self._device = take, device
        self.ends: list[float] = []
        self.graphs = 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == _WARMUP:
            torch.cuda.empty_cache()
            self._take()
            self.graphs = graph_count()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            if state.global_step == _WARMUP:
                torch.cuda.reset_peak_memory_stats()
        if state.global_step > _WARMUP:
            self.ends.append(time.perf_counter())


def _audit(report: Path) -> None:
    graphs = json.loads(report.read_text())["graphs"]
    unfused = _KINDS - {site["kind"] for graph in graphs for site in graph["fused"]}
    refused = {site["code"] for graph in graphs for site in graph["declined"] if site["kind"] == "rows"}
    if unfused or refused:
        raise RuntimeError(f"kinds that did not fuse: {sorted(unfused)}; why rows were not skipped: {sorted(refused)}")


def timed(contender: str, workload: Workload, steps: int, device: torch.device) -> Result:
    step_run.configure(compile_backward_early=False)
    turns, model, inputs = Turns(), workload.build(device), workload.inputs(torch.device("cpu"))
    rows = [ids[real.bool()].tolist() for ids, real in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    words = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, unk_token="pad"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if contender in _OURS:
            coda_inductor.compile(model, dump=directory / "dump", **_OURS[contender])
        clock = _Clock(lambda: stack.enter_context(turns.machine()), device)
        arguments = SFTConfig(
            str(directory),
            max_length=workload.length,
            per_device_train_batch_size=workload.rows,
            max_steps=_WARMUP + 1 + steps,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            **_SETTINGS.get(contender, {}),
        )
        data = Dataset.from_dict({"input_ids": rows})
        trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
        loss = trainer.train().training_loss
        if contender in _OURS:
            _audit(directory / "dump" / "report.json")
    times = [1e3 * (end - start) for start, end in zip(clock.ends, clock.ends[1:], strict=False)]
    peak = torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else 0.0
    return Result(statistics.median(times), max(times) - min(times), peak, loss, graph_count() - clock.graphs)


def main() -> int:
    names, workloads = ["eager", *_SETTINGS, *_OURS], WORKLOADS | QUICK_WORKLOADS
    parser = argparse.ArgumentParser(prog="python -m bench.trainer", description=__doc__)
    parser.add_argument("-c", "--contenders", nargs="+", choices=names, default=names)
    parser.add_argument("-w", "--workload", choices=("chat", "chat-short", "tiny-padded"), default="chat")
    parser.add_argument("--steps", type=int, default=12, help="timed steps of each contender")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        os.environ.setdefault(VARIABLE, directory)
        jobs = {}
        for name in args.contenders:
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            jobs[name] = pool.submit(timed, name, workloads[args.workload], args.steps, device)
            pool.shutdown(wait=False)  # Its process ends with its job, and so gives its turn up.
        results = {name: job.exception() or job.result() for name, job in jobs.items()}
    print(*(f"{name}: {result!r}" for name, result in results.items()), sep="\n")
    return int(any(not isinstance(result, Result) for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())

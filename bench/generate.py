"""Times decoding in ``model.generate`` with a static cache and CUDA graphs: ``python -m bench.generate``.

The exit status is 1 if coda's logits disagree with Inductor's, or if its kernels did not run.
"""

import argparse
import copy
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile
from transformers import CompileConfig, LogitsProcessorList

from bench import step_profile
from bench.contenders import launches
from bench.turns import Turns
from bench.workloads import MODELS, Workload

BACKENDS = ("inductor", "coda")
_PROFILED_TOKENS = 16
_TOLERANCE = 0.05
"""For the logits of one step, in bf16, relative to their norm."""

Hook = Callable[[int, Tensor], None]
"""Called with the number of each new token and its logits, once the GPU has been given all of that step."""


class Decoder:
    """One backend's copy of the modules, around shared parameters."""

    def __init__(self, model: Any, backend: str, prompt: Tensor, tokens: int) -> None:
        self.model = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
        self.prompt, self.tokens = prompt, tokens
        self.settings = CompileConfig(backend=backend, dynamic=False)
        self.settings._compile_all_devices = True

    def generate(self, hook: Hook) -> None:
        def processor(ids: Tensor, logits: Tensor) -> Tensor:
            hook(ids.shape[1] - self.prompt.shape[1], logits)
            return logits

        self.model.generate(
            self.prompt,
            attention_mask=torch.ones_like(self.prompt),
            max_new_tokens=self.tokens,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            use_cache=True,
            cache_implementation="static",
            compile_config=self.settings,
            logits_processor=LogitsProcessorList([processor]),
        )

    def first_compiled_logits(self) -> Tensor:
        """The prefill, which gives token 0, is not compiled. So every backend starts token 1 from the same state."""
        kept = []
        self.generate(lambda token, logits: kept.append(logits.clone()) if token == 1 else None)
        return kept[0]

    def wall_milliseconds(self) -> float:
        """For each token after the first two."""
        times = []

        def note(token: int, logits: Tensor) -> None:
            if token in (1, self.tokens - 1):
                logits[0, 0].item()
                times.append(time.perf_counter())

        self.generate(note)
        return 1e3 * (times[1] - times[0]) / (self.tokens - 2)

    def activity(self) -> dict[str, Any]:
        """What the GPU does for one token, transformers' own sampling included, from the middle of a run."""
        trace, first = profile(activities=[ProfilerActivity.CUDA]), self.tokens // 2

        def switch(token: int, logits: Tensor) -> None:
            if token in (first, first + _PROFILED_TOKENS):
                torch.cuda.synchronize()
                (trace.start if token == first else trace.stop)()

        self.generate(switch)
        events = [e for e in trace.events() if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
        busy = reached = 0.0
        times: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        for event in sorted(events, key=lambda event: event.time_range.start):  # overlaps count once
            added = max(0.0, event.time_range.end - max(reached, event.time_range.start))
            busy, reached = busy + added, max(reached, event.time_range.end)
            times[step_profile.short(event.name)] += added / _PROFILED_TOKENS
            calls[step_profile.short(event.name)] += 1
        kernels = [(name, us, calls[name] / _PROFILED_TOKENS) for name, us in times.most_common()]
        return {
            "busy_ms": busy / _PROFILED_TOKENS / 1e3,
            "launches": len(events) / _PROFILED_TOKENS,
            "kernels": kernels,
        }


def bytes_per_token(model: Any, batch: int, length: int) -> int:
    """Every weight but an embedding of its own, and the whole static cache."""
    c, own_embedding = model.config, not model.config.tie_word_embeddings
    weights = sum(p.numel() for p in model.parameters()) - own_embedding * c.vocab_size * c.hidden_size
    return (
        weights + 2 * c.num_hidden_layers * batch * length * c.num_key_value_heads * c.head_dim
    ) * model.dtype.itemsize


def bandwidth(device: torch.device) -> float:
    """Bytes per second that a large copy reads and writes."""
    source = torch.randn(2**28, device=device)
    target, times = torch.empty_like(source), []
    for _ in range(10):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return 2 * source.nbytes / statistics.median(times)


def measure(args: argparse.Namespace, batch: int, turns: Turns) -> dict[str, Any]:
    gpu = args.device.type == "cuda"
    workload = replace(Workload(args.model, batch, args.prompt, training=False), layers=args.layers)
    torch.compiler.reset()
    with turns.gpu():
        model, prompt = workload.build(args.device), workload.inputs(args.device)["input_ids"]
    decoders = {backend: Decoder(model, backend, prompt, args.tokens) for backend in BACKENDS}
    before, logits = launches(), {}
    for backend, decoder in decoders.items():
        with turns.gpu(once_compiled=True):
            logits[backend] = decoder.first_compiled_logits()
    error = float(torch.dist(*logits.values()) / logits["inductor"].norm())
    problems = [] if error <= _TOLERANCE else [f"the logits differ by {error:.1e}"]
    problems += ["none of coda's kernels ran"] if gpu and not launches() - before else []

    rows: dict[str, dict[str, Any]] = {backend: {"wall_ms": []} for backend in BACKENDS}
    with turns.machine():
        shuffler = random.Random(0)
        for _ in range(args.rounds):
            for backend in shuffler.sample(BACKENDS, len(BACKENDS)):
                rows[backend]["wall_ms"].append(decoders[backend].wall_milliseconds())
        if gpu:
            least_ms = 1e3 * bytes_per_token(model, batch, args.prompt + args.tokens) / bandwidth(args.device)
            for backend, row in rows.items():
                row |= decoders[backend].activity()
                row["bandwidth"] = least_ms / row["busy_ms"]
    return {"batch": batch, "difference": error, "problems": problems, "backends": rows}


def lines(result: dict[str, Any], top: int) -> list[str]:
    found = []
    for backend, row in result["backends"].items():
        wall, spread = statistics.median(row["wall_ms"]), max(row["wall_ms"]) - min(row["wall_ms"])
        text = f"batch {result['batch']:2} {backend:8} wall {wall:.2f} ms (spread {spread:.2f})"
        if "busy_ms" in row:
            text += f", busy {row['busy_ms']:.3f} ms in {row['launches']:.0f} launches"
            text += f", {row['bandwidth']:.0%} of a copy's bandwidth"
        found += [text, *(f"{us:9.1f} µs {calls:5.1f} {name}" for name, us, calls in row.get("kernels", [])[:top])]
    return [*found, f"  logits differ by {result['difference']:.1e}", *(f"  PROBLEM: {p}" for p in result["problems"])]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.generate", description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="Llama-3.2-1B")
    add("--layers", type=int, help="replace the model's number of layers")
    add("--batches", type=int, nargs="+", default=[1, 16, 64])
    add("--prompt", type=int, default=512, help="tokens in each prompt")
    add("--tokens", type=int, default=256, help="new tokens")
    add("--rounds", type=int, default=5)
    add("--profile", type=int, nargs="?", const=15, default=0, metavar="TOP", help="list the slowest kernels")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, metavar="FILE")
    args = parser.parse_args(argv)
    fewest = 2 * _PROFILED_TOKENS + 1 if args.device.type == "cuda" else 3
    if args.tokens < fewest:
        parser.error(f"--tokens must be at least {fewest}")
    turns, results = Turns(), []
    print(f"{args.model}, a prompt of {args.prompt}, {args.tokens} new tokens. Times are for one token.")
    for batch in args.batches:
        results.append(measure(args, batch, turns))
        print(*lines(results[-1], args.profile), sep="\n", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    return int(any(result["problems"] for result in results))


if __name__ == "__main__":
    sys.exit(main())

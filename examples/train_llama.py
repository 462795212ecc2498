"""Trains a small Llama twice, eagerly and with ``backend="coda"``, and compares the two runs."""

import argparse
import copy
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from coda_inductor import measure  # only to compare: the backend itself needs no import

GPU = torch.cuda.is_available()


def small_llama():
    hidden, layers, vocabulary = (2048, 4, 32000) if GPU else (128, 2, 512)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        num_key_value_heads=max(hidden // 256, 1),
        use_cache=False,
    )
    with torch.device("cuda" if GPU else "cpu"):
        return LlamaForCausalLM(config).to(torch.bfloat16 if GPU else torch.float32)


def counting(device):
    """Rows that count upwards from a random start, which a model learns within a few steps."""
    rows, length = (4, 2048) if GPU else (4, 64)
    return ((torch.randint(256, (rows, 1)) + torch.arange(length)) % 256).to(device)


def step(model, ids):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss.detach()


def train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if GPU else 2e-3)
    losses = []
    for ids in batches:
        losses.append(step(model, ids))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).tolist()


def print_sites(report):
    graphs = json.loads(report.read_text())["graphs"]
    fused = Counter((site["kind"], site["kernel"]) for graph in graphs for site in graph["fused"])
    declined = Counter((site["kind"], site["reason"]) for graph in graphs for site in graph["declined"])
    print("\nFused:")
    for (kind, kernel), count in fused.items():
        print(f"  {count:3} x {kind} ({kernel})")
    for (kind, reason), count in declined.items():
        print(f"  {count:3} x {kind} left to Inductor: {reason}")


def print_speed(bench, model, compiled, ids):
    print("\nCompiling with Inductor, to time it too.", flush=True)
    contenders = {"eager": model, "Inductor": torch.compile(model), "coda": compiled}
    timings = bench.interleaved({name: lambda m=m: step(m, ids) for name, m in contenders.items()}, rounds=10)
    ours = timings.pop("coda").median
    print(f"Forward and backward on {torch.cuda.get_device_name()}: {ours:.1f} ms")
    for name, timing in timings.items():
        print(f"  {timing.median / ours:.2f} times as fast as {name} ({timing.median:.1f} ms)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="optimizer steps of each run")
    parser.add_argument("--dump", type=Path, help="keep the graphs, the kernels and a page about them in this folder")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    model = small_llama()
    twin = copy.deepcopy(model)
    batches = [counting(model.device) for _ in range(options.steps)]
    bench = measure.Bench(model)

    print(f"Compiling a Llama of {model.num_parameters() / 1e6:.1f}M parameters for {model.device}.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        dump = options.dump or Path(scratch)
        compiled = torch.compile(model, backend="coda", options={"coda.dump": str(dump)})
        _, ours = bench.first_step(lambda: step(compiled, batches[0]))
        print_sites(dump / "report.json")

        _, eager = bench.first_step(lambda: step(model, batches[0]))
        error = measure.agreement(ours, eager, model.dtype)
        print(f"\nRelative error against eager, in {model.dtype}:")
        print(
            f"  loss {error.value:.1e}, median gradient {error.median_gradient:.1e}, worst {error.worst_gradient:.1e}"
        )

        print("\n  step  eager loss  coda loss")
        for i, (left, right) in enumerate(zip(train(twin, batches), train(compiled, batches), strict=True), 1):
            if i in (1, options.steps) or i % 5 == 0:
                print(f"  {i:4}  {left:10.4f}  {right:9.4f}")

        if GPU:
            print_speed(bench, model, compiled, batches[0])
        else:
            print("\nThere is no GPU here, so PyTorch ran the fused programs, and there is no speed-up to measure.")
    if not error.holds:
        sys.exit(f"The two runs disagree, most of all in {error.worst_parameter}.")


if __name__ == "__main__":
    main()

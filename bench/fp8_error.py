"""FP8's error on real checkpoints, beside that of torchao's rowwise recipe: ``python -m bench.fp8_error``.

Both are emulated on the CPU, with all else in fp32. The exit status is 1 if coda's median gradient has more than 1.1
times torchao's error, or if its perplexity moves by 2%.
"""

import argparse
import copy
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import coda_inductor
from bench.contenders import with_torchao

_MOST_ERROR, _MOST_PERPLEXITY = 1.1, 1.02


def gradients(model: Any, rows: Tensor) -> tuple[float, dict[str, Tensor]]:
    """The perplexity of `rows`, and the gradients of their mean loss, one row at a time."""
    total = 0.0
    for ids in rows[:, None]:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss / len(rows)
        loss.backward()
        total += loss.item()
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return math.exp(total), found


def compare(name: str, count: int, length: int) -> bool:
    tokens = AutoTokenizer.from_pretrained(name)(
        "\n".join(topics.values()), verbose=False, return_tensors="pt"
    ).input_ids
    rows = torch.stack([stretch[:length] for stretch in tokens[0].chunk(count)])
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    perplexity, exact = gradients(model, rows)
    results = {}
    with tempfile.TemporaryDirectory() as dump:
        for contender in ("torchao", "coda"):
            own = copy.deepcopy(model, {id(each): each for each in model.parameters()})
            if contender == "coda":
                coda_inductor.compile(own, precision="fp8", dump=dump, dynamic=False)
            else:
                with_torchao(own, "rowwise", emulate=True)
            moved, found = gradients(own, rows)
            errors = [float(found.pop(key).dist(x) / x.norm()) for key, x in exact.items()]
            results[contender] = statistics.median(errors), moved / perplexity
            cells = f"{statistics.median(errors):.4f} | {max(errors):.3f} | {moved:.3f} | {moved / perplexity - 1:+.2%}"
            print(f"| {name} | {contender} | {cells} |", flush=True)
        graphs = json.loads(Path(dump, "report.json").read_text())["graphs"]
    in_fp8 = {site["kind"] for graph in graphs for site in graph["fused"] if site.get("precision") == "fp8"}
    if not in_fp8 >= {"rope", "residual"} or not in_fp8 & {"gated", "activation"}:
        raise SystemExit(f"{name} has only {sorted(in_fp8)} in FP8")
    error, moved = results["coda"]
    return error <= _MOST_ERROR * results["torchao"][0] and max(moved, 1 / moved) < _MOST_PERPLEXITY


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fp8_error", description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"])
    parser.add_argument("--rows", type=int, default=8, help="from all over the text behind Python's help()")
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    print("| Model | | Median gradient's error | Worst | Perplexity | Against fp32 |\n|---|---|--:|--:|--:|--:|")
    return int(not all([compare(name, args.rows, args.length) for name in args.models]))


if __name__ == "__main__":
    sys.exit(main())

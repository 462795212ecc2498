"""FP8's error on real checkpoints, beside that of torchao's rowwise recipe: ``python -m bench.fp8_error``.

Both are emulated on the CPU, with all else in fp32. ``no outliers`` is coda with every channel in FP8. The exit status
is 1 if coda's median gradient has more than 1.1 times torchao's error, or if its perplexity moves by 2%.
"""

import argparse
import contextlib
import copy
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import coda_inductor
from bench.contenders import with_torchao
from coda_inductor.reparam.runtime import fp8

_MOST_ERROR, _MOST_PERPLEXITY = 1.1, 1.02


def run(model: Any, rows: Tensor) -> tuple[float, Tensor, dict[str, Tensor]]:
    """The perplexity of `rows`, each token's log-probabilities, and the gradients of the mean loss."""
    total, predictions = 0.0, []
    for ids in rows[:, None]:
        output = model(input_ids=ids, labels=ids, use_cache=False)
        predictions.append(output.logits[0].detach().log_softmax(-1))
        (output.loss / len(rows)).backward()
        total += output.loss.item() / len(rows)
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return math.exp(total), torch.cat(predictions), found


@contextlib.contextmanager
def in_fp8(model: Any, contender: str) -> Iterator[Any]:
    """A copy of `model` that shares its parameters."""
    own = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    if contender == "torchao":
        with_torchao(own, "rowwise", emulate=True)
        yield own
        return
    with (
        tempfile.TemporaryDirectory() as dump,
        mock.patch.object(fp8, "_OUTLIERS", fp8._OUTLIERS if contender == "coda" else ()),
        torch._functorch.config.patch(enable_autograd_cache=False),  # Its key is the same with and without outliers.
    ):
        yield coda_inductor.compile(own, precision="fp8", dump=dump, dynamic=False)
        graphs = json.loads(Path(dump, "report.json").read_text())["graphs"]
    kinds = {site["kind"] for graph in graphs for site in graph["fused"] if site.get("precision") == "fp8"}
    if not kinds >= {"rope", "residual"} or not kinds & {"gated", "activation"}:
        raise SystemExit(f"{model.name_or_path} has only {sorted(kinds)} in FP8")


def compare(name: str, count: int, length: int) -> bool:
    tokens = AutoTokenizer.from_pretrained(name)(
        "\n".join(topics.values()), verbose=False, return_tensors="pt"
    ).input_ids
    rows = torch.stack([stretch[:length] for stretch in tokens[0].chunk(count)])
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    perplexity, expected, exact = run(model, rows)
    results = {}
    for contender in ("torchao", "coda", "no outliers"):
        with in_fp8(model, contender) as own:
            moved, predicted, found = run(own, rows)
        errors = [float(found.pop(key).dist(x) / x.norm()) for key, x in exact.items()]
        divergence = F.kl_div(predicted, expected, reduction="batchmean", log_target=True)
        results[contender] = statistics.median(errors), moved / perplexity
        cells = f"{statistics.median(errors):.4f} | {max(errors):.3f} | {moved:.3f} | {moved / perplexity - 1:+.2%}"
        print(f"| {name} | {contender} | {cells} | {divergence:.4f} |", flush=True)
    error, moved = results["coda"]
    return error <= _MOST_ERROR * results["torchao"][0] and max(moved, 1 / moved) < _MOST_PERPLEXITY


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fp8_error", description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"])
    parser.add_argument("--rows", type=int, default=8, help="from all over the text behind Python's help()")
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    print("| Model | | Median gradient's error | Worst | Perplexity | Against fp32 | Divergence, nats |")
    print("|---|---|--:|--:|--:|--:|--:|")
    return int(not all([compare(name, args.rows, args.length) for name in args.models]))


if __name__ == "__main__":
    sys.exit(main())

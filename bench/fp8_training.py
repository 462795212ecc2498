"""Trains a Llama of 100M parameters from two seeds, in FP8 and in bf16: ``python -m bench.fp8_training``.

It predicts the bytes of the Python files in the standard library and in PyTorch, so nothing is downloaded. Parameters
are in fp32, under autocast. The exit status is 1 if FP8's held-out loss is 0.5% from that of bf16 with the same seed.
"""

import argparse
import json
import multiprocessing
import sys
import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, get_cosine_schedule_with_warmup

import coda_inductor

_SEEDS, _PRECISIONS = (0, 1), {"bf16": "model", "fp8": "fp8"}
RUNS = {f"{name}, seed {seed}": (precision, seed) for name, precision in _PRECISIONS.items() for seed in _SEEDS}
_SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 14, "num_attention_heads": 12}
_LENGTH, _ROWS, _HELD_OUT = 1024, 16, 32
"""The tokens of a row, the rows of a batch, and the batches that are never trained on."""
_RATE, _MOST_GAP, _SMOOTHED = 6e-4, 0.005, 25


def batches(steps: int) -> Tensor:
    """The held-out ones come first. No row comes twice."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = [*library.glob("*.py"), *Path(torch.__file__).parent.rglob("*.py")]
    text = torch.frombuffer(bytearray(b"".join(path.read_bytes() for path in sorted(paths))), dtype=torch.uint8)
    rows = text[: len(text) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order[: (_HELD_OUT + steps) * _ROWS]].view(_HELD_OUT + steps, _ROWS, _LENGTH)


def train(precision: str, seed: int, steps: int) -> dict[str, Any]:
    """`seed` gives the first weights. Forced kernels put every layer in FP8, whether or not that is faster."""
    torch.manual_seed(seed)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, use_cache=False, **_SIZES))
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    held_out, trained = batches(steps).cuda().split([_HELD_OUT, steps])

    def loss_of(ids: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=ids.long(), labels=ids.long()).loss

    with tempfile.TemporaryDirectory() as dump:
        kernels = "cute" if torch.cuda.get_device_capability() == (9, 0) else "triton"
        coda_inductor.compile(model, precision=precision, kernels=kernels, dump=dump, dynamic=False)
        losses = []
        for ids in trained:
            (loss := loss_of(ids)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.detach())
        final = torch.stack([loss_of(ids).detach() for ids in held_out]).mean()
        graphs = json.loads(Path(dump, "report.json").read_text())["graphs"]
    sites = [site for graph in graphs for site in graph["fused"] if site["kind"] in ("rope", "gated", "residual")]
    if {site.get("precision", "model") for site in sites} != {precision}:
        raise RuntimeError(f"not every layer ran in the precision {precision!r}")
    return {"losses": torch.stack(losses).tolist(), "held_out": final.item()}


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    figure, (whole, gaps) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    curves = {name: torch.tensor(own["losses"]).unfold(0, _SMOOTHED, 1).mean(1) for name, own in results.items()}
    for name, curve in curves.items():
        steps = torch.arange(len(curve)) + _SMOOTHED
        whole.plot(steps, curve, label=name, linewidth=1)
        gaps.plot(steps, 100 * (curve / next(iter(curves.values())) - 1), linewidth=1)
    whole.set(xlabel="Step", ylabel=f"Loss, mean of {_SMOOTHED} steps")
    gaps.set(xlabel="Step", ylabel=f"% above {next(iter(curves))}")
    whole.legend()
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fp8_training", description=__doc__)
    parser.add_argument("json", type=Path, help="the curves, which are read if it exists and else written")
    parser.add_argument("--plot", type=Path, metavar="PNG")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    if not args.json.exists():
        if not torch.cuda.is_available():
            parser.exit(1, "bench.fp8_training needs a CUDA GPU\n")
        with ProcessPoolExecutor(len(RUNS), multiprocessing.get_context("spawn")) as pool:
            jobs = {name: pool.submit(train, *run, args.steps) for name, run in RUNS.items()}
            args.json.write_text(json.dumps({name: job.result() for name, job in jobs.items()}))
    results = json.loads(args.json.read_text())
    losses = [[results[f"{name}, seed {seed}"]["held_out"] for name in _PRECISIONS] for seed in _SEEDS]
    for seed, (bf16, fp8) in zip(_SEEDS, losses, strict=True):
        print(f"seed {seed}: held-out loss {bf16:.4f} in bf16, and {fp8:.4f} in FP8 ({fp8 / bf16 - 1:+.2%})")
    if args.plot:
        plot(results, args.plot)
    return int(not all(abs(fp8 / bf16 - 1) <= _MOST_GAP for bf16, fp8 in losses))


if __name__ == "__main__":
    sys.exit(main())

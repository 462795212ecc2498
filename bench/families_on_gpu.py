"""Trains a tiny version of 30 model types for one step in bf16 on the GPU: ``python -m bench.families_on_gpu``.

Each goes through the backend, on the fastest family that the card has. The exit status is 1 if one fails, launches no
kernel, or has a median error against fp32 of more than 1.5 times eager's.
"""

import argparse
import copy
import multiprocessing
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.contenders import launches
from bench.tasks import TASKS
from tests.support import dumping, error, fused_in, step

TYPES = {
    "causal": "llama qwen3 gemma2 gemma3_text olmo2 phi phi3 gpt2 gpt_neox gptj falcon cohere granite "
    "deepseek_v3 mixtral gpt_oss",
    "masked": "bert roberta modernbert deberta-v2 distilbert",
    "seq2seq": "t5 bart",
    "image": "vit dinov2 siglip beit",
    "vision-language": "llava",
    "diffusers": "FluxTransformer2DModel DiTTransformer2DModel",
}
_MOST = 1.5
"""Models this small have few gradients, each of which a few roundings decide."""


def compare(name: str, device: str) -> tuple[float, Counter[str], Counter[str]]:
    """Its median error over eager's, its fused sites and its launches."""
    task, family = name.split("/")
    batch = TASKS[task].batch(model := TASKS[task].model(family))

    def run(dtype: torch.dtype, **settings: Any) -> dict[str, Any]:
        def moved(x: Any) -> Any:
            return x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x

        own = copy.deepcopy(model).bfloat16().to(device, dtype)
        call = torch.compile(own, **settings) if settings else own
        # Eager could leave cuDNN a plan for other strides, which PyTorch would use again.
        with nullcontext() if settings else sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return step(own, call=call, **{key: moved(x) for key, x in batch.items()})

    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as dump:
        settings, before = dumping(dump), launches()
        is_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
        settings["options"]["coda.kernels"] = "cute" if is_hopper else "triton"
        exact, eager, found = run(torch.float32), run(torch.bfloat16), run(torch.bfloat16, **settings)
        fused = sum(fused_in(Path(dump)), Counter[str]())
    errors = [(error(found[key], x), error(eager[key], x)) for key, x in exact.items() if x is not None and x.any()]
    return statistics.median(ours / theirs for ours, theirs in errors if theirs), fused, launches() - before


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.families_on_gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only these, as causal/llama")
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--device", default="cuda", help="cpu needs TRITON_INTERPRET=1")
    args = parser.parse_args()
    names, failed = args.names or [f"{task}/{one}" for task, own in TYPES.items() for one in own.split()], 0
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, job in [(name, pool.submit(compare, name, args.device)) for name in names]:
            if problem := job.exception():
                print(name, "FAILS:", repr(problem)[:300], flush=True)
                failed += 1
                continue
            ratio, fused, launched = job.result()
            failed += not (ratio <= _MOST and launched)
            print(name, f"{ratio:.2f} times eager's error", dict(fused), dict(launched), flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

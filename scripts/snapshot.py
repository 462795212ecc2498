"""Writes the graphs and kernels of a corpus of models into a folder. It needs the tests' environment, and no GPU.

A change that is meant to alter no generated code is proved by an empty difference:

    python scripts/snapshot.py /tmp/before     # on the commit before it
    python scripts/snapshot.py /tmp/after
    diff -r /tmp/before /tmp/after
"""

import argparse
import contextlib
import functools
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import peft  # noqa: E402
import torch  # noqa: E402
from patterns.cases import CASES  # noqa: E402
from support import Traced, traced_only  # noqa: E402
from torch.fx import GraphModule, Node  # noqa: E402

from bench.tiny_models import tiny_model  # noqa: E402
from coda_inductor.lowering.choice import Target, family  # noqa: E402

REFERENCE = Target("reference", None)
TARGETS = {"reference": REFERENCE, "sm_80": Target("auto", 80), "sm_90": Target("auto", 90)}


def _model(name: str, dtype: torch.dtype = torch.bfloat16, **config: Any) -> Any:
    model = tiny_model(name, **config).to(dtype)
    model.loss_type = "ForCausalLM"
    return model


def _adapted(dropout: float = 0.0, **config: Any) -> Any:
    targets = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "lm_head"]
    settings = peft.LoraConfig(r=4, lora_alpha=12, lora_dropout=dropout, target_modules=targets)
    return peft.get_peft_model(_model("llama", **config), settings).train()


def _checkpointed() -> Any:
    model = _model("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


_plain = contextlib.nullcontext
_llama = functools.partial(_model, "llama")
MODELS: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
    **{name: (functools.partial(_model, name), _plain) for name in ("llama", "gpt2", "gemma2", "olmo2", "gpt_neox")},
    "lora": (_adapted, _plain),
    "lora-dropout": (functools.partial(_adapted, 0.1), _plain),
    "lora-chunks": (functools.partial(_adapted, vocab_size=20_000, num_hidden_layers=1), _plain),
    "chunks": (functools.partial(_llama, vocab_size=20_000, num_hidden_layers=1), _plain),
    "autocast": (functools.partial(_llama, torch.float32), lambda: torch.autocast("cpu", torch.bfloat16)),
    "checkpointing": (_checkpointed, _plain),
    "dynamic": (_llama, lambda: torch._dynamo.config.patch(assume_static_by_default=False)),
    "inference": (_llama, torch.no_grad),
}


def _trace_model(name: str, target: Target) -> Traced:
    make, context = MODELS[name]
    model, ids = make(), torch.ones(3, 40, dtype=torch.int64)
    with context():
        return traced_only(model, target, input_ids=ids, labels=ids.clone(), use_cache=False)


def _trace_case(name: str) -> Traced:
    return traced_only(CASES[name].function, REFERENCE, CASES[name].tensors())


def corpus() -> Iterator[tuple[str, Callable[[], Traced]]]:
    yield from ((f"case-{name}", functools.partial(_trace_case, name)) for name in CASES)
    for name in MODELS:
        for label, target in TARGETS.items():
            yield f"{name}-{label}", functools.partial(_trace_model, name, target)


def _line(node: Node) -> str:
    """A region is reduced to the nodes that it reads, so that its records may be renamed."""
    if getattr(node.target, "__name__", "") in ("coda_region", "coda_table"):
        return f"{node.name}: {', '.join(each.name for each in node.all_input_nodes)}"
    return re.sub(r" at 0x[0-9a-f]+", "", node.format_node() or "")


def _listing(modules: list[GraphModule]) -> str:
    graphs = (body.graph for module in modules for body in module.modules() if isinstance(body, GraphModule))
    return "\n".join(_line(node) for graph in graphs for node in graph.nodes) + "\n"


def write(folder: Path, name: str, backend: Traced) -> None:
    findings = [
        f"{site.kind} {site.source} {getattr(site, 'kernel', None) or site.reason}\n"
        for result in backend.results
        for site in (*result.fused, *result.declined)
    ]
    (folder / f"{name}.findings").write_text("".join(findings))
    for suffix, modules in (("graph", backend.graphs), ("forward", backend.forwards), ("backward", backend.backwards)):
        (folder / f"{name}.{suffix}").write_text(_listing(modules))
    for program, plan, _ in (launch for result in backend.results for launch in result.launches if launch.plan):
        file = folder / f"kernel-{hashlib.sha256((program.dumps() + plan.dumps()).encode()).hexdigest()[:16]}"
        if not file.exists():
            file.write_text(family(plan.family).source(program, plan)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX", help="of names such as case-norms.written_out")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name, trace in corpus():
            if re.search(arguments.only, name):
                torch.compiler.reset()
                torch.manual_seed(0)
                write(arguments.folder, name, trace())


if __name__ == "__main__":
    main()

"""Trains a tiny version of every causal language model in transformers for one step: ``python -m bench.families``.

It compares the loss, the logits and every gradient with eager's, and writes what fused into docs/models.md. The pass
and AOTAutograd run as they do under the backend. One model in ten also goes through the backend itself, with Inductor's
code. The exit status is 1 if a model that works without the pass fails or disagrees with it.
"""

import argparse
import contextlib
import copy
import json
import logging
import multiprocessing
import os
import warnings
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch.fx import GraphModule
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bench.tiny_models import LAYERS, tiny_batch, tiny_model
from tests.support import Traced, step

KINDS = ("rmsnorm", "layernorm", "rope", "gated", "activation", "experts", "residual", "loss")
TOLERANCE = 1e-4
_PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_INTRODUCTION = f"""# Models

`python -m bench.families` writes this page. It builds a version with {LAYERS} layers of each causal language model in
transformers, with norm weights away from one and biases away from zero, and runs one training step in fp32 on the CPU:
in eager, and through the pass and AOTAutograd with the epilogues' PyTorch reading. One model in ten also goes through
Inductor. Outputs are read after the backward. No GPU kernel runs, and the kernels can
decline a site for reasons of their own.

The numbers count fused sites. Several graphs mean graph breaks, and a graph that several layers share counts once.
[patterns.md](patterns.md) explains the codes.
"""


@dataclass
class Outcome:
    status: Literal["agrees", "not run", "fails"]
    note: str = ""
    fused: dict[str, int] = field(default_factory=dict)
    declined: list[str] = field(default_factory=list)
    graphs: int = 0
    error: float = 0.0


class _Reshaping(Traced):
    """Inductor turns views into reshapes. Some models need that, where a real tensor's strides are not the traced."""

    @staticmethod
    def _keeping(kept: list[GraphModule]) -> Any:
        def keep(module: GraphModule, inputs: Any) -> Any:
            for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
                node.target = torch.ops.aten.reshape.default
            module.recompile()
            return Traced._keeping(kept)(module, inputs)

        return keep


def worst_error(found: dict[str, Any], expected: dict[str, Any]) -> tuple[float, str]:
    """The largest relative error, and where. A gradient that is only rounding is measured against the others."""
    gradients = [value.norm() for name, value in expected.items() if name.startswith("d ") and value is not None]
    floor = 1e-3 * torch.stack(gradients).square().mean().sqrt()
    errors = []
    for name, reference in expected.items():
        value, reference = (torch.zeros(()) if x is None else x.detach() for x in (found[name], reference))
        error = (value - reference).norm() / reference.norm().clamp_min(floor)
        errors.append((error.nan_to_num(torch.inf).item(), name))
    return max(errors)


def compare(family: str, *, inductor: bool = False, **overrides: Any) -> Outcome:
    try:
        model = tiny_model(family, **overrides)
        expected = step(model, **tiny_batch())
    except Exception as problem:
        return Outcome("not run", f"no tiny version: {type(problem).__name__}")
    outcome = _compiled(model, expected, _Reshaping())
    if outcome.status == "fails":
        without = _compiled(model, expected, _Reshaping(disable=",".join((*KINDS, "mask"))))
        if without.status == "fails":
            return Outcome("not run", f"also without the pass: {without.note.partition(':')[0]}")
    elif (
        inductor and (problem := _problem(model, expected, "coda")[0]) and not _problem(model, expected, "inductor")[0]
    ):
        return Outcome("fails", f"with Inductor's code: {problem}")
    return outcome


def _problem(model: torch.nn.Module, expected: dict[str, Any], backend: Traced | str) -> tuple[str, float]:
    torch.compiler.reset()
    try:
        found = step(model, call=torch.compile(model, backend=backend), **tiny_batch())
    except Exception as problem:
        return f"{type(problem).__name__}: {' '.join(str(problem).split())[:300]}", 0.0
    error, where = worst_error(found, expected)
    if error > TOLERANCE:  # Some tiny models amplify fp32's rounding that much, in eager too.
        exact = step(copy.deepcopy(model).double(), **tiny_batch()) if error < 10 * TOLERANCE else expected
        if worst_error(found, exact)[0] > worst_error(expected, exact)[0]:
            return f"differs from eager: by {error:.1e} in {where}", error
    return "", error


def _compiled(model: torch.nn.Module, expected: dict[str, Any], backend: Traced) -> Outcome:
    problem, error = _problem(model, expected, backend)
    if problem:
        return Outcome("fails", problem)
    codes = sorted({code for _, code in backend.declined})
    return Outcome("agrees", "", backend.fused, codes, len(backend.graphs), error)


def _serve(pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError):  # the sweep is over
        while True:
            family = pipe.recv()
            pipe.send(compare(family, inductor=zlib.crc32(family.encode()) % 10 == 0))


class Worker:
    """A process that compares models. A new one takes over if a model hangs or crashes it."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def compare(self, family: str, seconds: float) -> Outcome:
        self._pipe.send(family)
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            outcome = Outcome("not run", f"takes over {seconds:g} s")
        except (EOFError, ConnectionError):
            outcome = Outcome("fails", "the process died")
        self._process.kill()
        self._start()
        return outcome


def page(outcomes: dict[str, Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes.values())
    agreeing = {family: outcome for family, outcome in outcomes.items() if outcome.status == "agrees"}
    versions = f"torch {torch.__version__} and transformers {transformers.__version__}"
    lines = [
        _INTRODUCTION,
        f"With {versions}, {counts['agrees']} of {len(outcomes)} families agree with eager to {TOLERANCE:g} in the",
        "loss, the logits and every gradient, or are nearer to fp64 than eager is.",
        f"{counts['fails']} fail, and {counts['not run']} could not be run.",
        "",
        f"| Family | {' | '.join(KINDS)} | Graphs | Declined |",
        f"|---|{'--:|' * (len(KINDS) + 1)}---|",
    ]
    for family, outcome in agreeing.items():
        sites = " | ".join(str(outcome.fused.get(kind, "")) for kind in KINDS)
        lines.append(f"| {family} | {sites} | {outcome.graphs} | {', '.join(f'`{c}`' for c in outcome.declined)} |")
    for status, title in (("fails", "Failures"), ("not run", "Not run")):
        if counts[status]:
            lines += ["", f"## {title}", "", "| Family | Why |", "|---|---|"]
            lines += [f"| {name} | {o.note.replace('|', '/')} |" for name, o in outcomes.items() if o.status == status]
    return "\n".join(lines) + "\n"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.families", description=__doc__)
    parser.add_argument("families", nargs="*", help="run only these, and write no page")
    parser.add_argument("--seconds", type=float, default=180, help="the time limit for each model")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="keep each result here, and skip those that exist")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.families) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal language model named {', '.join(sorted(unknown))}")
    # On torch 2.11, Inductor's vector code for Mamba's backward writes past a buffer, under its own backend too.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    worker, outcomes = Worker(), {}
    for family in arguments.families or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        kept = arguments.resume and arguments.resume / f"{family}.json"
        if kept and kept.exists():
            outcomes[family] = Outcome(**json.loads(kept.read_text()))
            continue
        outcome = outcomes[family] = worker.compare(family, arguments.seconds)
        print(family, outcome.status, outcome.note or outcome.fused, *outcome.declined, flush=True)
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(asdict(outcome)))
    if not arguments.families:
        _PAGE.write_text(page(outcomes))
    return int(any(outcome.status == "fails" for outcome in outcomes.values()))


if __name__ == "__main__":
    raise SystemExit(main())

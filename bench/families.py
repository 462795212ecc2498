"""Trains a tiny version of each model type for one step: ``python -m bench.families``.

It compares the outputs and every gradient with eager's, and writes what fused into docs/models.md. The pass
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
import queue
import warnings
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from bench.family_page import FP64_TOLERANCE, KINDS, TOLERANCE, Outcome, page
from bench.tasks import CAUSAL, TASKS, Batch
from tests.support import Traced, step

_PAGE = Path(__file__).parents[1] / "docs" / "models.md"


class _Case(NamedTuple):
    model: torch.nn.Module
    batch: Batch
    expected: dict[str, Any]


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


def compare(family: str, task: str = CAUSAL, *, inductor: bool = False, **overrides: Any) -> Outcome:
    try:
        model = TASKS[task].model(family, **overrides)
        batch = TASKS[task].batch(model)
        case = _Case(model, batch, step(model, **copy.deepcopy(batch)))
    except Exception as problem:
        return Outcome("not run", f"no tiny version: {type(problem).__name__}")
    outcome = _compiled(case, _Reshaping())
    if outcome.status == "fails":
        without = _compiled(case, _Reshaping(disable=",".join((*KINDS, "mask"))))
        if without.status == "fails":
            return Outcome("not run", f"also without the pass: {without.note.partition(':')[0]}")
        if outcome.error and (explained := _in_fp64(case, outcome)):
            return explained
    elif inductor and (problem := _problem(case, "coda")[0]) and not _problem(case, "inductor")[0]:
        return Outcome("fails", f"with Inductor's code: {problem}")
    return outcome


def _widened(case: _Case) -> _Case:
    batch = {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in case.batch.items()}
    model = copy.deepcopy(case.model).double()
    return _Case(model, batch, step(model, **batch))


def _in_fp64(case: _Case, differing: Outcome) -> Outcome | None:
    """The outcome of a model whose difference is only rounding: the same sites fuse in fp64, and are exact there."""
    with contextlib.suppress(RuntimeError):  # Some operations have no fp64.
        outcome = _compiled(wide := _widened(case), _Reshaping())
        if outcome.status == "agrees" and outcome.error < FP64_TOLERANCE and outcome.fused == differing.fused:
            own = worst_error(case.expected, wide.expected)[0]
            return replace(outcome, status="agrees only in fp64", note=f"{differing.error:.0e}; eager {own:.0e}")
    return None


def _problem(case: _Case, backend: Traced | str) -> tuple[str, float]:
    model, batch, expected = case
    torch.compiler.reset()
    try:
        found = step(model, call=torch.compile(model, backend=backend), **copy.deepcopy(batch))
    except Exception as problem:
        return f"{type(problem).__name__}: {' '.join(str(problem).split())[:300]}", 0.0
    error, where = worst_error(found, expected)
    if error > TOLERANCE:  # Some tiny models amplify fp32's rounding that much, in eager too.
        exact = _widened(case).expected if error < 10 * TOLERANCE else expected
        if worst_error(found, exact)[0] > worst_error(expected, exact)[0]:
            return f"differs from eager: by {error:.1e} in {where}", error
    return "", error


def _compiled(case: _Case, backend: Traced) -> Outcome:
    problem, error = _problem(case, backend)
    if problem:
        return Outcome("fails", problem, backend.fused, error=error)
    codes = dict(Counter(sorted(code for _, code in backend.declined)))
    return Outcome("agrees", "", backend.fused, codes, len(backend.graphs), error)


def _serve(pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError):  # the sweep is over
        while True:
            task, family = pipe.recv()
            pipe.send(compare(family, task, inductor=zlib.crc32(family.encode()) % 10 == 0))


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

    def compare(self, task: str, family: str, seconds: float) -> Outcome:
        self._pipe.send((task, family))
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            outcome = Outcome("not run", f"takes over {seconds:g} s")
        except (EOFError, ConnectionError):
            outcome = Outcome("fails", "the process died")
        self._process.kill()
        self._start()
        return outcome


def _models(name: str) -> list[tuple[str, str]]:
    """The task and the family of each model that a name on the command line stands for."""
    if name in TASKS:
        return [(name, family) for family in sorted(TASKS[name].families)]
    task, _, family = name.rpartition("/")
    if (task or CAUSAL) not in TASKS or family not in TASKS[task or CAUSAL].families:
        raise argparse.ArgumentTypeError(f"{name} is no task, FAMILY or TASK/FAMILY. The tasks: {', '.join(TASKS)}")
    return [(task or CAUSAL, family)]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.families", description=__doc__)
    parser.add_argument("names", nargs="*", type=_models, help="run only these, as llama, masked or masked/bert")
    parser.add_argument("--seconds", type=float, default=300, help="the time limit for each model")
    parser.add_argument("--jobs", type=int, default=1, help="how many models run at once")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="keep each result here, and skip those that exist")
    arguments = parser.parse_args(argv)
    # On torch 2.11, Inductor's vector code for Mamba's backward writes past a buffer, under its own backend too.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for _ in range(arguments.jobs):
        idle.put(Worker())

    def run(model: tuple[str, str]) -> Outcome:
        kept = arguments.resume and arguments.resume / model[0] / f"{model[1]}.json"
        if kept and kept.exists():
            return Outcome(**json.loads(kept.read_text()))
        outcome = (worker := idle.get()).compare(*model, arguments.seconds)
        idle.put(worker)
        print("/".join(model), outcome.status, outcome.note or outcome.fused, *outcome.declined, flush=True)
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(asdict(outcome)))
        return outcome

    models = [model for named in arguments.names or map(_models, TASKS) for model in named]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = dict(zip(models, pool.map(run, models), strict=True))
    if not arguments.names:
        _PAGE.write_text(page(outcomes))
    return int(any(outcome.status == "fails" for outcome in outcomes.values()))


if __name__ == "__main__":
    raise SystemExit(main())

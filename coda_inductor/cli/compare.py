"""``coda-inductor compare``: is it right, and is it faster, on this machine?"""

import json
import math
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import box
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from torch import Tensor

from coda_inductor import measure
from coda_inductor.cli import settings, sites
from coda_inductor.cli.problem import Problem, cause
from coda_inductor.cli.workload import Request, Workload, without_dropout
from coda_inductor.debug import dump, report
from coda_inductor.lowering.choice import Target

_WARMUP = 2


class Result(NamedTuple):
    first_step_seconds: float
    agreement: measure.Agreement
    timing: measure.Timing


def run(request: Request, steps: int, random_weights: bool, directory: Path | None, as_json: bool) -> bool:
    """Whether coda agrees with eager."""
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    options = settings.checked(directory, request.padding, Target.on(torch.device(device), "auto").capability)
    workload = Workload(request, on_gpu=on_gpu)
    if random_weights and workload.quantisation:
        sites.console(stderr=True).print("Random weights are not quantised, so more may fuse than in the checkpoint.")
    torch.manual_seed(0)
    # Dropout would differ between the contenders, so it is off even where there is a backward.
    model = without_dropout(workload.untrained(device) if random_weights else workload.pretrained(device))
    with tempfile.TemporaryDirectory() as scratch:
        directory = options.dump or Path(scratch)
        try:
            own = {"coda.dump": str(directory), "coda.padding": options.padding, "coda.precision": options.precision}
            results = _measure(workload, model, workload.inputs(device), steps, own)
        except torch.OutOfMemoryError as error:
            raise Problem(f"out of memory at {workload}; lower --batch or --length") from error
        written = dump.into(directory).folder.path / "report.json"
        graphs = json.loads(written.read_text())["graphs"] if written.exists() else []
    machine = torch.cuda.get_device_name() if on_gpu else "cpu"
    agrees = results["coda"].agreement.holds
    if as_json:
        contenders = {name: _entry(result) for name, result in results.items()}
        summary = {"device": machine, "agrees": agrees, "contenders": contenders, "kinds": report.tally(graphs)}
        print(json.dumps(workload.settings() | summary, indent=1))
    else:
        sites.console().print(f"{workload}, on {machine}", style="bold", soft_wrap=True)
        sites.show(graphs)
        _show(results, workload.train)
    return agrees


def _measure(workload: Workload, model: Any, inputs: dict[str, Any], rounds: int, options: Any) -> dict[str, Result]:
    def step_of(contender: Any) -> measure.Step:
        def step() -> Tensor:
            value = workload.forward(contender, inputs)
            if workload.train:
                value.backward()
            return value.detach()

        return step

    steps = {
        "eager": step_of(model),
        "inductor": step_of(torch.compile(model)),
        "coda": step_of(torch.compile(model, backend="coda", options=options)),
    }
    bench, console = measure.Bench(model), sites.console(stderr=True)

    def first_step(name: str) -> tuple[float, measure.Outcome]:
        """Logits are compared at the real positions alone."""
        seconds, outcome = bench.first_step(steps[name])
        if workload.request.padding and not workload.train:
            outcome.value.mul_(inputs["attention_mask"][..., None])
        return seconds, outcome

    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(steps) + _WARMUP + rounds)

        def announce(text: str) -> None:
            progress.update(task, description=text)
            if not console.is_terminal:
                console.print(text)

        announce("Running eager")
        try:
            seconds, expected = first_step("eager")
        except (IndexError, ValueError) as error:
            raise Problem(f"the model itself fails at {workload}: {cause(error)}") from error
        expected = expected.to("cpu")
        first = {"eager": (seconds, measure.Agreement(0.0, 0.0, 0.0, "", True))}
        for name in ("inductor", "coda"):
            progress.advance(task)
            announce(f"Compiling with {name}")
            seconds, outcome = first_step(name)
            in_fp8 = name == "coda" and options["coda.precision"] == "fp8"
            dtype = torch.float8_e4m3fn if in_fp8 else workload.dtype
            first[name] = seconds, measure.agreement(outcome, expected, dtype)
            del outcome
        progress.advance(task)
        announce("Timing")
        timings = bench.interleaved(steps, rounds, warmup=_WARMUP, on_round=lambda: progress.advance(task))
    return {name: Result(*first[name], timings[name]) for name in steps}


def _entry(result: Result) -> dict[str, Any]:
    seconds, agreement, timing = result
    errors = {key: None if value == math.inf else value for key, value in asdict(agreement).items()}  # JSON has no inf
    times = {"median_ms": timing.median, "spread_ms": timing.spread, "first_step_s": seconds}
    return {"error": errors, **times, "peak_bytes": timing.peak_bytes}


def _show(results: dict[str, Result], train: bool) -> None:
    table = Table("", *results, box=box.SIMPLE_HEAD, pad_edge=False)
    errors = {"Error of the loss" if train else "Error of the logits": "value"}
    if train:
        errors |= {"Error of the median gradient": "median_gradient", "Error of the worst gradient": "worst_gradient"}
    for title, field in errors.items():
        cells = (f"{getattr(result.agreement, field):.1e}" for name, result in results.items() if name != "eager")
        table.add_row(title, "", *cells)
    timings = [result.timing for result in results.values()]
    table.add_row("Step (ms)", *(f"{timing.median:.1f}" for timing in timings))
    table.add_row("Slowest minus fastest (ms)", *(f"{timing.spread:.1f}" for timing in timings))
    table.add_row("Peak memory", *(report.size(t.peak_bytes) if t.peak_bytes else "-" for t in timings))
    table.add_row("First step (s)", *(f"{result.first_step_seconds:.1f}" for result in results.values()))
    out, ours = sites.console(), results["coda"]
    out.print(table)
    if ours.agreement.holds:
        eager, inductor = (results[name].timing.median / ours.timing.median for name in ("eager", "inductor"))
        out.print(
            f"coda agrees with eager. Its speed is {eager:.2f} times eager's and {inductor:.2f} times Inductor's."
        )
    else:
        where = f" The worst gradient is {ours.agreement.worst_parameter}'s." if train else ""
        also = "" if results["inductor"].agreement.holds else " Inductor disagrees too."
        out.print(f"coda DISAGREES with eager.{where}{also}", style="bold red", soft_wrap=True)
    if ours.timing.peak_bytes is None:
        out.print("There is no GPU here, so the times say nothing about the kernels.")

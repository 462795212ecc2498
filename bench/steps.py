"""Times whole steps of unmodified Hugging Face models: ``python -m bench.steps``.

Contenders share one set of weights, are checked against the first of them, and are timed in shuffled rounds. The exit
status is 1 if any of them failed, disagreed, or fused less than it should.
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bench import step_run, step_table
from bench.contenders import CONTENDERS
from bench.encoders import ENCODERS
from bench.turns import VARIABLE, Turns
from bench.workloads import QUICK_WORKLOADS, SWEEP, WORKLOADS, Workload

Job = tuple[str, list[str]]
"""A workload's name, and its contenders."""
Results = dict[str, dict[str, Any]]

_ALL_WORKLOADS = WORKLOADS | ENCODERS | SWEEP | QUICK_WORKLOADS
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUTE_DSL_CACHE_DIR", "CUDA_CACHE_PATH")
_CONTEXT_BYTES = 2**30
_COMPILED_SHARE_OF_EAGER = 0.75


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.steps", description=__doc__)
    add = parser.add_argument
    add(
        "-w",
        "--workloads",
        nargs="+",
        metavar="NAME[:CONTENDER,...]",
        help=f"all, sweep, or of: {', '.join(_ALL_WORKLOADS)}",
    )
    add("-c", "--contenders", default="eager,inductor,tuned,liger,coda", help=f"all, or of: {','.join(CONTENDERS)}")
    add("--layers", type=int, help="replace each model's number of layers")
    add("--rows", type=int, help="replace each batch's number of rows")
    add("--rounds", type=int, default=12, help="timed steps of each contender")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--profile", type=int, nargs="?", const=30, default=0, metavar="TOP", help="list one step's slowest kernels")
    add("--json", type=Path, metavar="FILE", help="write the results here, after each workload")
    add("--dumps", type=Path, default=Path(tempfile.gettempdir(), f"coda-bench-{os.getuid()}"), metavar="DIR")
    add("--warm", action="store_true", help="first compile every pair in parallel processes, to fill the disk caches")
    add("--parallel", action="store_true", help="give each workload a process: they compile at once and time in turn")
    add("--jobs", type=int, default=max(1, (os.cpu_count() or 1) * 3 // 4), help="the most processes at once")
    add("--cold", action="store_true", help="time first steps only: in a new process with empty caches, then another")
    add("--worker", choices=("shared", "alone"), help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.cold and (args.warm or args.parallel):
        parser.error("--cold excludes --warm and --parallel")
    args.selected = {}
    for spec in args.workloads or (["1b", "8b-8l", "1b-prefill"] if args.device.type == "cuda" else ["tiny"]):
        workload, _, own = spec.partition(":")
        contenders = list(CONTENDERS) if (own or args.contenders) == "all" else (own or args.contenders).split(",")
        for name in {"all": WORKLOADS | ENCODERS, "sweep": SWEEP}.get(workload, [workload]):
            if unknown := ({name} - _ALL_WORKLOADS.keys()) | (set(contenders) - CONTENDERS.keys()):
                parser.error(f"unknown workload or contender: {', '.join(sorted(unknown))} (see --help)")
            args.selected[name] = contenders
    return args


def _workload(name: str, args: argparse.Namespace) -> Workload:
    workload = _ALL_WORKLOADS[name]
    return replace(workload, layers=args.layers or workload.layers, rows=args.rows or workload.rows)


def _failure(job: Job, args: argparse.Namespace, problem: str) -> dict[str, Any]:
    rows = {contender: {"problems": [problem]} for contender in job[1]}
    return {"description": _workload(job[0], args).describe(), "notes": [], "contenders": rows}


def _here(args: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    alone = args.worker == "alone"
    step_run.configure(compile_backward_early=not alone)
    turns = Turns()
    options = {"rounds": args.rounds, "profile": bool(args.profile), "dumps": None if alone else args.dumps}
    for name, contenders in args.selected.items():
        try:
            yield name, step_run.run(name, _workload(name, args), contenders, args.device, turns=turns, **options)
        except Exception as error:
            traceback.print_exc()
            yield name, _failure((name, contenders), args, f"{type(error).__name__}: {error}")


def _batches(jobs: list[Job], args: argparse.Namespace) -> list[list[Job]]:
    """Processes that fit on the GPU together: the weights of all, and the step of any one."""
    total = torch.cuda.get_device_properties(args.device).total_memory if args.device.type == "cuda" else float("inf")

    def fits(batch: list[Job]) -> bool:
        sizes = [(*_workload(name, args).rough_bytes(), "eager" in contenders) for name, contenders in batch]
        step = max(step * (1 if eager else _COMPILED_SHARE_OF_EAGER) for _, step, eager in sizes)
        return len(batch) <= args.jobs and sum(weights + _CONTEXT_BYTES for weights, _, _ in sizes) + step < total

    batches: list[list[Job]] = []
    for job in jobs:
        if (batch := next((each for each in batches if fits([*each, job])), None)) is None:
            batches.append(batch := [])
        batch.append(job)
    return batches


def _in_processes(
    jobs: list[Job], args: argparse.Namespace, worker: str, rounds: int, environment: dict[str, str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as directory:
        common = ["--worker", worker, "--rounds", rounds, "--device", args.device, "--dumps", args.dumps.resolve()]
        common += ["--profile", args.profile, "--layers", args.layers or 0, "--rows", args.rows or 0]
        environment = environment | ({VARIABLE: os.environ.get(VARIABLE, directory)} if worker == "shared" else {})
        running = []
        for index, (name, contenders) in enumerate(jobs):
            path = Path(directory, f"{index}.json")
            command = [sys.executable, "-m", "bench.steps", "-w", name, "-c", ",".join(contenders), "--json", path]
            root = Path(__file__).parent.parent
            running.append(
                (subprocess.Popen(list(map(str, command + common)), cwd=root, env=os.environ | environment), path)
            )
        try:
            for job, (process, path) in zip(jobs, running, strict=True):
                status = process.wait()
                if path.exists():
                    yield job[0], json.loads(path.read_text())["workloads"][job[0]]
                else:
                    yield job[0], _failure(job, args, f"its process ended with status {status}")
        finally:
            for process, _ in running:
                process.kill()


def _in_parallel(jobs: list[Job], args: argparse.Namespace, rounds: int) -> Iterator[tuple[str, dict[str, Any]]]:
    for batch in _batches(jobs, args):
        print("compiling at once:", *(f"{name}:{','.join(contenders)}" for name, contenders in batch), flush=True)
        # Each process would otherwise start a compiling worker, which imports PyTorch, for every core.
        threads = str(max(1, (os.cpu_count() or 1) // len(batch)))
        environment = {
            name: os.environ.get(name, threads) for name in ("TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS")
        }
        yield from _in_processes(batch, args, "shared", rounds, environment)


def _cold(args: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """Stock settings and no dump, as a user would start."""
    for name, contenders in args.selected.items():
        rows = {}
        for contender in contenders:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                caches = {variable: str(Path(directory, variable.lower())) for variable in _CACHE_VARIABLES}
                cold, warm = (
                    dict(_in_processes([(name, [contender])], args, "alone", 0, caches))[name]["contenders"][contender]
                    for _ in range(2)
                )
            rows[contender] = warm | {"cold_first_step_s": cold["first_step_s"]} if "first_step_s" in cold else cold
        yield name, {"description": _workload(name, args).describe(), "notes": [], "contenders": rows}


def _machine(device: torch.device) -> dict[str, str]:
    found = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"}
    for package in ("torch", "triton", "transformers", "liger-kernel", "nvidia-cutlass-dsl", "flash-attn-4", "peft"):
        if distribution := next(iter(importlib.metadata.distributions(name=package)), None):
            found[package] = distribution.version
    return found


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    results: Results = {}
    machine = _machine(args.device)
    report = {
        "machine": machine,
        "arguments": sys.argv[1:] if argv is None else argv,
        "workloads": results,
    }
    if not args.worker:
        print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    jobs = list(args.selected.items())
    if args.warm:
        pairs = [
            (name, [each])
            for name, contenders in jobs
            for each in contenders
            if each != "eager" and not CONTENDERS[each].unsuited(_workload(name, args), args.device)
        ]
        list(_in_parallel(pairs, args, rounds=0))
    for name, result in (
        _cold(args) if args.cold else _in_parallel(jobs, args, args.rounds) if args.parallel else _here(args)
    ):
        results[name] = result
        if args.json:
            args.json.write_text(json.dumps(report, indent=1))
        if not args.worker:
            print(step_table.profiles(name, result, args.profile), step_table.table(name, result), sep="\n", flush=True)
    if len(results) > 1:
        print("\nAll workloads", *(step_table.table(name, result) for name, result in results.items()), sep="\n")
    return int(any(row["problems"] for result in results.values() for row in result["contenders"].values()))


if __name__ == "__main__":
    sys.exit(main())

"""Times the CuTe kernels' tilings on a Hopper GPU, and updates the table from which they are chosen.

python -m bench.tune
"""

import argparse
import json
import multiprocessing
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import programs
from bench.turns import Turns
from coda_inductor.lowering.cute import cache, defaults
from coda_inductor.lowering.cute.tiling import Layout, Tiling
from coda_inductor.lowering.op import Kernel, finish
from coda_inductor.lowering.timing import Call, error, interleaved

SHAPES = ("1B", "8B", "135M", "1B@2048", "1B@512", "1B@128")
TUNED = [name for name in programs.PROGRAMS if name != "bare"]


def compile_all(shapes: list[programs.Shape], names: list[str]) -> None:
    traced = [(programs.problem(name, shape, "meta")[0], shape.tokens) for shape in shapes for name in names]
    layouts = {
        cache.layout_of(program, tiling) for program, rows in traced for tiling in defaults.candidates(program, rows)
    }
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(_compile, [layout for layout in layouts if not cache.path(layout).exists()], chunksize=1)


def _compile(layout: Layout) -> None:
    cache.build(layout)


def measure(name: str, shape: programs.Shape, rounds: int) -> dict[str, Any]:
    program, operands = programs.problem(name, shape, "cuda")
    calls: dict[Tiling | None, Call] = {None: partial(torch.mm, *programs.packed(program, operands))}
    first = None
    for tiling in defaults.candidates(program, shape.tokens):
        kernel = Kernel(program, Layout(program, tiling).plan())
        calls[tiling] = partial(kernel, operands)
        results = finish(program, kernel(operands))
        first = first or results
        if not all(error(got, want) < 1e-3 for got, want in zip(results, first, strict=True)):
            raise SystemExit(f"{name} at {shape}: {tiling} disagrees with the first tiling")
    times = {key: round(statistics.median(each), 1) for key, each in interleaved(calls, rounds).items()}
    return {
        "name": name,
        "gpu": torch.cuda.get_device_name(),
        **defaults.Work.of(program, shape.tokens)._asdict(),
        "cublas": times.pop(None),
        "microseconds": [[time, *tiling] for tiling, time in sorted(times.items(), key=lambda item: item[1])],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=programs.shape, default=list(map(programs.shape, SHAPES)))
    parser.add_argument("--programs", nargs="+", choices=TUNED, default=TUNED)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=defaults.TABLE)
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache, which needs no GPU")
    arguments = parser.parse_args()
    compile_all(arguments.shapes, arguments.programs)
    if arguments.compile_only:
        return
    turns = Turns()
    table = {_key(entry): entry for entry in json.loads(defaults.TABLE.read_text())}
    for shape in arguments.shapes:
        for name in arguments.programs:
            with turns.gpu():
                entry = measure(name, shape, arguments.rounds)
            table[_key(entry)] = entry
            print(name, shape, "cuBLAS:", entry["cublas"], "best:", *entry["microseconds"][:3], flush=True)
            lines = (json.dumps(entry, separators=(",", ":")) for entry in table.values())
            arguments.output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def _key(entry: dict[str, Any]) -> tuple[object, ...]:
    return entry["name"], entry["rows"], entry["depth"], *entry["widths"]


if __name__ == "__main__":
    main()

"""Times the CuTe kernels' tilings on a Hopper GPU, and updates the table from which they are chosen.

python -m bench.tune
"""

import argparse
import json
import multiprocessing
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import programs
from bench.kernel_timing import Call, error, interleaved, launch
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.cute import cache, defaults
from coda_inductor.lowering.cute.tiling import Layout, Tiling
from coda_inductor.lowering.op import Kernel
from coda_inductor.lowering.run import finish

SHAPES = ("1B", "8B", "135M", "1B@2048", "1B@512", "1B@128")
TUNED = [name for name in programs.PROGRAMS if name != "bare"]

_WIDE, _SHARED = Tiling(128, 192, 1, 2, 1), Tiling(64, 256, 0, 2, 1)
_LARGE = [
    _WIDE,
    _WIDE._replace(streaming=1),
    _WIDE._replace(streaming=1, group=16),
    Tiling(192, 128, 1, 1, 2, group=12),
    Tiling(128, 128, 1, 2, 1, load_slots=4),
    _SHARED,
    _SHARED._replace(step=16),
    _SHARED._replace(streaming=1, load_slots=1, store_slots=1),
    Tiling(128, 192, 0, 1, 2, group=10, streaming=1),
]
_SMALL = [Tiling(64, 128, 0), Tiling(64, 128, 1), Tiling(64, 64, 1)]
_FEW_ROWS = 2048


def candidates(program: Program, rows: int) -> Iterator[Tiling]:
    for tiling in _LARGE + _SMALL * (rows <= _FEW_ROWS):
        if Layout(program, tiling).refusal() is None:
            yield tiling


def compile_all(shapes: list[programs.Shape]) -> None:
    traced = [(programs.problem(name, shape, "meta")[0], shape.tokens) for shape in shapes for name in TUNED]
    layouts = {cache.layout_of(program, tiling) for program, rows in traced for tiling in candidates(program, rows)}
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(_compile, [layout for layout in layouts if not cache.path(layout).exists()], chunksize=1)


def _compile(layout: Layout) -> None:
    cache.build(layout)


def measure(name: str, shape: programs.Shape, rounds: int) -> dict[str, Any]:
    program, operands = programs.problem(name, shape, "cuda")
    calls: dict[Tiling | None, Call] = {None: partial(torch.mm, *programs.packed(program, operands))}
    first = None
    for tiling in candidates(program, shape.tokens):
        kernel = Kernel(program, Layout(program, tiling).plan())
        calls[tiling] = partial(launch, kernel, operands)
        results = finish(program, launch(kernel, operands))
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
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=defaults.TABLE)
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache, which needs no GPU")
    arguments = parser.parse_args()
    compile_all(arguments.shapes)
    if arguments.compile_only:
        return
    table = {_key(entry): entry for entry in json.loads(defaults.TABLE.read_text())}
    for shape in arguments.shapes:
        for name in TUNED:
            entry = measure(name, shape, arguments.rounds)
            table[_key(entry)] = entry
            print(name, shape, "cuBLAS:", entry["cublas"], "best:", *entry["microseconds"][:3], flush=True)
            lines = (json.dumps(entry, separators=(",", ":")) for entry in table.values())
            arguments.output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def _key(entry: dict[str, Any]) -> tuple[object, ...]:
    return entry["name"], entry["rows"], entry["depth"], *entry["widths"]


if __name__ == "__main__":
    main()

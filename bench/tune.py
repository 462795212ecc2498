"""Times the CuTe kernels' tilings on a Hopper GPU, and writes the table from which they are chosen.

python -m bench.tune
"""

import argparse
import json
import multiprocessing
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from bench import programs
from bench.kernel_timing import Call, error, interleaved, launch
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.cute import cache, defaults
from coda_inductor.lowering.cute.tiling import Layout, Tiling
from coda_inductor.lowering.op import Kernel
from coda_inductor.lowering.run import finish

SHAPES = ("1B", "8B", "135M", "70B", "1B@2048", "1B@512", "1B@128")
TUNED = [name for name in programs.PROGRAMS if name != "bare"]

_WIDE, _TALL = Tiling(128, 192, 1, 2, 1), Tiling(192, 128, 1, 1, 2, group=12)
_SHARED = Tiling(64, 256, 0, 2, 1)
_LARGE = [
    _WIDE,
    _WIDE._replace(group=4),
    _WIDE._replace(group=16),
    _WIDE._replace(cluster_m=1, cluster_n=2, group=16),
    _WIDE._replace(step=64),
    _WIDE._replace(store_slots=1),
    _TALL,
    _TALL._replace(cluster_m=2, cluster_n=1, group=6),
    _SHARED,
    _SHARED._replace(store_slots=1),
    Tiling(128, 192, 0, 1, 2),
    Tiling(128, 128, 0, 1, 2),
    Tiling(128, 128, 1, 2, 1),
]
_WITH_LOADS = [
    _WIDE._replace(load_slots=4),
    Tiling(128, 128, 1, 2, 1, load_slots=4),
]
_SMALL = [Tiling(64, 128, 0), Tiling(64, 128, 1), Tiling(64, 64, 1)]


def candidates(program: Program) -> Iterator[Tiling]:
    loads = any(map(Layout.loads, program.parts))
    for tiling in _LARGE + _WITH_LOADS * loads + _SMALL:
        if Layout(program, tiling).refusal() is None:
            yield tiling


def compile_all(shapes: list[programs.Shape]) -> None:
    traced = [programs.problem(name, shape, "meta")[0] for shape in shapes for name in TUNED]
    layouts = {cache.layout_of(program, tiling) for program in traced for tiling in candidates(program)}
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(_compile, [layout for layout in layouts if not cache.path(layout).exists()], chunksize=1)


def _compile(layout: Layout) -> None:
    cache.build(layout)


def measure(name: str, shape: programs.Shape, rounds: int) -> dict[str, object]:
    program, operands = programs.problem(name, shape, "cuda")
    calls: dict[Tiling | None, Call] = {None: partial(torch.mm, *programs.packed(program, operands))}
    first = None
    for tiling in candidates(program):
        kernel = Kernel(program, Layout(program, tiling).plan())
        calls[tiling] = partial(launch, kernel, operands)
        results = finish(program, launch(kernel, operands))
        first = first or results
        if not all(error(got, want) < 1e-3 for got, want in zip(results, first, strict=True)):
            raise SystemExit(f"{name} at {shape}: {tiling} disagrees with the first tiling")
    times = {key: round(statistics.median(each), 1) for key, each in interleaved(calls, rounds, 12).items()}
    return {
        "name": name,
        **defaults.Work.of(program, shape.tokens)._asdict(),
        "cublas": times.pop(None),
        "microseconds": [[time, *tiling] for tiling, time in sorted(times.items(), key=lambda item: item[1])],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=programs.shape, default=list(map(programs.shape, SHAPES)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=defaults.TABLE)
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache, which needs no GPU")
    arguments = parser.parse_args()
    compile_all(arguments.shapes)
    if arguments.compile_only:
        return
    lines = []
    for shape in arguments.shapes:
        for name in TUNED:
            lines.append(json.dumps(measure(name, shape, arguments.rounds), separators=(",", ":")))
            print(lines[-1][:200], flush=True)
            arguments.output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()

"""Times the CuTe kernels' tilings on a Hopper GPU, and updates the table from which they are chosen.

python -m bench.tune

The settings of one tile's epilogue hardly differ in energy, so they are compared on a rested card, whose clock is
steady. Different tiles do, so each one's best setting is also timed under sustained load, which is far noisier. The
table takes the geometric mean of the two.
"""

import argparse
import json
import math
import multiprocessing
import random
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import programs
from bench.turns import Turns
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.cute import cache, defaults
from coda_inductor.lowering.cute.tiling import Placement, Tiling
from coda_inductor.lowering.op import Kernel, finish
from coda_inductor.lowering.timing import Call, error, interleaved

SHAPES = ("1B", "8B", "135M", "1B@2048", "135M@2048", "1B@512", "135M@512", "1B@128")
TUNED = list(programs.GEMMS)

_LARGE = (Tiling(128, 192, 1, 2, 1), Tiling(192, 128, 1, 1, 2, group=12), Tiling(64, 256, 0, 2, 1))
_SMALL = (
    Tiling(128, 128, 1, 2, 1),
    Tiling(64, 128, 0, 2, 1),
    Tiling(64, 128, 1, 2, 1),
    Tiling(64, 64, 0, 1, 2),
    Tiling(64, 64, 1, 1, 2),
)
_SMALL_ROWS = 4096
_SLOTS = ((32, 2, 2), (32, 2, 1), (32, 1, 1), (32, 3, 1), (64, 2, 1), (64, 1, 1), (16, 2, 2))
"""A step's columns, and the slots for loads and for stores."""
_RESTED_ROUNDS = 7
_TIE = 1.003
_CYCLES_PER_MICROSECOND = 2000
_LAUNCH_MICROSECONDS = 500
"""The host has queued a call before a rest of this length ends."""


def candidates(program: Program, rows: int) -> list[list[Tiling]]:
    """For each tile, the settings that are worth timing."""
    work = defaults.Work.of(program, rows)
    prefetches = any(map(program.whole_tiles, program.parts))

    def settings(tile: Tiling) -> list[Tiling]:
        return [
            tile._replace(step=step, load_slots=loads if work.loaded else 2, store_slots=stores, prefetch=prefetch)
            for step, loads, stores in _SLOTS
            for prefetch in (0, 1 if tile.pingpong else 2)[: 1 + prefetches]
        ]

    tiles = map(settings, _LARGE) if rows > _SMALL_ROWS else ([tile] for tile in _LARGE + _SMALL)
    fitted = (dict.fromkeys(map(work.fitted, tilings)) for tilings in tiles)
    return list(filter(None, ([t for t in tilings if Placement(program, t).refusal() is None] for tilings in fitted)))


def compile_all(shapes: list[programs.Shape], names: list[str]) -> None:
    traced = [(programs.problem(name, shape, "meta")[0], shape.tokens) for shape in shapes for name in names]
    placements = {cache.placement_of(each, t) for each, rows in traced for tile in candidates(each, rows) for t in tile}
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(_compile, [placement for placement in placements if not cache.path(placement).exists()], chunksize=1)


def _compile(placement: Placement) -> None:
    cache.build(placement)


def measure(name: str, shape: programs.Shape, rounds: int) -> dict[str, Any]:
    program, operands = programs.problem(name, shape, "cuda")
    calls: dict[Tiling, Call] = {}
    rested: dict[Tiling, float] = {}
    first = None
    for tilings in candidates(program, shape.tokens):
        kernels = {tiling: Kernel(program, Placement(program, tiling).plan()) for tiling in tilings}
        for tiling, kernel in kernels.items():
            results = finish(program, kernel(operands))
            first = first or results
            if not all(error(got, want) < 1e-3 for got, want in zip(results, first, strict=True)):
                raise SystemExit(f"{name} at {shape}: {tiling} disagrees with the first tiling")
        best = tilings[0]
        if len(tilings) > 1:
            rested |= _medians(_rested({tiling: partial(kernel, operands) for tiling, kernel in kernels.items()}))
            best = _best_setting({tiling: rested[tiling] for tiling in tilings})
        calls[best] = partial(kernels[best], operands)
    sustained = _medians(interleaved(calls, rounds))
    times = {tiling: math.sqrt(time * rested.get(tiling, time)) for tiling, time in sustained.items()}
    return {
        "name": name,
        "gpu": torch.cuda.get_device_name(),
        **defaults.Work.of(program, shape.tokens)._asdict(),
        "microseconds": sorted([round(time, 1), *tiling] for tiling, time in times.items()),
    }


def _rested(calls: dict[Tiling, Call]) -> dict[Tiling, list[float]]:
    """Microseconds of single calls. Before each, the GPU idles for about twice as long as one takes."""
    times: dict[Tiling, list[float]] = {tiling: [] for tiling in calls}
    shuffler, microseconds = random.Random(0), 0.0
    for tiling in (each for _ in range(_RESTED_ROUNDS) for each in shuffler.sample(list(calls), len(calls))):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(_CYCLES_PER_MICROSECOND * max(2 * microseconds, _LAUNCH_MICROSECONDS)))
        start.record()
        calls[tiling]()
        end.record()
        end.synchronize()
        times[tiling].append(microseconds := 1e3 * start.elapsed_time(end))
    return times


def _medians(times: dict[Tiling, list[float]]) -> dict[Tiling, float]:
    return {tiling: statistics.median(each) for tiling, each in times.items()}


def _best_setting(times: dict[Tiling, float]) -> Tiling:
    """Among those that tie, the one that makes the fewest requests of memory."""
    tied = (tiling for tiling, time in times.items() if time <= _TIE * min(times.values()))
    return min(tied, key=lambda tiling: (tiling.prefetch, -tiling.step, times[tiling]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=programs.shape, default=list(map(programs.shape, SHAPES)))
    parser.add_argument("--programs", nargs="+", choices=TUNED, default=TUNED)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=defaults.TABLE)
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache, which needs no GPU")
    arguments = parser.parse_args()
    if not (arguments.compile_only or torch.cuda.device_count()):  # Counting leaves CUDA fit to be forked.
        parser.exit(1, "bench.tune needs a Hopper GPU, or --compile-only\n")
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
            print(name, shape, "best:", *entry["microseconds"][:3], flush=True)
            lines = (json.dumps(entry, separators=(",", ":")) for entry in table.values())
            arguments.output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def _key(entry: dict[str, Any]) -> tuple[object, ...]:
    return entry["name"], entry["rows"], entry["depth"], *entry["widths"]


if __name__ == "__main__":
    main()

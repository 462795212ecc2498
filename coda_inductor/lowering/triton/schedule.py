"""Which tiles a block takes, and in what order."""

from collections.abc import Callable, Iterable, Iterator

from coda_inductor.epilogue.program import BLOCK, Program
from coda_inductor.lowering.triton.tiling import Tiling

Body = Callable[[int], Iterable[str]]
"""The lines for one tile of a part."""


def walk(program: Program, tiling: Tiling, live: Body, dead: Body) -> Iterator[str]:
    """The lines that set ``tile_m`` and ``tile_n`` in turn, around each part's. Dead tiles come last."""
    blocks, each = f"blocks{len(program.operands) - 1}", BLOCK // tiling.rows
    if tiling.splits > 1:
        yield f"place, share = tl.program_id(0) // {tiling.splits}, tl.program_id(0) % {tiling.splits}"
    elif program.skips == "depth":
        yield f"places = tl.num_programs(0) // {program.shares}"
        yield "place, share = tl.program_id(0) % places, tl.program_id(0) // places"
    yield "first = place" if tiling.splits > 1 or program.skips == "depth" else "first = tl.program_id(0)"
    if program.skips != "rows":
        yield f"row_tiles = (M + {tiling.rows - 1}) // {tiling.rows}"
        yield from _parts(program, tiling, live, [])
        return
    yield f"row_tiles = tl.load({blocks}) * {each}"
    found = [f"segment = tl.load(segments{len(program.operands) - 2} + tile_m // {each})"] * program.segmented
    yield from _parts(program, tiling, live, [*found, f"tile_m = listed({blocks}, tile_m, {each})"])
    yield f"passed, row_tiles = row_tiles, (M + {BLOCK - 1}) // {BLOCK} * {each} - row_tiles"
    yield from _parts(program, tiling, dead, [f"tile_m = listed({blocks}, passed + tile_m, {each})"])


def _parts(program: Program, tiling: Tiling, tile: Body, moved: list[str]) -> Iterator[str]:
    for i, part in enumerate(program.parts):
        across = tiling.column_tiles(part)
        in_order = "tile % row_tiles, tile // row_tiles" if tiling.downwards else f"tile // {across}, tile % {across}"
        place = f"locate(tile, row_tiles, {across})" if program.a else in_order
        tiles, body = f"row_tiles * {across}", [f"tile_m, tile_n = {place}", *moved, *tile(i)]
        if tiling.persistent:
            yield f"for tile in tl.range(first, {tiles}, tl.num_programs(0), flatten=True):"
            yield from indented(body)
            following = f"(first + tl.num_programs(0) - {tiles} % tl.num_programs(0)) % tl.num_programs(0)"
        else:
            yield f"if (first >= 0) & (first < {tiles}):"
            yield from indented(["tile = first", *body])
            following = f"first - {tiles}"
        if moved or i + 1 < len(program.parts):
            yield f"first = {following}"


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)

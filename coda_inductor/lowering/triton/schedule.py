"""Which tiles a block takes, and in what order."""

from collections.abc import Callable, Iterable, Iterator

from coda_inductor.epilogue.program import Part, Program
from coda_inductor.lowering.triton.tiling import Tiling


def walk(program: Program, tiling: Tiling, tile: Callable[[Part], Iterable[str]]) -> Iterator[str]:
    """The lines that set ``tile_m`` and ``tile_n`` in turn, around those of each part's `tile`."""
    yield f"row_tiles = (M + {tiling.rows - 1}) // {tiling.rows}"
    if tiling.splits > 1:
        yield f"place, share = tl.program_id(0) // {tiling.splits}, tl.program_id(0) % {tiling.splits}"
    yield "first = place" if tiling.splits > 1 else "first = tl.program_id(0)"
    for i, part in enumerate(program.parts):
        across = tiling.column_tiles(part)
        place = f"locate(tile, row_tiles, {across})" if program.a else f"tile // {across}, tile % {across}"
        tiles, body = f"row_tiles * {across}", [f"tile_m, tile_n = {place}", *tile(part)]
        if tiling.persistent:
            yield f"for tile in tl.range(first, {tiles}, tl.num_programs(0), flatten=True):"
            yield from indented(body)
            following = f"(first + tl.num_programs(0) - {tiles} % tl.num_programs(0)) % tl.num_programs(0)"
        else:
            yield f"if (first >= 0) & (first < {tiles}):"
            yield from indented(["tile = first", *body])
            following = f"first - {tiles}"
        if i + 1 < len(program.parts):
            yield f"first = {following}"


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)

"""The outputs in dead blocks of rows. The three idle warps beside the producer write them while the others multiply."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import Float32, Int64, cute

from coda_inductor.epilogue.program import BLOCK, ITEMSIZE
from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.context import Context
from coda_inductor.lowering.cute.primitives import log2
from coda_inductor.lowering.cute.tiling import WARPS, is_ragged

_IDLE = WARPS - 1


def fill(context: Context) -> None:
    program, placement, arguments = context.program, context.placement, context.arguments
    addresses, rows = iter(arguments.addresses[len(program.operands) :]), arguments.rows
    for part, width in zip(program.parts, arguments.widths, strict=True):
        for output, address in zip(part.outputs, addresses, strict=False):
            if output.scratch:
                continue
            length, size = width * ITEMSIZE[output.dtype], ITEMSIZE[output.dtype] if is_ragged(part) else 16
            if not output.by_rows:
                height = BLOCK if output.sink == "store" else WARPS * placement.workers
                with _lines(context, height) as (block, line):
                    row = block * height + line
                    start = address + Int64(row) * Int64(length)
                    with (
                        dsl.when(output.sink != "store" or row < rows),
                        dsl.loop(context.lane * size, length, 32 * size) as byte,
                    ):
                        dsl.store_zeros(start + Int64(byte), size)
                continue
            with _lines(context, dsl.ceil_div(width, placement.columns)) as (block, line):
                value = Float32(0.0)
                if output.sink == "row_logsumexp":
                    value = dsl.select(line == 0, log2(Float32(width)) * math.log(2), -math.inf)
                with dsl.loop(block * BLOCK + context.lane, (block + 1) * BLOCK, 32) as row:
                    dsl.store_global(row < rows, address + (Int64(line) * Int64(rows) + Int64(row)) * 4, value)


@contextmanager
def _lines(context: Context, each: Any) -> Iterator[tuple[Any, Any]]:
    """This warp's share of the lines, of which `each` belong to a dead block."""
    blocks, first = context.schedule.blocks, cute.arch.block_idx()[0] * _IDLE + context.warp - 1
    with dsl.loop(first, (blocks.count - blocks.live) * each, cute.arch.grid_dim()[0] * _IDLE) as index:
        place, line = dsl.divide(index, each)
        yield blocks.at(blocks.live + place), line

"""The kernels of `tokens`. Each block takes every so-manyth row, so one that is called off costs only its launch."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def any_nonzero(
    x: tl.tensor, rows: tl.tensor, flag: tl.tensor, count: tl.tensor, width: tl.constexpr, lanes: tl.constexpr
) -> None:
    seen = tl.full((lanes,), 0, tl.int32)
    for i in range(tl.program_id(0), count, tl.num_programs(0)):
        row = x + tl.load(rows + i) * width
        for start in tl.static_range(0, width, lanes):
            lane = start + tl.arange(0, lanes)
            seen |= (tl.load(row + lane, lane < width, 0).to(tl.float32) != 0).to(tl.int32)
    tl.store(flag, 1, tl.max(seen, 0) != 0)


@triton.jit(do_not_specialize=["count"])
def move(
    source: tl.tensor,
    read: tl.tensor,
    target: tl.tensor,
    written: tl.tensor,
    flag: tl.tensor,
    count: tl.tensor,
    width: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    if flag is not None:
        count *= tl.load(flag)
    for i in range(tl.program_id(0), count, tl.num_programs(0)):
        row = tl.cast(i, tl.int64)
        taken, given = row, row
        if read is not None:
            taken = tl.load(read + row)
        if written is not None:
            given = tl.load(written + row)
        for start in tl.static_range(0, width, lanes):
            lane = start + tl.arange(0, lanes)
            values = tl.load(source + taken * width + lane, lane < width)
            if read is None and written is None:
                values += tl.load(target + given * width + lane, lane < width)
            tl.store(target + given * width + lane, values, lane < width)

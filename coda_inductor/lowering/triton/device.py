"""The functions that generated kernels call.

Triton's interpreter holds bf16 as integers, truncates when it casts to bf16, rounds FP8 wrongly and has no libdevice.
The branches on `INTERPRETED` make it compute what a GPU computes.
"""

import math

import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice

from coda_inductor.lowering.plan import NORMAL_TAIL

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_TAIL, _TAIL_TERMS = tl.constexpr(NORMAL_TAIL), tl.constexpr(len(NORMAL_TAIL))
_LOG2_E = tl.constexpr(math.log2(math.e))
_TAG = tl.constexpr(0x5C0DA7E3B91F46)
"""Marks a word as a count of arrivals. Its 55 bits are what keeps stray memory from passing for one."""

# The interpreter runs plain functions as they are, and much faster than decorated ones.
_function = (lambda function: function) if INTERPRETED else triton.jit


@_function
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif INTERPRETED and x.dtype == tl.float8e4nv:
        bits = x.to(tl.uint8, bitcast=True).to(tl.uint32)
        wide = ((bits & 128) << 24 | (bits & 127) << 20).to(tl.float32, bitcast=True) * 2.0**120
        wide = tl.where(bits & 127 == 127, float("nan"), wide)
    else:
        wide = x.to(tl.float32)
    return wide


@_function
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:  # The sum rounds what is below the normal numbers.
        size = tl.where(tl.abs(x) < 2.0**-6, tl.abs(x) + 2.0**14 - 2.0**14, tl.abs(x))
        bits = (size * 2.0**-120).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, tl.minimum((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20, 126), 127)
        result = (bits | x.to(tl.uint32, bitcast=True) >> 24 & 128).to(tl.uint8).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@_function
def pack(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    lower = narrow(low, dtype).to(tl.uint16, bitcast=True).to(tl.uint32)
    higher = narrow(high, dtype).to(tl.uint16, bitcast=True).to(tl.uint32)
    return (lower | higher << 16).to(tl.float32, bitcast=True)


@_function
def unpack(pairs: tl.tensor, dtype: tl.constexpr, index: tl.constexpr) -> tl.tensor:
    return widen((pairs.to(tl.uint32, bitcast=True) >> 16 * index).to(tl.uint16).to(dtype, bitcast=True))


@_function
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr, run: tl.constexpr = None) -> tl.tensor:
    """Hopper keeps only 14 bits of a sum in FP8, unless it is promoted after each `run` of products."""
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision=precision, max_num_imprecise_acc=run)


@_function
def magnitude(x: tl.tensor) -> tl.tensor:
    """As an integer, among which NaN is the largest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@_function
def scale_of(peak: tl.tensor, steady: tl.constexpr) -> tl.tensor:
    """Takes a `magnitude` to e4m3's largest number, or if `steady` is the next power of two. NaN for no finite one."""
    scale = tl.maximum(tl.div_rn(peak.to(tl.float32, bitcast=True), 448.0), 2.0**-126)
    if steady:
        scale = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF & ~0x7FFFFF).to(tl.float32, bitcast=True)
    return tl.where(peak < 0x7F800000, tl.where(peak == 0, 1.0, scale), float("nan"))


@_function
def exp(x: tl.tensor) -> tl.tensor:
    """Results below the normal numbers are zero, which spares it three instructions."""
    return tl.exp2(x * _LOG2_E)


@_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    divisor = 1.0 + tl.exp2(x * -_LOG2_E)
    if INTERPRETED:
        result = 1.0 / divisor
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, 1)
    return result


@_function
def tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        exact = 1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)
        result = tl.where(tl.abs(x) < 1e-6, x, exact.to(tl.float32))
    else:
        result = libdevice.tanh(x)
    return result


@_function
def expm1(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        exact = tl.exp(x.to(tl.float64)) - 1
        result = tl.where(tl.abs(x) < 1e-8, x, exact.to(tl.float32))
    else:
        result = libdevice.expm1(x)
    return result


@_function
def log1p(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        exact = tl.log(1 + x.to(tl.float64))
        result = tl.where(tl.abs(x) < 1e-8, x, exact.to(tl.float32))
    else:
        result = libdevice.log1p(x)
    return result


@_function
def ndtr(x: tl.tensor) -> tl.tensor:
    exponent = tl.full(x.shape, _TAIL[0], tl.float32)
    for i in tl.static_range(1, _TAIL_TERMS):
        exponent = exponent * tl.abs(x) + _TAIL[i]
    tail = tl.exp2(exponent)
    return tl.where(x < 0, tail, 1 - tail)


@_function
def locate(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. Tiles go down bands of eight rows, so that those in flight share A and B in L2."""
    first = tile // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first, 8)
    within = tile % (8 * column_tiles)
    return first + within % height, within // height


@_function
def listed(blocks: tl.tensor, index: tl.tensor, each: tl.constexpr) -> tl.tensor:
    """Where the `index`-th piece of the listed blocks lies, if `each` pieces make a block."""
    return tl.load(blocks + 1 + index // each) * each + index % each


@_function
def holds_nonzero(x: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Whether any of these elements is not zero. Usually one of the first is not, and then no others are read."""
    lane = tl.arange(0, 1024)
    found = tl.max((widen(tl.load(x + start + lane, start + lane < stop, 0)) != 0).to(tl.int32), 0)
    if found == 0:
        wide, seen = tl.arange(0, 8192), tl.full((8192,), 0, tl.int32)
        for at in range(start + 1024, stop, 8192):
            seen |= (widen(tl.load(x + at + wide, at + wide < stop, 0)) != 0).to(tl.int32)
        found = tl.max(seen, 0)
    return found


@_function
def list_blocks(flags: tl.tensor, blocks: tl.tensor, count: tl.tensor, each: tl.constexpr) -> None:
    """Writes the list of `count` blocks, of which `each` flags tell whether one is live."""
    total = tl.full((), 0, tl.int32)
    for start in range(0, count, 256):
        block = start + tl.arange(0, 256)
        live = tl.max(
            tl.load(flags + block[:, None] * each + tl.arange(0, each)[None, :], (block < count)[:, None], 0), 1
        )
        before = total + tl.cumsum(live, 0) - live
        tl.store(blocks + 1 + tl.where(live == 1, before, count - 1 - (block - before)), block, block < count)
        total += tl.sum(live, 0)
    tl.store(blocks, total)


@_function
def sum_columns(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    index: tl.tensor,
    rows: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """Stores the sums of the `index`-th run of `lanes` columns, over `count` rows."""
    n, m = index * lanes + tl.arange(0, lanes)[None, :], tl.arange(0, rows)[:, None]
    total = tl.full((rows, lanes), 0.0, tl.float32)
    for start in tl.range(0, count, rows, loop_unroll_factor=4):
        total += tl.load(x + (start + m).to(tl.int64) * width + n, (start + m < count) & (n < width), 0.0)
    tl.store(out + n, narrow(tl.sum(total, 0)[None, :], out.dtype.element_ty), n < width)


@_function
def eight_draws(seed: tl.tensor, counter: tl.tensor, least: tl.tensor) -> tl.tensor:
    """In each byte, whether 16 random bits reach `least`."""
    a, b, c, d = tl.randint4x(seed, counter)
    low, high = two_draws(a, least) | two_draws(b, least) << 16, two_draws(c, least) | two_draws(d, least) << 16
    return low.to(tl.int64) | high.to(tl.int64) << 32


@_function
def two_draws(bits: tl.tensor, least: tl.tensor) -> tl.tensor:
    bits = bits.to(tl.int32, bitcast=True)
    return (bits & 0xFFFF >= least).to(tl.int32) | (bits >> 16 & 0xFFFF >= least).to(tl.int32) << 8


@_function
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and the right columns."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@_function
def swap(x: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """``x[:, lane ^ distance]``. A pair's wrapping integer sum, less one member, is exactly the other."""
    pairs = tl.reshape(x.to(tl.int32, bitcast=True), (x.shape[0], x.shape[1] // (2 * distance), 2, distance))
    others = tl.sum(pairs, 2, keep_dims=True) - pairs
    return tl.reshape(others, x.shape).to(tl.float32, bitcast=True)


@_function
def gather_partner(x: tl.tensor, distance: tl.constexpr, span: tl.constexpr, period: tl.constexpr) -> tl.tensor:
    """Any pairing, in a tile that starts with a group."""
    lane = tl.arange(0, x.shape[1])[None, :]
    offset = lane % period
    other = tl.where(offset // distance % 2 == 0, lane + distance, lane - distance)
    other = tl.where((offset < span) & (other < x.shape[1]), other, lane)
    return tl.gather(x, tl.broadcast_to(other, x.shape), 1)


@_function
def group_sum(x: tl.tensor, period: tl.constexpr) -> tl.tensor:
    """The sum of each group, at each of its lanes, in a tile that starts with a group."""
    if x.shape[1] % period == 0:
        groups = tl.reshape(x, (x.shape[0], x.shape[1] // period, period))
        sums = tl.reshape(tl.broadcast_to(tl.sum(groups, 2, keep_dims=True), groups.shape), x.shape)
    else:
        group = tl.arange(0, x.shape[1])[None, :] // period
        sums = tl.full(x.shape, 0.0, tl.float32)
        for i in range(x.shape[1] // period):
            sums = tl.where(group == i, tl.sum(tl.where(group == i, x, 0.0), 1, keep_dims=True), sums)
    return sums


@_function
def shift(peak: tl.tensor) -> tl.tensor:
    """What a log-sum-exp subtracts before it exponentiates. An infinite peak would turn its row into NaN."""
    return tl.where(tl.abs(peak) == float("inf"), 0.0, peak)


@_function
def absorb(peak: tl.tensor, total: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Adds `x` to each row's running maximum and sum of exponentials. A NaN survives in the sum."""
    higher = tl.maximum(peak, tl.max(x, 1))
    base = shift(higher)
    return higher, total * exp(peak - base) + tl.sum(exp(x - base[:, None]), 1)


@_function
def take_turn() -> None:
    """Waits for the kernel before this one, and lets the next one start and wait likewise. No load may come earlier."""
    if not INTERPRETED:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@_function
def hand_in(shares: tl.tensor, share: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    """Stores the first `live` rows of one block's share of an accumulator."""
    row, lane = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    tl.store(shares + (share * x.shape[0] + row) * x.shape[1] + lane, x, row < live)


@_function
def is_last(word: tl.tensor, splits: tl.constexpr) -> tl.tensor:
    """Counts this block among the `splits` of its tile, and tells whether all the others have handed in their shares.

    No launch clears `word` beforehand: without the tag it counts as zero, and the last block takes the tag off again.
    No block waits for another, so they can run in any order.
    """
    tl.debug_barrier()
    expected, found, count = tl.full((), 1, tl.int64), tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    while found != expected:
        expected = found
        count = tl.where(found >> 8 == _TAG, found & 255, 0) + 1
        found = tl.atomic_cas(word, expected, tl.where(count == splits, 0, count + _TAG * 256), sem="acq_rel")
    tl.debug_barrier()
    return count == splits


@_function
def collect(shares: tl.tensor, splits: tl.constexpr, like: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The sum of the shares, read past the L1 cache."""
    row, lane = tl.arange(0, like.shape[0])[:, None], tl.arange(0, like.shape[1])[None, :]
    total = tl.full(like.shape, 0.0, tl.float32)
    for share in tl.static_range(splits):
        total += tl.load(
            shares + (share * like.shape[0] + row) * like.shape[1] + lane, row < live, 0.0, cache_modifier=".cg"
        )
    return total


@_function
def store_in_slot(
    start: tl.tensor, position: tl.tensor, slots: tl.tensor, stride: tl.tensor, x: tl.tensor, inside: tl.tensor
) -> None:
    """As ``index_put`` does, this counts a negative position from the end, and refuses one that is out of range."""
    slot = tl.where(position < 0, position + slots, position)
    exists = (slot >= 0) & (slot < slots)
    if INTERPRETED:
        assert exists, "index out of bounds"
    else:
        tl.device_assert(exists, "index out of bounds")
        inside = inside & exists
    tl.store(start + slot * stride, x, inside)

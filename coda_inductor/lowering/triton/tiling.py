"""Chooses a program's tile from its shapes, a bucket of its row count, and the GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from coda_inductor.epilogue.program import BLOCK, ITEMSIZE, Part, Program
from coda_inductor.findings import Refusal
from coda_inductor.lowering import codes
from coda_inductor.lowering.plan import ALIGNED_BYTES, FEW_ROWS, Plan

VECTOR_BYTES = ALIGNED_BYTES
"""A launch is repeated at any addresses that are so aligned, so no kernel may ask for more."""

_KIB = 1024
_WIDE_CORES = (90, 100, 103, 110)
"""Their tensor cores read whole tiles from shared memory, which bulk copies fill."""
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163} | dict.fromkeys(_WIDE_CORES, 227)
_ROW_BUCKETS = (16, FEW_ROWS, 512, 2048, 16384)
_BUSY_TILES = 96
"""With fewer tiles than this, a large GPU idles, and smaller tiles win."""
_STAGE_BYTES, _CROWDED_STAGE_BYTES = 40 * _KIB, 24 * _KIB
"""With few rows: where a block has its multiprocessor to itself, and where it must leave room for another."""
_MOST_SPLITS = 8
_SHARE_BYTES = 512 * _KIB
"""A block reads this much in about twice the time that it takes to hand its sum to another."""
_WIDEST_GEMM_TILE = 256
_WIDEST_PASS_TILE = 16384
_GATHERED_LANES = 256
"""Such a strip of 16,384 rows in bf16 takes 8 MiB of the L2 cache."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    """The distance between tiles along N: the most whole groups that fit `lanes`."""
    lanes: int
    """The columns that a tile computes, a power of two. Those past `columns` are masked."""
    strip: int
    """The lanes that the epilogue handles at once. Narrow strips keep a wide accumulator from spilling."""
    warps: int
    depth: int = 0
    """The tile's extent along K, which is twice this in FP8."""
    stages: int = 1
    tma: int = 0
    """Whether A and B arrive through tensor descriptors."""
    persistent: int = 0
    """Whether one block on each SM walks over the tiles, so that a tile's loads overlap the epilogue before."""
    tf32: int = 0
    bands: int = 1
    """Two under dynamic shapes, the second all zeros: PyTorch compiles again where a size turns from one into more."""
    splits: int = 1
    """How many blocks share a tile, each with a stretch of K."""
    eager_loads: int = 0
    """Whether the epilogue's loads start before the mainloop."""
    overlap: int = 0
    """Whether the kernel may start while the one before it ends (sm_90 and later)."""
    slots: int = 0
    """A bit for each stored output that goes into one slot of a longer tensor: see ``peepholes/slots.py``."""
    slot_axis: int = 0
    slot_width: int = 0
    downwards: int = 0
    """Whether a pass finishes one strip of columns before it starts the next."""

    def plan(self) -> Plan:
        options = tuple(zip(self._fields[2:], self[2:], strict=True))
        return Plan("triton", self.rows, self.columns, self.bands, options)

    @staticmethod
    def of(plan: Plan) -> Tiling:
        return Tiling(plan.rows, plan.columns, **dict(plan.options))

    @property
    def slotted(self) -> list[int]:
        return [i for i in range(self.slots.bit_length()) if self.slots >> i & 1]

    def column_tiles(self, part: Part) -> int:
        return -(-part.width // self.columns)

    def without_tma(self) -> Tiling:
        """The same tile for operands that no descriptor can describe. Their narrow loads need more registers."""
        return self._replace(tma=0, persistent=0, depth=min(self.depth, 32)) if self.tma else self


def shared_bytes(capability: int) -> int:
    """The shared memory that one block may use."""
    return _SHARED_KIB.get(capability, 99) * _KIB


def choose(program: Program, rows: int | None, capability: int) -> Tiling:
    if program.precision != "float32":
        raise Refusal(codes.DTYPE, f"an operand is in {program.precision}")
    period = math.lcm(*(part.period for part in program.parts))
    widest = _WIDEST_GEMM_TILE if program.a else _WIDEST_PASS_TILE
    if period > widest:
        raise Refusal(codes.PAIR_CROSSES_TILE, f"groups of {period} columns do not fit a tile of {widest}")
    bands = 2 if rows is None else 1
    if not program.a:
        return _pass(program, period)._replace(bands=bands)
    bucket = next((bucket for bucket in _ROW_BUCKETS if rows is not None and rows <= bucket), _ROW_BUCKETS[-1])
    if program.is_narrow:
        return _narrow(program, period, bucket, capability)._replace(bands=bands)
    if program.skips == "depth":  # Its shares were counted for the largest tile, and its long K repays a descriptor.
        return _gemm(program, period, _ROW_BUCKETS[-1] * program.shares, capability)._replace(persistent=0)
    tiling = _gemm(program, period, bucket, capability)._replace(bands=bands)
    return _streaming(program, tiling, period, capability) if bucket <= FEW_ROWS and not program.skips else tiling


def neighbours(program: Program, tiling: Tiling) -> list[Tiling]:
    """Variants that need no more shared memory."""
    found = [tiling._replace(persistent=0), tiling._replace(rows=max(16, tiling.rows // 2), warps=4, persistent=0)]
    if tiling.depth > 32:
        found.append(tiling._replace(depth=tiling.depth // 2, stages=tiling.stages + 1))
    if (half := tiling.lanes // 2) >= 64 and all(half % part.period == 0 for part in program.parts):
        found.append(tiling._replace(columns=half, lanes=half, strip=min(tiling.strip, half), persistent=0))
    return found


def _streaming(program: Program, tiling: Tiling, period: int, capability: int) -> Tiling:
    """With few rows the time is that of reading B, so every multiprocessor needs many bytes of it under way."""
    first = program.parts[0]
    itemsize, accumulators = _itemsize(program), len(first.b)
    if itemsize != 2 or not _loads_are_vectors(program, itemsize):
        return tiling
    rows = tiling.rows
    by_columns = any(program.operands[b].transposed for terms in first.b for b in terms)
    lanes = max(64 if by_columns else 32, _power_of_two(period))

    def tiles() -> int:
        return sum(-(-part.width // (lanes // period * period)) for part in program.parts)

    while lanes < 64 and tiles() > 4 * _BUSY_TILES:
        lanes *= 2
    depths = [program.operands[a].width for a in program.a]
    step_bytes = (rows + lanes * accumulators) * itemsize
    stage_bytes = min(_CROWDED_STAGE_BYTES if tiles() > _BUSY_TILES else _STAGE_BYTES, shared_bytes(capability) // 3)
    depth = min(256, max(16, _power_of_two(max(depths))))
    while depth > 32 and depth * step_bytes > stage_bytes:
        depth //= 2
    splits = 1
    while splits < _MOST_SPLITS and tiles() * splits < _BUSY_TILES and sum(depths) * step_bytes > splits * _SHARE_BYTES:
        splits *= 2
    return tiling._replace(
        columns=lanes // period * period,
        lanes=lanes,
        strip=lanes,
        warps=4 if rows * lanes * accumulators <= 64 * 64 else 8,
        depth=depth,
        stages=min(5, shared_bytes(capability) // (depth * step_bytes)),
        splits=splits,
        eager_loads=int(rows * lanes <= 64 * 64),
        overlap=int(capability >= 90),
    )


def _narrow(program: Program, period: int, bucket: int, capability: int) -> Tiling:
    """The time is that of reading A, so a descriptor gains nothing. With no mask, a step can be twice as deep."""
    along_rows = program.skips == "depth"
    tiling = _gemm(program, period, _ROW_BUCKETS[-1] if along_rows else bucket, capability)
    rows = BLOCK if along_rows else min(tiling.rows, 64)
    depth = min(tiling.depth, 64)
    fits = tiling.stages * (rows + tiling.lanes) * 2 * depth * _itemsize(program) <= shared_bytes(capability)
    depth *= 1 + (depth == 64 and program.mask is None and fits)
    return tiling._replace(rows=rows, depth=depth, warps=max(4, rows // 16), tma=0, persistent=0)


def _pass(program: Program, period: int) -> Tiling:
    """Wide, flat tiles: whole cache lines, and few partial sums in a row. Work on columns wants tall ones.

    A gather into segments reads each row several times, far apart. The cache can keep a strip of them for that long.
    """
    summed, transposes = (any(getattr(x, kind) for x in program.outputs) for kind in ("by_columns", "transposed"))
    elements, widest = (8192, 128) if transposes or (summed and period > 1) else (4096, 64) if summed else (2048, 1024)
    downwards = program.segmented and not (summed or transposes) and any(x.role == "lookup" for x in program.operands)
    widest, narrowest = _GATHERED_LANES if downwards else widest, max(16, _power_of_two(period))

    def cost(lanes: int) -> float:
        """The lanes computed for one row, and a charge for each tile, which stands for its partial sums."""
        return sum(-(-part.width // (lanes // period * period)) * (lanes + 32) for part in program.parts)

    lanes = min((narrowest << i for i in range(max(widest // narrowest, 1).bit_length())), key=cost)
    rows = min(max(elements // lanes, 1), BLOCK if program.skips else elements)
    rows = BLOCK if transposes else rows
    warps = min(max(rows * lanes // 1024, 4), 16)
    return Tiling(rows, lanes // period * period, lanes, lanes, warps, downwards=int(downwards))


def _gemm(program: Program, period: int, bucket: int, capability: int) -> Tiling:
    itemsize, accumulators = _itemsize(program), len(program.parts[0].b)
    promoted = program.is_fp8 and program.skips == "depth"  # which takes a second accumulator
    tf32 = itemsize == 4 and capability >= 80 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    vectors = _loads_are_vectors(program, itemsize)

    # The most accumulator elements that a block's registers hold, beside what its loads need.
    if itemsize == 4 and not tf32:
        capacity = 64 * 64
    elif itemsize == 2 and vectors and capability in _WIDE_CORES and not promoted:
        capacity = 128 * 256
    else:
        capacity = 128 * 128
    rows, lanes = _shape(program, period, bucket, capacity // _power_of_two(accumulators))
    columns = lanes // period * period

    if itemsize == 4 or not vectors:
        depth = 32 if tf32 or itemsize == 2 else 16
    else:
        depth = 128 if rows <= 64 and lanes * accumulators <= 64 and not program.is_fp8 else 64
    depth = min(depth, max(16, _power_of_two(max(program.operands[a].width or BLOCK for a in program.a))))
    limit = shared_bytes(capability)
    while depth > 16 and 3 * (rows + lanes * accumulators) * depth * itemsize > limit:
        depth //= 2
    stages = min(4, limit // ((rows + lanes * accumulators) * depth * itemsize))
    if stages < 2:
        raise Refusal(codes.PROGRAM, f"{accumulators} accumulators of {lanes} columns do not fit shared memory")

    # A descriptor costs the host some microseconds at each launch, which only a long kernel earns back.
    tma = capability in _WIDE_CORES and itemsize == 2 and vectors and bucket > 512 and columns % 8 == 0
    large = rows * lanes * accumulators > 128 * 128
    strip = max(64, period) if lanes % period == 0 else lanes
    # Overlapping tiles slows a loop with several accumulators down, and multiplies the buffers of several A's.
    # It also keeps the loop's state alive through the epilogue, which must leave registers for that.
    light = strip <= 64 and all(len(program.whole_tiles(part)) <= 1 and part.width % 8 == 0 for part in program.parts)
    persistent = tma and large and light and capability == 90 and accumulators == len(program.a) == 1
    warps = 8 if rows * lanes * accumulators >= 128 * 128 else 4
    return Tiling(rows, columns, lanes, min(strip, lanes), warps, depth, stages, int(tma), int(persistent), int(tf32))


def _shape(program: Program, period: int, bucket: int, capacity: int) -> tuple[int, int]:
    """The largest tile of at most `capacity` elements that keeps the GPU busy."""
    narrowest = max(32, _power_of_two(period))
    widest = max(narrowest, _power_of_two(max(part.width for part in program.parts)))
    if narrowest % period and _WIDEST_GEMM_TILE // period == 2 * (128 // period):
        widest = min(widest, 128)  # such groups cannot be cut into strips, and a wider tile would hold no more of them
    for rows, lanes in ((128, 256), (128, 128), (128, 64), (64, 64), (64, 32)):
        lanes = min(max(lanes, narrowest), widest)
        fitted = max(16, min(rows, bucket, capacity // lanes))
        tiles = bucket // fitted * sum(-(-part.width // (lanes // period * period)) for part in program.parts)
        if fitted == rows and tiles >= _BUSY_TILES:
            break
    return fitted, lanes


def _loads_are_vectors(program: Program, itemsize: int) -> bool:
    """Whether contiguous A and B operands would have rows of whole 16-byte vectors."""
    extents = [program.operands[a].width for a in program.a if not program.operands[a].transposed]
    for part in program.parts:
        operands = [program.operands[b] for terms in part.b for b in terms]
        extents += [part.width if operand.transposed else operand.width for operand in operands]
    return all(extent * itemsize % (VECTOR_BYTES << program.is_fp8) == 0 for extent in extents)


def _itemsize(program: Program) -> int:
    """A pair of elements in FP8 counts as one."""
    return max(ITEMSIZE[program.operands[program.a[0]].dtype], 2)


def _power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()

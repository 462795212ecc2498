"""The GEMM: one warp feeds a ring of shared-memory stages, and two warpgroups multiply from it."""

from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from coda_inductor.epilogue.program import FP8, Part
from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.context import Context
from coda_inductor.lowering.cute.copies import Box
from coda_inductor.lowering.cute.dsl import divide
from coda_inductor.lowering.cute.schedule import Tile, Walk
from coda_inductor.lowering.cute.tiling import K_BYTES, MMA_ROWS, WARP_ROWS, Placement, half_stages

_INSTRUCTIONS = 4
"""For one stage."""
_RUN = 8
"""The stages that FP8's tensor cores add up before a sum over rows is promoted. They keep only 14 bits of it."""


def operand_box(placement: Placement, index: int) -> Box:
    """What one copy brings of an A or B operand. Two multiprocessors that share a tile each fetch half, for both."""
    operand = placement.program.operands[index]
    is_a = operand.role == "a"
    extent, sharers = (
        (placement.rows, placement.tiling.cluster_n) if is_a else (placement.columns, placement.tiling.cluster_m)
    )
    direction = "multicast" if sharers > 1 else "load"
    if operand.transposed:
        return Box(placement.depth(index) // sharers, 32 if extent % 64 else 64, operand.dtype, direction)
    return Box(extent // sharers, placement.depth(index), operand.dtype, direction)


def produce(context: Context) -> None:
    """Loads every stage of every tile of this multiprocessor, in the order that the warpgroups take them."""
    placement, program = context.placement, context.program
    walk = Walk(context.schedule)
    with walk.tiles() as tile:

        def load_part(part: int, index: Any) -> None:
            done = tile.start
            for term, (a, k_tiles) in enumerate(zip(program.a, tile.k_tiles, strict=True)):
                with dsl.loop(0, k_tiles) as k:
                    step = context.schedule.step(tile, k)
                    stage = _acquire(context, done + k)
                    with cute.arch.elect_one():
                        cute.arch.mbarrier_arrive_and_expect_tx(
                            dsl.barrier_at(context.full(stage)), placement.stage_bytes
                        )
                    _load(context, tile, a, stage, stage * (placement.rows * K_BYTES), tile.m, placement.rows, step)
                    for j, b in enumerate(program.parts[part].b):
                        offset = placement.b_ring + (stage * context.tiling.width + j * placement.columns) * K_BYTES
                        _load(context, tile, b[term], stage, offset, index, placement.columns, step)
                    _prefetch(context, program.parts[part], tile.m, index, tile.stop - 1 - (done + k))
                done += k_tiles

        context.schedule.in_part(tile, load_part)
    if placement.cluster > 1:  # The neighbour releases stages in our shared memory, which must outlive that.
        with dsl.loop(0, placement.stages) as k:
            _acquire(context, walk.stop + k)


def _acquire(context: Context, count: Any) -> Any:
    lap, stage = divide(count, context.placement.stages)
    cute.arch.mbarrier_wait(dsl.barrier_at(context.empty(stage)), (lap & 1) ^ 1)
    return stage


def _prefetch(context: Context, part: Part, m: Any, index: Any, left: Any) -> None:
    """Spreads the epilogue's reads of memory over the last stages, of which `left` are still to be loaded.

    An epilogue has few loads under way, so it would wait for memory again and again. The L2 cache answers sooner.
    """
    placement, tiling = context.placement, context.tiling
    tiles = context.program.whole_tiles(part)
    if not (tiling.prefetch and tiles):
        return
    band, between = divide(left, tiling.prefetch)
    with dsl.when((band < placement.rows // WARP_ROWS) & (between == 0)):
        for start in range(0, placement.columns, tiling.step):
            for i in tiles:
                context.copiers[i].prefetch(m * placement.rows + band * WARP_ROWS, index * placement.columns + start)


def _load(context: Context, tile: Tile, operand: int, stage: Any, offset: Any, index: Any, extent: int, k: Any) -> None:
    copier = context.copiers[operand]
    copier = copier.of(tile.segment) if context.program.operands[operand].stacked else copier
    share = context.schedule.rank * copier.box.rows if copier.box.direction == "multicast" else 0
    address, k = context.shared + offset + share * copier.box.row_bytes, k * context.placement.depth(operand)
    if not context.program.operands[operand].transposed:
        copier.load(address, index * extent + share, k, context.full(stage))
        return
    for start in range(0, extent, copier.box.columns):
        copier.load(address + start * K_BYTES, k + share, index * extent + start, context.full(stage))


class Multiplier:
    """One warpgroup's product for one tile, in three steps, between which ping-pong passes the turn."""

    def __init__(self, context: Context, tile: Tile) -> None:
        self.context, self._tile, program = context, tile, context.program
        shape = self._mma(0, False).partition_shape_C((context.tiling.rows, context.tiling.width))
        self._accumulator = cute.make_rmem_tensor(shape, Float32)
        self._high = None
        """The leading bits of a long sum in FP8, as pairs in bf16. A second accumulator would not fit."""
        if program.is_fp8 and program.skips == "depth":
            self._high = cute.make_rmem_tensor((cute.size(self._accumulator) // 2,), Int32)
            self._high.fill(0)

    def issue(self) -> None:
        """Starts every multiplication. Those of the last stage are still running afterwards."""
        dtypes = [self.context.program.operands[a].dtype for a in self.context.program.a]
        start, stop = self._tile.start + 1, self._tile.start
        self._multiply(0, self._tile.start, first=True)
        for term, steps in enumerate(self._tile.k_tiles):
            stop += steps
            if dtypes[term + 1 : term + 2] != [dtypes[term]]:
                (self._run if self._high is None else self._promoted_runs)(term, start, stop)
                start = stop

    def finish(self) -> Any:
        """The accumulator's registers: for each 64 rows, for each 8 columns, two rows of two columns."""
        warpgroup.wait_group(0)
        self._release(self._tile.stop - 1)
        for i in range(0 if self._high is None else cute.size(self._high)):
            self._accumulator[2 * i], self._accumulator[2 * i + 1] = self._whole(i)
        return self._accumulator

    def _run(self, term: int, start: Any, stop: Any) -> None:
        with dsl.loop(start, stop) as count:
            self._multiply(term, count, first=False)
            warpgroup.wait_group(1)
            self._release(count - 1)

    def _promoted_runs(self, term: int, start: Any, stop: Any) -> None:
        """No bit is lost, and the accumulator stays small. One warpgroup multiplies while the other promotes."""
        assert self._high is not None
        with dsl.loop(start - self.context.warpgroup * (_RUN // 2), stop, _RUN) as at:
            self._run(term, dsl.select(at < start, start, at, Int32), dsl.smallest(at + _RUN, stop))
            warpgroup.wait_group(0)
            for i in range(cute.size(self._high)):
                whole = self._whole(i)
                self._high[i] = high = dsl.pack(*whole, "bfloat16")
                for j, leading in enumerate(dsl.unpack(high, "bfloat16")):
                    self._accumulator[2 * i + j] = whole[j] - leading

    def _whole(self, pair: int) -> tuple[Any, Any]:
        assert self._high is not None
        first, second = dsl.unpack(self._high[pair], "bfloat16")
        return first + self._accumulator[2 * pair], second + self._accumulator[2 * pair + 1]

    def _operands(self, term: int) -> tuple[int, int]:
        return self.context.program.a[term], self.context.program.parts[0].b[0][term]

    def _mma(self, term: int, accumulate: bool) -> Any:
        context = self.context
        a, b = (context.program.operands[i] for i in self._operands(term))
        majors = (OperandMajorMode.MN if operand.transposed else OperandMajorMode.K for operand in (a, b))
        shape = (MMA_ROWS, context.tiling.width, context.placement.depth(context.program.a[term]) // _INSTRUCTIONS)
        dtype, rest = dsl.DTYPES[a.dtype], (Float32, shape, warpgroup.OperandSource.SMEM, *majors)
        operation = warpgroup.MmaF8Op(dtype, dtype, *rest) if a.dtype == FP8 else warpgroup.MmaF16BF16Op(dtype, *rest)
        mma = cute.make_tiled_mma(cute.make_mma_atom(operation))
        mma.set(warpgroup.Field.ACCUMULATE, accumulate)
        return mma

    def _multiply(self, term: int, count: Any, first: bool) -> None:
        context, placement, tiling = self.context, self.context.placement, self.context.tiling
        lap, stage = divide(count, placement.stages)
        own_rows, (a, b) = 0 if tiling.pingpong else context.warpgroup * tiling.rows, self._operands(term)
        left = self._staged(a, (stage * placement.rows + own_rows) * K_BYTES, tiling.rows)
        right = self._staged(b, placement.b_ring + stage * (tiling.width * K_BYTES), tiling.width)
        mma = self._mma(term, True)
        left = mma.make_fragment_A(mma.get_slice(0).partition_A(left))
        right = mma.make_fragment_B(mma.get_slice(0).partition_B(right))
        cute.arch.mbarrier_wait(dsl.barrier_at(context.full(stage)), lap & 1)
        warpgroup.fence()
        for k in range(_INSTRUCTIONS // 2 if a in half_stages(context.program) else _INSTRUCTIONS):  # Zeros follow.
            step = self._mma(term, False) if first and k == 0 else mma
            cute.gemm(step, self._accumulator, left[None, None, k], right[None, None, k], self._accumulator)
        warpgroup.commit_group()

    def _staged(self, operand: int, offset: Any, extent: int) -> Any:
        box, depth = self.context.copiers[operand].box, self.context.placement.depth(operand)
        if self.context.program.operands[operand].transposed:
            shape, stride = ((box.columns, extent // box.columns), depth), ((1, box.columns * depth), box.columns)
            layout = cute.make_layout(shape, stride=stride)
        else:
            layout = cute.make_layout((extent, depth), stride=(depth, 1))
        pointer = dsl.shared(self.context.shared + offset, dsl.DTYPES[box.dtype], 1024)
        return cute.make_tensor(cute.recast_ptr(pointer, box.swizzle), layout)

    def _release(self, count: Any) -> None:
        """Tells each producer that writes to a stage that this warp has read it."""
        context = self.context
        barrier = dsl.barrier_at(context.empty(divide(count, context.placement.stages)[1]))
        with dsl.when(context.lane < context.placement.cluster):
            cute.arch.mbarrier_arrive(barrier, context.lane if context.placement.cluster > 1 else None)

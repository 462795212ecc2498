"""The GEMM: one warp feeds a ring of shared-memory stages, and two warpgroups multiply from it."""

from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from coda_inductor.epilogue.program import Part
from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.context import Context
from coda_inductor.lowering.cute.copies import Box
from coda_inductor.lowering.cute.dsl import divide
from coda_inductor.lowering.cute.schedule import Tile, Walk
from coda_inductor.lowering.cute.tiling import K_BYTES, MMA_ROWS, TILE_K, WARP_ROWS, Placement

_MMA_K = 16


def operand_box(placement: Placement, index: int) -> Box:
    """What one copy brings of an A or B operand. Two multiprocessors that share a tile each fetch half, for both."""
    operand = placement.program.operands[index]
    is_a = operand.role == "a"
    extent, sharers = (
        (placement.rows, placement.tiling.cluster_n) if is_a else (placement.columns, placement.tiling.cluster_m)
    )
    direction = "multicast" if sharers > 1 else "load"
    if operand.transposed:
        return Box(TILE_K // sharers, 32 if extent % 64 else 64, operand.dtype, direction)
    return Box(extent // sharers, TILE_K, operand.dtype, direction)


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
    address = context.shared + offset + share * copier.box.row_bytes
    if not context.program.operands[operand].transposed:
        copier.load(address, index * extent + share, k * TILE_K, context.full(stage))
        return
    for start in range(0, extent, copier.box.columns):
        copier.load(address + start * K_BYTES, k * TILE_K + share, index * extent + start, context.full(stage))


class Multiplier:
    """One warpgroup's product for one tile, in three steps, between which ping-pong passes the turn."""

    def __init__(self, context: Context, tile: Tile) -> None:
        self.context = context
        program, tiling = context.program, context.tiling
        self._a, self._b = program.a[0], program.parts[0].b[0][0]
        majors = (
            OperandMajorMode.MN if program.operands[i].transposed else OperandMajorMode.K for i in (self._a, self._b)
        )
        self._dtype = dsl.DTYPES[program.operands[self._a].dtype]
        shape = (MMA_ROWS, tiling.width, _MMA_K)
        self._operation = warpgroup.MmaF16BF16Op(self._dtype, Float32, shape, warpgroup.OperandSource.SMEM, *majors)
        shape = self._mma(False).partition_shape_C((tiling.rows, tiling.width))
        self._accumulator = cute.make_rmem_tensor(shape, Float32)
        self._start, self._stop = tile.start, tile.stop

    def issue(self) -> None:
        """Starts every multiplication. Those of the last stage are still running afterwards."""
        self._multiply(self._start, first=True)
        with dsl.loop(self._start + 1, self._stop) as count:
            self._multiply(count, first=False)
            warpgroup.wait_group(1)
            self._release(count - 1)

    def finish(self) -> Any:
        """The accumulator's registers: for each 64 rows, for each 8 columns, two rows of two columns."""
        warpgroup.wait_group(0)
        self._release(self._stop - 1)
        return self._accumulator

    def _mma(self, accumulate: bool) -> Any:
        mma = cute.make_tiled_mma(cute.make_mma_atom(self._operation))
        mma.set(warpgroup.Field.ACCUMULATE, accumulate)
        return mma

    def _multiply(self, count: Any, first: bool) -> None:
        context, placement, tiling = self.context, self.context.placement, self.context.tiling
        lap, stage = divide(count, placement.stages)
        own_rows = 0 if tiling.pingpong else context.warpgroup * tiling.rows
        a = self._staged(self._a, (stage * placement.rows + own_rows) * K_BYTES, tiling.rows)
        b = self._staged(self._b, placement.b_ring + stage * (tiling.width * K_BYTES), tiling.width)
        mma = self._mma(True)
        a, b = (
            mma.make_fragment_A(mma.get_slice(0).partition_A(a)),
            mma.make_fragment_B(mma.get_slice(0).partition_B(b)),
        )
        cute.arch.mbarrier_wait(dsl.barrier_at(context.full(stage)), lap & 1)
        warpgroup.fence()
        for k in range(TILE_K // _MMA_K):
            step = self._mma(False) if first and k == 0 else mma
            cute.gemm(step, self._accumulator, a[None, None, k], b[None, None, k], self._accumulator)
        warpgroup.commit_group()

    def _staged(self, operand: int, offset: Any, extent: int) -> Any:
        box = self.context.copiers[operand].box
        if self.context.program.operands[operand].transposed:
            shape, stride = ((box.columns, extent // box.columns), TILE_K), ((1, box.columns * TILE_K), box.columns)
            layout = cute.make_layout(shape, stride=stride)
        else:
            layout = cute.make_layout((extent, TILE_K), stride=(TILE_K, 1))
        pointer = dsl.shared(self.context.shared + offset, self._dtype, 1024)
        return cute.make_tensor(cute.recast_ptr(pointer, box.swizzle), layout)

    def _release(self, count: Any) -> None:
        """Tells each producer that writes to a stage that this warp has read it."""
        context = self.context
        barrier = dsl.barrier_at(context.empty(divide(count, context.placement.stages)[1]))
        with dsl.when(context.lane < context.placement.cluster):
            cute.arch.mbarrier_arrive(barrier, context.lane if context.placement.cluster > 1 else None)

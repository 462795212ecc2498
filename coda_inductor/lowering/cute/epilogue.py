"""Takes one tile's accumulator through a part of the program.

Each warp works alone on its 16 of every 64 rows, a *step* of columns at a time, with its own bulk copies in and out.
The warps meet at no barrier here.
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from coda_inductor.epilogue.program import ITEMSIZE
from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.context import Context
from coda_inductor.lowering.cute.copies import Box
from coda_inductor.lowering.cute.dsl import divide
from coda_inductor.lowering.cute.reductions import Place, reduction
from coda_inductor.lowering.cute.schedule import Tile
from coda_inductor.lowering.cute.tiling import MMA_ROWS, WARP_ROWS, WARPS, Tiling, is_ragged
from coda_inductor.lowering.cute.values import Values, own_columns


def store_box(tiling: Tiling, dtype: str) -> Box:
    return Box(WARP_ROWS, tiling.step, dtype, "store", bool(tiling.streaming))


class Epilogue:
    def __init__(self, context: Context, tile: Tile, part: int, index: Any) -> None:
        self.context, self.placement, self.tiling, self.tile = context, context.placement, context.tiling, tile
        self.part = context.program.parts[part]
        self._first_output = len(context.program.operands) + sum(len(p.outputs) for p in context.program.parts[:part])
        self._loads = self.placement.loads(self.part)
        self._vectors = self.placement.vectors(self.part)
        self._vector_base = (
            context.shared + self.placement.vector_base + context.warpgroup * self.placement.vector_bytes
        )
        worker = 0 if self.tiling.pingpong else context.warpgroup
        self._warp = (context.warpgroup if self.placement.owners > 1 else 0) * WARPS + context.warp
        self._phase = (tile.turn >> 1 if self.tiling.overlap else tile.turn) & 1
        self._warpgroup_row = tile.m * self.placement.rows + worker * self.tiling.rows
        self._warp_row = self._warpgroup_row + context.warp * WARP_ROWS
        self._blocks = self.tiling.rows // MMA_ROWS
        arguments = context.arguments
        self.place = Place(
            lane=context.lane,
            rows=arguments.rows,
            width=arguments.widths[part],
            first_row=self._warp_row + (context.lane >> 2),
            first_column=index * self.placement.columns,
            tile_index=index,
            band=tile.m * (WARPS * self.placement.workers) + worker * WARPS + context.warp,
            band_exists=tile.m * self.placement.rows < arguments.rows,
            ragged=is_ragged(self.part),
        )

    def fetch_vectors(self) -> None:
        """Starts to copy the tile's stretch of each vector. Places past a vector's end repeat its last values."""
        context, place = self.context, self.place
        for name, _, attrs in self.part.ops:
            if name not in ("row", "column"):
                continue
            itemsize = ITEMSIZE[context.program.operands[attrs[0]].dtype]
            first, length, end, chunk = (
                (self._warpgroup_row, self.tiling.rows, place.rows, 1)
                if name == "row"
                else (place.first_column, self.placement.columns, place.width, 16 // itemsize)
            )
            address = context.arguments.addresses[attrs[0]]
            if stack := context.arguments.stacks.get(attrs[0]):
                address += Int64(self.tile.segment) * stack[1] * itemsize
            for start in range(0, length, 128 * chunk):
                offset = context.thread * chunk + start
                source = address + Int64(dsl.smallest(first + offset, (end - 1) & -chunk)) * itemsize
                with dsl.when(offset < length):
                    dsl.copy_async(self._vector(attrs[0], offset), source, chunk * itemsize)

    def fetch_tiles(self) -> None:
        """Starts the first steps' tile loads. The warp's slots must be free."""
        if self._loads:
            for step in range(self.tiling.load_slots):
                self._fetch(step)
        elif self.placement.step_barriers:  # Another part loads tiles, and every barrier must turn once for each tile.
            with dsl.when(self.context.lane < self.placement.steps):
                cute.arch.mbarrier_arrive(dsl.barrier_at(self._barrier(self.context.lane)))

    def run(self, accumulator: Any) -> None:
        self._accumulator = accumulator
        values = Values(self.part, self._leaf)
        addresses = self.context.arguments.addresses
        outputs = list(enumerate(self.part.outputs, self._first_output))
        stores = [(buffer, x.value, store_box(self.tiling, x.dtype)) for buffer, x in outputs if x.sink == "store"]
        reductions = [reduction(self.part, x, self.place, addresses[i]) for i, x in outputs if x.sink != "store"]
        for step in range(self.placement.steps):
            start, block = step // self._blocks * self.tiling.step, step % self._blocks
            if self._loads:
                cute.arch.mbarrier_wait(dsl.barrier_at(self._barrier(step)), self._phase)
            if stores:
                cute.arch.cp_async_bulk_wait_group(self.tiling.store_slots - 1, read=True)
                cute.arch.sync_warp()
            for c in range(start, start + self.tiling.step, 16):
                for index, (_, value, box) in enumerate(stores):
                    self._write(values, value, self._store_buffer(step, index), box, block, c)
                for each, value in reductions:
                    for r in (2 * block, 2 * block + 1):
                        each.add(r, {column: values.at(value, r, column) for column in own_columns(c, c + 16)})
            if stores or self._loads:
                cute.arch.fence_proxy("async.shared", space="cta")
                cute.arch.sync_warp()
            for index, (buffer, _, box) in enumerate(stores):
                self._store(buffer, box, self._store_buffer(step, index), *self._corner(step))
            if stores:
                cute.arch.cp_async_bulk_commit_group()
            self._fetch(step + self.tiling.load_slots)
            if block == self._blocks - 1:
                for each, _ in reductions:
                    each.end_columns()
        for each, _ in reductions:
            each.end_tile()

    def _store(self, buffer: int, box: Box, source: Any, row: Any, column: Any) -> None:
        """The shares of a product lie below one another."""
        if self.place.ragged:
            address, place = self.context.arguments.addresses[buffer], self.place
            address += Int64(self.tile.segment) * Int64(place.rows) * Int64(place.width) * ITEMSIZE[box.dtype]
            return box.store_by_elements(source, address, (row, column), (place.rows, place.width), place.lane)
        copier, program = self.context.copiers[buffer], self.context.program
        if program.stacks_output:
            return copier.of(self.tile.segment).store(source, row, column)
        shared = program.skips == "depth"
        with dsl.when(not shared or row < self.place.rows):
            copier.store(source, row + self.tile.segment * self.place.rows if shared else row, column)

    def _corner(self, step: int) -> tuple[Any, Any]:
        across, down = divmod(step, self._blocks)
        return self._warp_row + down * MMA_ROWS, self.place.first_column + across * self.tiling.step

    def _barrier(self, step: Any) -> Any:
        return self.context.step_barrier(self._warp * self.placement.steps + step)

    def _vector(self, operand: int, index: Any) -> Any:
        itemsize = ITEMSIZE[self.context.program.operands[operand].dtype]
        return self._vector_base + self._vectors[operand] + index * itemsize

    def _load_buffer(self, step: int, index: int) -> Any:
        size = self.placement.buffer_bytes(self.placement.load_dtypes(self.part)[index])
        return self.context.shared + self._warp * size + self.placement.load_buffer(self.part, step, index)

    def _store_buffer(self, step: int, index: int) -> Any:
        size = self.placement.buffer_bytes(self.placement.store_dtypes(self.part)[index])
        return self.context.shared + self._warp * size + self.placement.store_buffer(self.part, step, index)

    def _fetch(self, step: int) -> None:
        if not self._loads or step >= self.placement.steps:
            return
        expected = sum(map(self.placement.buffer_bytes, self.placement.load_dtypes(self.part)))
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(dsl.barrier_at(self._barrier(step)), expected)
        row, column = self._corner(step)
        for index, operand in enumerate(self._loads):
            period = self.context.program.operands[operand].width
            wrapped = column if period == self.part.width else divide(column, period)[1]
            self.context.copiers[operand].load(self._load_buffer(step, index), row, wrapped, self._barrier(step))

    def _matrices(self, box: Box, c: int) -> Any:
        """The offset that this lane names, to move the 16 x 16 block at column `c`."""
        lane = self.context.lane
        return box.offset(lane & 15, lane & 16) ^ (c % box.columns * 2)

    def _pair(self, box: Box, r: int, c: int) -> Any:
        """The offset of this thread's columns `c` and ``c + 1``."""
        lane, size = self.context.lane, ITEMSIZE[box.dtype]
        return (box.offset(lane >> 2, (lane & 3) * (2 * size)) ^ (c % box.columns * size)) + r % 2 * 8 * box.row_bytes

    def _write(self, values: Values, value: int, buffer: Any, box: Box, block: int, c: int) -> None:
        corners = _corners(block, c)
        if box.dtype != "float32":
            pairs = [values.packed(value, r, column, box.dtype) for r, column in corners]
            dsl.store_matrices(buffer + self._matrices(box, c), pairs)
            return
        for r, column in corners:
            dsl.store_pair(
                buffer + self._pair(box, r, column), values.at(value, r, column), values.at(value, r, column + 1)
            )

    def _leaf(self, name: str, attribute: Any, r: int, c: int) -> dict[tuple[int, int], Any]:
        lane, even = self.context.lane, c - c % 2
        if name == "accumulator":
            c_all = attribute * self.placement.columns + c
            register = r // 2 * (self.tiling.width // 2) + c_all // 8 * 4 + r % 2 * 2 + c % 2
            return {(r, c): self._accumulator[register]}
        if name == "index":
            return {(r, c): Float32(self.place.first_column + (lane & 3) * 2) + float(c)}
        if name == "row":
            return {(r, c): dsl.load_float(self._vector(attribute, self.place.row(r) - self._warpgroup_row))}
        if name == "lookup":  # A tile's rows read few of its rows, so those stay in the L1 cache.
            (operand, index), width, arguments = attribute, self.place.width, self.context.arguments
            column = dsl.smallest(self.place.first_column + (lane & 3) * 2 + even, width - 2)
            start = arguments.addresses[operand] + Int64(Int32(index)) * arguments.strides[operand] * 4
            return {(r, even + i): x for i, x in enumerate(dsl.load_global_pair(start + Int64(column) * 4))}
        dtype = self.context.program.operands[attribute].dtype
        if name == "column":
            pairs = {(r, even): dsl.load_pair(self._vector(attribute, (lane & 3) * 2 + even), dtype)}
        else:
            box = self.context.copiers[attribute].box
            buffer = self._load_buffer(c // self.tiling.step * self._blocks + r // 2, self._loads.index(attribute))
            if ITEMSIZE[dtype] != 2:
                pairs = {(r, even): dsl.load_pair(buffer + self._pair(box, r, even), dtype)}
            else:
                loaded = dsl.load_matrices(buffer + self._matrices(box, c - c % 16))
                pairs = {at: dsl.unpack(x, dtype) for at, x in zip(_corners(r // 2, c - c % 16), loaded, strict=True)}
        return {(row, column + i): value for (row, column), pair in pairs.items() for i, value in enumerate(pair)}


def _corners(block: int, c: int) -> list[tuple[int, int]]:
    """This thread's four pairs of columns in a 16 x 16 block, in the order of the matrix instructions."""
    return [(r, column) for column in (c, c + 8) for r in (2 * block, 2 * block + 1)]

"""Bulk (TMA) copies of a box between a row-major matrix and swizzled shared memory."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from coda_inductor.epilogue.program import ITEMSIZE
from coda_inductor.lowering.cute import dsl


class Box(NamedTuple):
    """A box's rows are 32, 64 or 128 bytes long, and swizzled over that length."""

    rows: int
    columns: int
    dtype: str
    direction: str
    """``load``, ``multicast`` or ``store``."""
    streaming: bool = False

    @property
    def row_bytes(self) -> int:
        return self.columns * ITEMSIZE[self.dtype]

    @property
    def swizzle(self) -> Any:
        return cute.make_swizzle((self.row_bytes // 16).bit_length() - 1, 4, 3)

    @property
    def layout(self) -> Any:
        return cute.make_layout((self.rows, self.columns), stride=(self.columns, 1))

    def offset(self, row: Any, byte: Any) -> Any:
        """Where that byte of that row lies in shared memory."""
        plain = row * self.row_bytes + byte
        return plain ^ ((plain >> 3) & (self.row_bytes - 16))

    def store_by_elements(self, source: Any, matrix: Any, corner: Any, shape: Any, lane: Any) -> None:
        """For a whole warp, into a contiguous matrix whose rows are not aligned. Neighbouring lanes share a sector."""
        size, across = ITEMSIZE[self.dtype], min(self.columns, 32)
        down, right = dsl.divide(lane, across)
        row, column = corner[0] + down, corner[1] + right
        first, stride = matrix + (Int64(row) * Int64(shape[1]) + Int64(column)) * size, Int64(shape[1]) * size
        places = [(r, c) for r in range(0, self.rows, 32 // across) for c in range(0, self.columns, across)]
        values = [dsl.load_bits(source + self.offset(down + r, (right + c) * size), size) for r, c in places]
        for (r, c), value in zip(places, values, strict=True):
            inside = (shape[0] - row > r) & (shape[1] - column > c)
            dsl.store_global(inside, first + stride * r + c * size, value, size)

    def describe(self, address: Any, rows: Any, columns: Any, stride: Any, stack: Any = None) -> tuple[Any, Any]:
        """On the host: the descriptor of a matrix, and its coordinates. A `stack` is a count and a stride."""
        pointer = cute.make_ptr(dsl.DTYPES[self.dtype], address, cutlass.AddressSpace.gmem, assumed_align=16)
        unit = 16 // ITEMSIZE[self.dtype]
        shape, strides = [rows, columns], [cute.assume(stride, divby=unit), 1]
        if stack is not None:
            shape.append(Int32(stack[0]))
            strides.append(cute.assume(stack[1], divby=unit))
        matrix = cute.make_tensor(pointer, cute.make_layout(tuple(shape), stride=tuple(strides)))
        operation = {
            "load": cpasync.CopyBulkTensorTileG2SOp,
            "multicast": cpasync.CopyBulkTensorTileG2SMulticastOp,
            "store": cpasync.CopyBulkTensorTileS2GOp,
        }[self.direction]()
        swizzled = cute.make_composed_layout(self.swizzle, 0, self.layout)
        atom, coordinates = cpasync.make_tiled_tma_atom(operation, matrix, swizzled, (self.rows, self.columns))
        return atom, coordinates


class Copier(NamedTuple):
    """On the GPU, for a whole warp to call. Loads give zeros past the matrix's edges, and stores stop at them."""

    box: Box
    atom: Any
    coordinates: Any

    def of(self, segment: Any) -> "Copier":
        """For one matrix of a stack."""
        return self._replace(coordinates=self.coordinates[None, None, segment])

    def load(self, address: Any, row: Any, column: Any, barrier: Any) -> None:
        near, far = self._ends(address, row, column)
        both = {"mcast_mask": Int16(0b11)} if self.box.direction == "multicast" else {}
        cute.copy(self.atom, far, near, tma_bar_ptr=dsl.barrier_at(barrier), **both)

    def store(self, address: Any, row: Any, column: Any) -> None:
        cute.copy(self.atom, *self._ends(address, row, column), **self._policy())

    def prefetch(self, row: Any, column: Any) -> None:
        """Brings a box into the L2 cache."""
        cute.prefetch(self.atom, self._ends(Int32(0), row, column)[1])

    def _policy(self) -> dict[str, Any]:
        if not self.box.streaming:
            return {}
        return {"cache_policy": dsl.ptx("createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", [Int64])[0]}

    def _ends(self, address: Any, row: Any, column: Any) -> tuple[Any, Any]:
        box = self.box
        pointer = cute.recast_ptr(dsl.shared(address, dsl.DTYPES[box.dtype], 8 * box.row_bytes), box.swizzle)
        near = cute.make_tensor(pointer, box.layout)
        far = cute.local_tile(cute.domain_offset((row, column), self.coordinates), (box.rows, box.columns), (0, 0))
        ends = cpasync.tma_partition(
            self.atom, 0, cute.make_layout(1), cute.group_modes(near, 0, 2), cute.group_modes(far, 0, 2)
        )
        return ends[0], ends[1]

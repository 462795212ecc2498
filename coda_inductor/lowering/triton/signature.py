"""A kernel's parameters: a pointer for each operand and output, their free strides, and M.

After those come each slotted output's position, length and strides, and the scratch memory of a split along K, or K
itself.
"""

from typing import NamedTuple

from coda_inductor.epilogue.program import FP8, ITEMSIZE, Program
from coda_inductor.lowering.triton.tiling import VECTOR_BYTES, Tiling

Aligned = tuple[bool, ...]
"""For each buffer, whether its rows start on a 16-byte boundary, and end on one if they have a `Buffer.length`.

A kernel is compiled for each that occurs.
"""


class Buffer(NamedTuple):
    name: str
    dtype: str
    role: str
    """An operand's role or an output's sink."""
    width: int
    transposed: bool = False
    stacked: bool = False

    @property
    def strided(self) -> bool:
        return self.role in ("a", "b", "mask", "tile", "lookup") or (self.role == "store" and self.stacked)

    @property
    def strides(self) -> dict[str, int]:
        """The parameter for each axis whose stride is free."""
        found = {f"{self.name}_stride": -1 if self.transposed else -2} if self.strided else {}
        return found | ({f"{self.name}_segment": 0} if self.stacked else {})

    @property
    def length(self) -> str | None:
        """The parameter that says how long its rows are in memory, if that is not fixed."""
        if self.role not in ("a", "b", "mask"):
            return None
        if self.transposed:
            return None if self.role == "b" else "M"
        return None if self.width else "K"

    @property
    def start(self) -> str:
        """An operand's address, for the tile at hand."""
        return self.name + f" + segment * {self.name}_segment" * self.stacked

    @property
    def multiplied(self) -> bool:
        return self.role in ("a", "b")

    @property
    def per_row(self) -> bool:
        """Such a buffer is small, so its alignment is worth no kernel of its own."""
        return self.role in ("partials", "segments", "blocks") or self.role.startswith("row")

    def depth(self, tiling: Tiling) -> int:
        """One step along K of this A or B operand."""
        return tiling.depth * (1 + (self.dtype == FP8))

    def block(self, tiling: Tiling) -> list[int]:
        """The box that a descriptor of this A or B operand copies, in the order of memory."""
        outer = tiling.rows if self.role == "a" else tiling.lanes
        return [1] * self.stacked + [outer, self.depth(tiling)][:: -1 if self.transposed else 1]


class Signature:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.operands = [
            Buffer(
                f"{operand.role}{i}", operand.dtype, operand.role, operand.width, operand.transposed, operand.stacked
            )
            for i, operand in enumerate(program.operands)
        ]
        outputs = [(part, output) for part in program.parts for output in part.outputs]
        self.outputs = [
            Buffer(f"out{i}", out.dtype, out.sink, part.width, stacked=program.stacks_output)
            for i, (part, out) in enumerate(outputs)
        ]
        self.buffers = self.operands + self.outputs
        self.skips = program.skips

    def names(self, tiling: Tiling) -> list[str]:
        strides = [name for buffer in self.buffers for name in buffer.strides]
        return [*(buffer.name for buffer in self.buffers), *strides, "M", *self.extras(tiling)]

    def extras(self, tiling: Tiling) -> dict[str, str]:
        """The parameters after M, with their types."""
        found = {"K": "i32"} if self._program.skips == "depth" else {}
        for name in (self.outputs[i].name for i in tiling.slotted):
            found[f"{name}_position"] = "*i64"
            found |= {f"{name}_{size}": "i64" for size in ("slots", "slot_stride", "row_stride", "group_stride")}
        return found | ({"shares": "*fp32", "arrivals": "*i64"} if tiling.splits > 1 else {})

    def aligned_if_contiguous(self) -> Aligned:
        heights = self._program.heights

        def stride(i: int, buffer: Buffer) -> int:
            return 0 if not buffer.strides else heights.get(i, 0) if buffer.transposed else buffer.width

        return tuple(
            not buffer.per_row and stride(i, buffer) * ITEMSIZE[buffer.dtype] % VECTOR_BYTES == 0
            for i, buffer in enumerate(self.buffers)
        )

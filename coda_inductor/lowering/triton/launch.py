"""Launches a kernel on the GPU, or in Triton's interpreter."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from coda_inductor import torch_private as private
from coda_inductor.epilogue import blocks
from coda_inductor.epilogue.program import BLOCK, ITEMSIZE, Program
from coda_inductor.lowering.plan import Again, capability_of
from coda_inductor.lowering.triton import compiler, kernel
from coda_inductor.lowering.triton.signature import Aligned, Signature
from coda_inductor.lowering.triton.tiling import VECTOR_BYTES, Tiling


class _Launcher:
    def __init__(self, program: Program, tiling: Tiling, processors: int) -> None:
        self.program, self.tiling, self.processors = program, tiling, processors
        self.signature = Signature(program)
        operands = list(enumerate(self.signature.operands))
        self.row_operand, self.count, self.slotted = program.row_operand, len(operands), tiling.slotted
        self.column_tiles = sum(map(tiling.column_tiles, program.parts))
        self.free_axes = [(i, axis) for i, x in enumerate(self.signature.buffers) for axis in x.strides.values()]
        self.open_axes = [(i, int(not buffer.transposed)) for i, buffer in operands if buffer.length]
        self.boxes = [(i, buffer.transposed, buffer.block(tiling)) for i, buffer in operands if buffer.multiplied]

    def describe(self, operands: Sequence[Tensor], arguments: list[Any]) -> Tiling:
        """Puts descriptors of A and B among `arguments` if the tiling wants them and the operands allow them."""
        if not self.tiling.tma:
            return self.tiling
        descriptors = {}
        for i, transposed, box in self.boxes:
            tensor = operands[i]
            shape, strides = list(tensor.shape), list(tensor.stride())
            if transposed:
                shape[-2:], strides[-2] = (shape[-1], shape[-2]), strides[-1]
            odd = any(stride < shape[-1] or stride * tensor.itemsize % VECTOR_BYTES for stride in strides[:-1])
            if odd or tensor.data_ptr() % VECTOR_BYTES:
                return self.tiling.without_tma()
            descriptors[i] = TensorDescriptor(tensor, shape, [*strides[:-1], 1], box)
        for i, descriptor in descriptors.items():
            arguments[i] = descriptor
        return self.tiling

    def grid(self, tiling: Tiling, rows: int) -> int:
        rows = blocks.count(rows) * BLOCK if self.program.skips == "rows" else rows
        tiles = -(-rows // tiling.rows) * self.column_tiles * self.program.shares
        return min(tiles, self.processors) if tiling.persistent else tiles * tiling.splits

    def extras(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Any]:
        """The arguments after M, up to any scratch memory. The slots' positions follow the program's own operands."""
        tiling = self.tiling
        found: list[Any] = [operands[0].shape[1]] if self.program.skips == "depth" else []
        for i, position in zip(self.slotted, operands[self.count :], strict=True):
            axis, strides = tiling.slot_axis, outputs[i].stride()
            found += (position, outputs[i].shape[axis], strides[axis], strides[0], strides[3 - axis])
        return found

    def scratch(self, rows: int) -> tuple[int, int]:
        """For a split along K: how many fp32 shares there are, and how many int64 counts of arrivals."""
        tiling = self.tiling
        tiles = -(-rows // tiling.rows) * self.column_tiles * (tiling.splits > 1)
        return tiles * len(self.program.parts[0].b) * tiling.splits * tiling.rows * tiling.lanes, tiles


class Compiled(_Launcher):
    """Skips Triton's own dispatch, which would inspect every argument at every call."""

    def __init__(self, program: Program, tiling: Tiling) -> None:
        self.device = torch.cuda.current_device()
        properties = torch.cuda.get_device_properties(self.device)
        super().__init__(program, tiling, properties.multi_processor_count)
        self.capability = capability_of(self.device)
        self.by_residue: dict[tuple[int, ...], Callable[..., None]] = {}
        self.by_alignment: dict[tuple[Tiling, Aligned], Callable[..., None]] = {}

    def __call__(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Again | None:
        rows = operands[self.row_operand].shape[0]
        tensors = (*operands[: self.count], *outputs)
        arguments = [tensor.data_ptr() for tensor in tensors]
        arguments += [tensors[i].stride()[axis] for i, axis in self.free_axes]
        residues = [argument % VECTOR_BYTES for argument in arguments]
        residues += [tensors[i].shape[axis] % VECTOR_BYTES for i, axis in self.open_axes]
        tiling = self.describe(operands, arguments)
        key = (tiling.tma, *residues)
        run = self.by_residue.get(key) or self.by_residue.setdefault(key, self.compile(tiling, residues))
        grid, (shares, counts), empty = self.grid(tiling, rows), self.scratch(rows), private.allocator(self.device)
        rest = (*arguments[len(tensors) :], rows, *self.extras(operands, outputs))

        def again(buffers: list[Any]) -> None:
            if counts:
                scratch = empty((shares + 2 * counts,), (1,), torch.float32)
                run(grid, *buffers, *rest, start := scratch.data_ptr(), start + shares * scratch.itemsize)
            else:
                run(grid, *buffers, *rest)

        again(arguments[: len(tensors)])
        return None if tiling.tma or self.slotted else again

    def compile(self, tiling: Tiling, residues: list[int]) -> Callable[..., None]:
        buffers = self.signature.buffers
        offsets = residues[: len(buffers)]
        for (i, _), residue in zip(self.free_axes + self.open_axes, residues[len(buffers) :], strict=True):
            offsets[i] |= residue * ITEMSIZE[buffers[i].dtype]
        aligned = tuple(not x.per_row and not offset % VECTOR_BYTES for x, offset in zip(buffers, offsets, strict=True))
        if (tiling, aligned) not in self.by_alignment:
            compiled = compiler.build(self.program, tiling, aligned, self.capability)
            self.by_alignment[tiling, aligned] = compiler.runner(compiled, self.device)
        return self.by_alignment[tiling, aligned]


class Interpreted(_Launcher):
    def __init__(self, program: Program, tiling: Tiling) -> None:
        super().__init__(program, tiling, processors=3)  # few, so that a persistent block takes several tiles
        self.sources = {variant: kernel.write(program, variant) for variant in (tiling, tiling.without_tma())}

    def __call__(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        rows = operands[self.row_operand].shape[0]
        arguments: list[Any] = [tensor.detach() for tensor in (*operands[: self.count], *outputs)]
        arguments += [arguments[i].stride()[axis] for i, axis in self.free_axes]
        tiling = self.describe(arguments, arguments)
        arguments += (rows, *self.extras(operands, outputs))
        if tiling.splits > 1:
            shares, counts = self.scratch(rows)
            like = operands[self.row_operand]
            arguments += (like.new_empty(shares, dtype=torch.float32), like.new_empty(counts, dtype=torch.int64))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about the arithmetic of masked lanes
            compiler.load(self.sources[tiling])[self.grid(tiling, rows),](*arguments)

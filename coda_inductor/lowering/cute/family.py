"""The CuTe DSL family's side of `coda_inductor.lowering.plan.Family`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coda_inductor import torch_private
from coda_inductor.epilogue.program import ITEMSIZE, Program
from coda_inductor.lowering.cute import cache, defaults, library, limits
from coda_inductor.lowering.cute.tiling import Placement, Tiling
from coda_inductor.lowering.plan import Again, Binary, Launcher, Plan

_SEARCHED = 4
"""Each takes some seconds to compile."""
_LEG_PRODUCTS, _FEWEST_LEGS, _DRIFTING_DEPTH = 2**39, 4, 4096
"""So many multiplications take an H100 about 1.5 ms."""

library.load()  # A family whose library is broken does not import.


def plan(program: Program, rows: int | None, capability: int) -> Plan:
    limits.check(program)
    return defaults.plan(program, rows)


def candidates(program: Program, rows: int, capability: int) -> list[Plan]:
    placements = (Placement(program, tiling) for tiling in defaults.ranked(defaults.Work.of(program, rows)))
    tiles: dict[tuple[int, ...], Plan] = {}
    for placement in placements:
        if placement.refusal() is None:
            tiles.setdefault((placement.rows, placement.columns, placement.workers), placement.plan())
    return list(tiles.values())[:_SEARCHED]


def start_compiling(program: Program, plan: Plan) -> None:
    cache.start(cache.placement_of(program, Tiling.of(plan)))


def legs(rows: int, columns: int, depth: int) -> int:
    """In how many launches a GEMM runs.

    Multiprocessors share A and B in the L2 cache only while they keep in step, and over some milliseconds they drift
    apart. The end of a launch brings them together again. With a short K the cache holds enough to bear the drift.
    """
    count = rows * columns * depth // _LEG_PRODUCTS
    return count if count >= _FEWEST_LEGS and depth >= _DRIFTING_DEPTH else 1


def launcher(program: Program, plan: Plan) -> Launcher:
    tiling = Tiling.of(plan)
    compiled = cache.load(cache.placement_of(program, tiling))
    device = torch.cuda.current_device()
    depths, extents = [program.operands[a].width for a in program.a], [part.width for part in program.parts]
    any_depth, columns = program.skips == "depth", program.columns
    sizes = (torch.cuda.get_device_properties(device).multi_processor_count, tiling.group, program.shares)
    # For each operand: the axis whose stride is free (None for a vector), and the strides that make 16 bytes.
    layouts = [
        (x.transposed - 2, 16 // ITEMSIZE[x.dtype]) if x.role in ("a", "b", "tile", "lookup") else (None, 1)
        for x in program.operands
    ]
    widths = [part.width for part in program.parts for _ in part.outputs]
    ragged = [i for i, x in enumerate(program.operands) if x.role == "column" and x.width % 8]
    row_operand, stream, stacked = program.row_operand, torch_private.current_raw_stream, program.stacked

    def launch(operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Again | None:
        buffers: list[int] = []
        tensors, repeats = [*operands, *outputs], not stacked
        for i, (axis, unit) in enumerate(layouts):
            tensor = tensors[i]
            stride = unit if axis is None else tensor.stride()[axis]
            address = tensor.data_ptr()
            # A bulk copy would read wrong values, with no error.
            if (
                address % 16
                or stride % unit
                or not stride
                or i in ragged
                or (i in stacked and _has_odd_segments(tensor))
            ):
                tensor = tensors[i] = _aligned(tensor, axis)
                address, stride, repeats = tensor.data_ptr(), tensor.stride(axis or 0), False
            buffers += (address, stride)
        for tensor, width in zip(outputs, widths, strict=True):
            buffers += (tensor.data_ptr(), tensor.stride(1) if tensor.dim() == 3 and stacked else width)
        for i in stacked:
            buffers += (len(tensors[i]), tensors[i].stride(0))
        shape = operands[row_operand].shape
        own = shape[1:] if any_depth else depths
        count = legs(shape[0], columns, sum(own))
        numbers = [(leg, count, shape[0], *sizes, *own, *extents) for leg in range(count)]

        def again(addresses: list[int]) -> None:
            moved = buffers.copy()
            moved[::2] = addresses
            for each in numbers:
                compiled(each, moved, stream(device))

        again(buffers[::2])
        return again if repeats else None

    return launch


def _has_odd_segments(stack: Tensor) -> bool:
    return bool(stack.stride(0) * stack.itemsize % 16 or not stack.stride(0))


def _aligned(tensor: Tensor, axis: int | None) -> Tensor:
    """A copy whose rows take up multiples of 16 bytes. `axis` is the one of a matrix whose stride is free."""
    if axis == -1:
        return _aligned(tensor.mT, -2).mT
    *outer, width = tensor.shape
    return tensor.new_empty(*outer, width + -width % (16 // tensor.itemsize))[..., :width].copy_(tensor)


def binary(program: Program, plan: Plan, capability: int) -> Binary:
    return cache.build(cache.placement_of(program, Tiling.of(plan)))[1]


def source(program: Program, plan: Plan) -> tuple[str, str]:
    """The kernel is traced from the program, with no text in between, so this is its PTX."""
    return ".ptx", cache.ptx(cache.placement_of(program, Tiling.of(plan)))

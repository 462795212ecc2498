"""A fixed sample of generated programs on the CuTe kernels. It needs no Hypothesis."""

import itertools
import os

import pytest

from coda_inductor.epilogue.program import ITEMSIZE
from coda_inductor.lowering.choice import family
from coda_inductor.lowering.cute.tiling import K_BYTES, WARP_ROWS, WARPS, Placement, Tiling
from tests.kernels import cases
from tests.properties.programs import for_cute

pytest.importorskip("cutlass")
EXAMPLES = int(os.environ.get("CODA_EXAMPLES", "0"))


@pytest.mark.hopper
@pytest.mark.parametrize("number", range(EXAMPLES or 16))
def test_agrees_with_the_reference(number):
    cases.check(*for_cute(number, "cuda"))


@pytest.mark.parametrize("number", range(EXAMPLES or 2))
def test_compiles(number):
    program, _, plan = for_cute(number, "cpu")
    binary = family("cute").binary(program, plan, 90)
    assert "wgmma" in binary.ptx


def buffers(placement, part):
    """The start and size of all that a tile of `part` keeps in shared memory."""
    tiling, warps = placement.tiling, WARPS * placement.workers
    yield 0, placement.stages * placement.rows * K_BYTES
    yield placement.b_ring, placement.stages * tiling.width * K_BYTES
    for start, dtypes, slots in (
        (placement.load_buffer, placement.load_dtypes(part), tiling.load_slots),
        (placement.store_buffer, placement.store_dtypes(part), tiling.store_slots),
    ):
        for slot, (i, dtype) in itertools.product(range(slots), enumerate(dtypes)):
            yield start(part, slot, i), warps * WARP_ROWS * tiling.step * ITEMSIZE[dtype]
    for warpgroup, op in itertools.product(range(2), (op for op in part.ops if op.name in ("row", "column"))):
        start = placement.vector_base + warpgroup * placement.vector_bytes + placement.vectors(part)[op.attrs[0]]
        length = tiling.rows if op.name == "row" else placement.columns
        yield start, length * ITEMSIZE[placement.program.operands[op.attrs[0]].dtype]
    yield placement.barrier_base, 8 * (2 * placement.stages + placement.step_barriers)


@pytest.mark.parametrize("number", range(EXAMPLES or 16))
def test_buffers_fit_without_overlapping(number):
    program, _, plan = for_cute(number, "cpu")
    placement = Placement(program, Tiling.of(plan))
    for part in program.parts:
        spans = [*sorted(set(buffers(placement, part))), (placement.shared_bytes, 0), (227 * 1024, 0)]
        assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))

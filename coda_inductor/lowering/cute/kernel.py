"""Puts the kernel together: descriptors on the host; on the GPU, who loads, who multiplies, and whose turn it is."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64, cute

from coda_inductor.lowering.cute import dead, dsl, mainloop, schedule
from coda_inductor.lowering.cute.context import Context
from coda_inductor.lowering.cute.copies import Box, Copier
from coda_inductor.lowering.cute.epilogue import Epilogue, store_box
from coda_inductor.lowering.cute.schedule import Arguments, Tile
from coda_inductor.lowering.cute.tiling import WARP_ROWS, WARPS, Placement, is_ragged

_THREADS = 3 * 128
# Named barriers, each the first of a pair: one for each warpgroup.
_MULTIPLY_TURN, _EPILOGUE_TURN, _WARPGROUP = 1, 3, 5


def trace(placement: Placement, options: str) -> Any:
    """Compiles ``launch(sizes, buffers, stream)``, whose integers `Arguments.split` names."""
    program = placement.program
    boxes: dict[int, Box] = {}

    def body(sizes: list, buffers: list, atoms: list, coordinates: list) -> None:
        copiers = {i: Copier(box, *ends) for (i, box), *ends in zip(boxes.items(), atoms, coordinates, strict=True)}
        _run(Context(placement, Arguments.split(program, sizes, buffers), copiers))

    body.__name__ = _name(placement)
    on_gpu = cute.kernel(preprocess=False)(body)

    @cute.jit(preprocess=False)
    def launch(sizes: list, buffers: list, stream: Any) -> None:
        arguments = Arguments.split(program, sizes, buffers)
        described = []
        for i, (box, rows, columns) in _matrices(placement, arguments).items():
            boxes[i] = box
            described.append(
                box.describe(arguments.addresses[i], rows, columns, arguments.strides[i], arguments.stacks.get(i))
            )
        down, across = schedule.clusters(placement, arguments.rows, arguments.widths)
        clusters = dsl.smallest(down * across * arguments.shares, arguments.multiprocessors // placement.cluster)
        on_gpu(sizes, buffers, *map(list, zip(*described, strict=True))).launch(
            grid=[clusters * placement.cluster, 1, 1],
            block=[_THREADS, 1, 1],
            cluster=[placement.cluster, 1, 1],
            smem=placement.shared_bytes,
            stream=stream,
            min_blocks_per_mp=1,
            use_pdl=True,
        )

    sizes = [Int32(0)] * (schedule.SIZES + len(program.a) + len(program.parts))
    buffers = [Int64(0)] * 2 * (program.buffers + len(program.stacked))
    return cute.compile(launch, sizes, buffers, cute.runtime.make_fake_stream(), options=options)


def _name(placement: Placement) -> str:
    """For profiles: the tile, the schedule, and how many A and B operands, tile loads and outputs there are."""
    program, schedule = placement.program, "pingpong" if placement.tiling.pingpong else "cooperative"
    a, b, tiles = (sum(operand.role == role for operand in program.operands) for role in ("a", "b", "tile"))
    outputs = sum(len(part.outputs) for part in program.parts)
    name = f"coda_gemm_{placement.rows}x{placement.tiling.width}_{schedule}_{a}a_{b}b_{tiles}in_{outputs}out"
    return name + "_fp8" * program.is_fp8 + f"_{program.skips}" * bool(program.skips) + "_segments" * program.segmented


def _matrices(placement: Placement, arguments: Arguments) -> dict[int, tuple[Box, Any, Any]]:
    """Each buffer that bulk copies move: its box, and its rows and columns as it lies in memory."""
    program, step = placement.program, placement.tiling.step
    found = {}

    def multiplied(index: int, extent: Any, depth: Any) -> None:
        shape = (depth, extent) if program.operands[index].transposed else (extent, depth)
        found[index] = (mainloop.operand_box(placement, index), *shape)

    for a, depth in zip(program.a, arguments.depths, strict=True):
        multiplied(a, arguments.rows, depth)
    buffer = len(program.operands)
    for part, width in zip(program.parts, arguments.widths, strict=True):
        for accumulator in part.b:
            for b, depth in zip(accumulator, arguments.depths, strict=True):
                multiplied(b, width, depth)
        for index in placement.loads(part):
            operand = program.operands[index]
            box = Box(WARP_ROWS, step, operand.dtype, "load")
            found[index] = (box, arguments.rows, width if index in program.whole_tiles(part) else operand.width)
        for output in part.outputs:
            if output.sink == "store" and not is_ragged(part):
                box = store_box(placement.tiling, output.dtype)
                found[buffer] = (box, arguments.rows * (1 if program.segmented else arguments.shares), width)
            buffer += 1
    return found


def _run(context: Context) -> None:
    _set_up(context)
    context.read_schedule()
    heavy = context.tiling.rows * context.tiling.width > 128 * 128

    def producer() -> None:
        cute.arch.setmaxregister_decrease(24 if heavy else 40)
        with dsl.when(context.warp == 0):
            mainloop.produce(context)
            cute.arch.griddepcontrol_launch_dependents()
        if context.program.skips == "rows":
            with dsl.when((context.warp > 0) & (context.arguments.leg == 0)):
                dead.fill(context)

    def consumer() -> None:
        cute.arch.setmaxregister_increase(240 if heavy else 232)
        _consume(context)
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    dsl.either(context.warpgroup == 2, producer, consumer)


def _set_up(context: Context) -> None:
    """Makes the barriers, while the kernel before this one may still be running, and then waits for it."""
    placement = context.placement
    with dsl.when(context.warpgroup == 0):
        with dsl.when(context.thread < placement.stages):
            cute.arch.mbarrier_init(dsl.barrier_at(context.full(context.thread)), 1)
            readers = WARPS * placement.workers * placement.cluster
            cute.arch.mbarrier_init(dsl.barrier_at(context.empty(context.thread)), readers)
        with dsl.loop(context.thread, placement.step_barriers, 128) as index:
            cute.arch.mbarrier_init(dsl.barrier_at(context.step_barrier(index)), 1)
        cute.arch.mbarrier_init_fence()
    with dsl.when((context.warpgroup == 2) & (context.warp == 0)):
        for copier in context.copiers.values():
            cute.nvgpu.cpasync.prefetch_descriptor(copier.atom)
    if placement.cluster > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_wait()


def _consume(context: Context) -> None:
    """Both warpgroups multiply halves of one tile, or under ping-pong one multiplies while the other runs its epilogue.

    They then pass a turn for the tensor cores between them, and another for the slots if they share those.
    """
    me, pingpong, shared = context.warpgroup, context.tiling.pingpong, context.placement.owners == 1
    turns = [_MULTIPLY_TURN] * pingpong + [_EPILOGUE_TURN] * shared

    def wait(turn: int) -> None:
        if turn in turns:
            cute.arch.barrier(barrier_id=turn + me, number_of_threads=256)

    def hand_over(turn: int) -> None:
        if turn in turns:
            cute.arch.barrier_arrive(barrier_id=turn + 1 - me, number_of_threads=256)

    def epilogue(part: Epilogue) -> None:
        if shared:
            part.fetch_tiles()
        part.run(accumulator)

    for turn in turns:
        with dsl.when(me == 1):
            hand_over(turn)
    with schedule.Walk(context.schedule).tiles(*(me, 2) * pingpong) as tile:
        _fetch_vectors(context, tile)
        if not shared:  # The first tile loads wait behind the mainloop.
            _with_epilogue(context, tile, Epilogue.fetch_tiles)
        multiplier = mainloop.Multiplier(context, tile)
        wait(_MULTIPLY_TURN)
        multiplier.issue()
        hand_over(_MULTIPLY_TURN)
        accumulator = multiplier.finish()
        cute.arch.cp_async_wait_group(0)
        wait(_EPILOGUE_TURN)
        if not shared:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            if context.placement.vector_bytes:
                _meet(context)
        _with_epilogue(context, tile, epilogue)
        if shared:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        hand_over(_EPILOGUE_TURN)
    for turn in turns:  # Every turn that is handed over is taken, before anyone leaves.
        with dsl.when((context.schedule.turns & 1) == me):
            wait(turn)


def _fetch_vectors(context: Context, tile: Tile) -> None:
    if context.placement.vector_bytes:
        _meet(context)  # The last tile's vectors have been read.
        _with_epilogue(context, tile, Epilogue.fetch_vectors)
        cute.arch.cp_async_commit_group()


def _meet(context: Context) -> None:
    cute.arch.barrier(barrier_id=_WARPGROUP + context.warpgroup, number_of_threads=128)


def _with_epilogue(context: Context, tile: Tile, body: Callable[[Epilogue], None]) -> None:
    context.schedule.in_part(tile, lambda part, index: body(Epilogue(context, tile, part, index)))

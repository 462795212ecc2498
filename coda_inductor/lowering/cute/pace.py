"""Keeps the multiprocessors abreast, so that what one has loaded is still in the L2 cache when the next asks for it.

Left alone they drift apart over a long kernel, and read A and B from memory several times. So after each *lap* of
stages a cluster counts itself in a word of global memory, and naps if the count shows it to be a whole lap ahead of the
mean. Nothing waits for anything, and no result depends on the word. A launch with no word (address 0) keeps no pace.

Only ping-pong does this. Cooperative tiles drift little, and have too few stages to hide the count's round trip.
"""

from typing import Any

from cutlass import Int32, cute

from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.context import Context, divide

_LAP = 16
_NAP_NS = 1500
_HOPELESS = 4
"""This many laps ahead, the others are not slow but absent: another kernel has their multiprocessors."""


def start(context: Context) -> None:
    word = context.arguments.addresses[-1]
    if context.tiling.pingpong:
        with dsl.when((word != 0) & (cute.arch.block_idx()[0] == 0)), cute.arch.elect_one():
            dsl.ptx("st.relaxed.gpu.global.u32 [$0], 0;", [], word, memory=True)


def keep(context: Context, turn: Any, count: Any) -> None:
    """For the producer, once it has asked for stage `count`. Near the end some have finished, and the mean is off."""
    if not context.tiling.pingpong:
        return
    word, (laps, stage) = context.arguments.addresses[-1], divide(count, _LAP)
    with dsl.when((stage == _LAP - 1) & (word != 0) & (context.rank == 0) & (turn < context.turns - 1)):
        # Without a branch of its own, so that the producer's loop stays in the registers that a warp shares.
        add = "{.reg .pred p; setp.eq.s32 p, $2, 0; mov.b32 $0, 0; @p atom.relaxed.gpu.global.add.u32 $0, [$1], 1;}"
        (counted,) = dsl.ptx(add, [Int32], word, context.lane, memory=True)
        lead = laps * context.clusters - cute.arch.make_warp_uniform(counted)
        with dsl.when((lead > 0) & (lead < _HOPELESS * context.clusters)):
            dsl.ptx("nanosleep.u32 $0;", [], _NAP_NS + ((_NAP_NS * dsl.smallest(lead, 32)) >> 4), memory=True)

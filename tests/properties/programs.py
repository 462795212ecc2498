"""Generates epilogue programs and their operands. `pick` chooses one of a sequence."""

import functools
import operator
import random

from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.derivative import gradients
from coda_inductor.epilogue.language import (
    call,
    column_index,
    column_peak,
    column_sum,
    gemm,
    group_sum,
    partner,
    row_logsumexp,
    row_peak,
    row_sum,
    store,
)
from coda_inductor.epilogue.program import Pairing
from coda_inductor.findings import Refusal
from coda_inductor.lowering.choice import family
from tests.kernels.cases import BF16, FP16, FP32, FP32_NOISE, Data

MAPS = [
    operator.add,
    operator.sub,
    lambda x, y: x * y * 0.25,
    lambda x, y: x / (y * y + 1.0),
    lambda x, y: 0.5 - x,
    *(functools.partial(call, name) for name in ("maximum", "minimum")),
    *(lambda x, y, name=name: call(name, x) for name in ("neg", "abs", "sigmoid", "tanh", "erf", "ndtr")),
    *(lambda x, y, name=name: call(name, x * 0.25) for name in ("sin", "cos")),
    *(lambda x, y, name=name: call(name, x * x + 0.5) for name in ("log", "log1p", "sqrt", "rsqrt")),
    *(lambda x, y, name=name: call(name, -call("abs", x)) for name in ("exp", "expm1")),
    lambda x, y: gradients(x * call("sigmoid", x), y, [x])[0],
]
PAIRINGS = [None, Pairing(32, 64, 64), Pairing(1, 32, 32), Pairing(8, 16, 16), Pairing(16, 32, 80), Pairing(8, 32, 48)]
UNRULY_PAIRINGS = [Pairing(3, 6, 6), Pairing(2, 8, 10), Pairing(1, 2, 3), Pairing(10, 20, 20)]


def generate(pick, device, unruly):
    """A program and its operands.

    An `unruly` one may have odd sizes, fp32 GEMMs, a mask or no GEMM, which only Triton takes.
    """
    rows = pick([19, 1, 2, 16, 17, 64, 65, 131] + [257, 1031] * (not unruly))
    dtype, layout = pick([BF16, FP16] + [FP32] * unruly), pick(["contiguous", "strided", "misaligned"])
    data, transposed = Data(rows, dtype, layout, device), [pick([False, False, True]), pick([False, True])]
    depths = [pick([16, 8, 64, 72, 136] + [1, 7, 67] * unruly) for _ in range(pick([1, 1, 2, 3] + [0] * unruly))]
    lefts, count = [data.a(depth, transposed[0]) for depth in depths], pick([1, 1, 2] + [3] * unruly)
    pairing = pick([None, None, *PAIRINGS, *UNRULY_PAIRINGS * unruly])

    keep = (
        data.a(depths[0], transposed[0]) > -0.5 if unruly and len(lefts) == 1 and pick([False, False, True]) else None
    )

    def part():
        width = pairing.period * pick([1, 2, 5]) if pairing else pick([24, 8, 128, 136, 264] + [1, 3, 129] * unruly)
        accumulators = [
            gemm(*((a, data.b(width, a.shape[1], transposed[1])) for a in lefts), keep=keep) for _ in range(count)
        ]
        return _epilogue(pick, data, accumulators if lefts else [data.tile(width)], width, pairing)

    return build(*(part() for _ in range(pick([1, 1, 2, 3]))))


def _epilogue(pick, data, sources, width, pairing):
    """Only exact values are compared or rounded, because two readings may differ in the last bit of any other."""
    loads = [
        data.row,
        lambda: data.column(width, pick([None, FP32])),
        lambda: data.tile(width, pick([None, FP32])),
        lambda: column_index() * 2**-6,
        *([lambda: data.table(pairing.period, pick([None, FP32]))] if pairing else []),
    ]
    exact = [*sources, *(pick(loads)() for _ in range(pick([1, 2, 3, 0])))]
    values = list(exact)
    steps = [
        *[lambda x, y: pick(MAPS)(x, y)] * 4,
        lambda x, y: call("where", call(pick(["lt", "le", "eq"]), pick(exact), pick([0.0, *exact])), x, y),
        lambda x, y: pick(exact).round(pick([BF16, FP16])) + x,
    ]
    if pairing:
        steps += [lambda x, y: partner(x, pairing), lambda x, y: group_sum(x, pairing.period) / pairing.period + y]
    for _ in range(pick([2, 0, 1, 4, 7])):
        values.append(pick(steps)(values[-1], pick(values)))
    sinks = [lambda x: store(x, pick([data.dtype, FP32])), row_sum, column_sum, row_logsumexp, row_peak, column_peak]
    whole = functools.reduce(operator.add, sources, values[-1])
    return [pick(sinks)(whole), *(pick(sinks)(pick(values[::-1])) for _ in range(pick([0, 1, 2, 3])))]


def is_well_conditioned(program, operands):
    """Whether the reference in fp32 is far closer to itself in fp64 than a kernel has to be."""

    def reading(dtype):
        outputs = (p._replace(outputs=tuple(o._replace(dtype=dtype) for o in p.outputs)) for p in program.parts)
        typed = tuple(operand._replace(dtype=dtype) for operand in program.operands)
        return reference.evaluate(program._replace(operands=typed, parts=tuple(outputs)), operands)

    pairs = zip(reading("float32"), reading("float64"), strict=True)
    return all((x - y).abs().max() <= FP32_NOISE / 20 * max(y.abs().max(), 1) for x, y in pairs)


def for_cute(number, device):
    """The `number`-th of a fixed sample of programs that the CuTe kernels take, with its operands and its plan."""
    for attempt in range(100):
        seed = f"{number}.{attempt}"
        program, operands = generate(random.Random(seed).choice, "cpu", unruly=False)
        try:
            plan = family("cute").plan(program, operands[program.row_operand].shape[0], 90)
        except Refusal:
            continue
        if is_well_conditioned(program, operands):
            return program, [_moved(operand, device) for operand in operands], plan
    raise AssertionError("the CuTe kernels refuse every program")


def _moved(tensor, device):
    """With its strides, its offset and all that lies beside it."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

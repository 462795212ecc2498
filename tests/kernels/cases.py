"""A catalogue of programs for any kernel family, and a check of a kernel against the PyTorch reading.

Operands are short binary fractions, so that an accumulator is exact in any order of summation. A kernel and the
reference then round the same numbers, and a stored value is held to half a unit in its last place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from bench import programs
from coda_inductor.epilogue import reference
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.derivative import gradients
from coda_inductor.epilogue.language import (
    alternate_tiles,
    argument,
    call,
    column,
    column_index,
    column_sum,
    formula,
    gemm,
    group_sum,
    lift,
    partner,
    per_sample,
    row,
    row_logsumexp,
    row_sum,
    store,
    store_alternately,
    table,
    tile,
)
from coda_inductor.epilogue.program import ARITY, Pairing
from coda_inductor.lowering import timing
from coda_inductor.lowering.op import Kernel, finish
from coda_inductor.reparam.algebra.gating import Gating

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FP32_NOISE = 1e-5
"""What fp32 arithmetic and its hardware approximations may cost, relative to an output's largest value."""
GUARD = 4096
GUARD_VALUE = -7.0


class Data:
    """Makes a case's operands. Whatever lies beside an operand in memory is NaN, so a stray read shows."""

    def __init__(self, rows, dtype, layout, device):
        self.rows, self.dtype, self.layout, self.device = rows, dtype, layout, device
        self.generator = torch.Generator("cpu" if device == "meta" else device).manual_seed(0)

    def matrix(self, height, width, steps, scale, dtype=None, layout=None):
        gap, offset = {"contiguous": (0, 64), "strided": (24, 72), "misaligned": (3, 65)}[layout or self.layout]
        stride = width + gap
        memory = torch.full((height * stride + 2 * offset,), math.nan, dtype=dtype or self.dtype, device=self.device)
        values = torch.randint(-steps, steps + 1, (height, width), generator=self.generator, device=self.device)
        return memory.as_strided((height, width), (stride, 1), offset).copy_(values * (scale / steps))

    def vector(self, length, scale, dtype=None):
        return self.matrix(1, length, 64, scale, dtype)[0]

    def a(self, k, transposed=False):
        return self.matrix(k, self.rows, 8, 1).t() if transposed else self.matrix(self.rows, k, 8, 1)

    def b(self, n, k, transposed=False):
        scale = 4 / 2 ** (k.bit_length() // 2)
        return self.matrix(k, n, 8, scale).t() if transposed else self.matrix(n, k, 8, scale)

    def gemm(self, n, k, transposed=False):
        return gemm((self.a(k), self.b(n, k, transposed)))

    def tile(self, n, dtype=None):
        return tile(self.matrix(self.rows, n, 128, 2, dtype))

    def table(self, period, dtype=None):
        return table(self.matrix(self.rows, period, 128, 1, dtype))

    def row(self):
        return row(self.vector(self.rows, 0.5, FP32).add_(1))

    def column(self, n, dtype=None):
        return column(self.vector(n, 1, dtype))

    def labels(self, n):
        """Column numbers, of which some lie outside the part."""
        values = torch.randint(-n // 8, n + n // 8, (self.rows,), generator=self.generator, device=self.device)
        return row(values.float())


def silu(x):
    return x * call("sigmoid", x)


def gelu(x):
    return x * call("ndtr", x)


def plain(d, n, k, transposed_a=False, transposed_b=False):
    return [[store(gemm((d.a(k, transposed_a), d.b(n, k, transposed_b))), d.dtype)]]


def residual(d, n, k, stream=None):
    """`stream` is the residual's dtype, which is fp32 under autocast."""
    h = ((d.gemm(n, k) + d.column(n)).round(d.dtype) + d.tile(n, stream)).round(stream or d.dtype)
    return [[store(h, stream or d.dtype), store(h * d.column(n, stream), d.dtype), row_sum(h * h)]]


def dropout(d, n, k):
    kept = d.matrix(d.rows, n, 8, 1) > -0.5
    h = _source(d, n, k) * tile(kept) * 1.25 + d.tile(n)
    return [[store(h, d.dtype), row_sum(h)]]


def modulated(d, n, k, samples):
    """A vector for each sample, as adaLN has."""
    gate, shift = (per_sample(d.matrix(samples, n, 64, 1, FP32).contiguous()) for _ in range(2))
    return [[store(_source(d, n, k) * gate + shift, d.dtype), row_sum(gate)]]


def _rotation(d, pairing, dtype=None):
    cos, sin = d.table(pairing.period, dtype), d.table(pairing.period, dtype)
    return (lambda z: z * cos + partner(z, pairing) * sin), (lambda dy: dy * cos + partner(dy * sin, pairing))


def rope(d, pairing, k, heads=(3, 1), head_norm=False, tables=None):
    a, r, (rotate, _) = d.a(k), d.row(), _rotation(d, pairing, tables)
    q, key, v = (gemm((a, d.b(n, k))) * r + d.column(n) for n in (h * pairing.period for h in (*heads, heads[1])))
    parts = []
    for z, count in zip((q, key), heads, strict=True):
        saved = [store(z, d.dtype)] if head_norm else []
        if head_norm:
            mean = group_sum(z * z, pairing.period) / pairing.period
            z = z * call("rsqrt", mean + 1e-6) * d.column(count * pairing.period)
        parts.append([store(rotate(z), d.dtype), *saved])
    return [*parts, [store(v, d.dtype)]]


def gated(d, n, k):
    a, r = d.a(k), d.row()
    gate, up = ((gemm((a, d.b(n, k))) * r).round(d.dtype) for _ in range(2))
    return [[store(silu(gate) * up, d.dtype), store(gate, d.dtype), store(up, d.dtype)]]


def activation(d, n, k):
    """A rank-one correction and a bias, on a weight that is stored as [K, N]."""
    z = (d.gemm(n, k, transposed=True) - d.row() * d.column(n, FP32)) * d.row() + d.column(n)
    return [[store(gelu(z), d.dtype), row_sum(z)]]


def head(d, n, k):
    z = (d.gemm(n, k) * d.row()).round(d.dtype)
    picked = call("where", call("eq", column_index(), d.labels(n)), z, 0.0)
    return [[store(z, d.dtype), row_logsumexp(z), row_sum(picked)]]


def gated_backward(d, n, k):
    gate, up = d.tile(n), d.tile(n)
    out = silu(gate) * up
    d_gate, d_up = gradients(out, d.gemm(n, k, transposed=True), [gate, up])
    return [[store(d_gate, d.dtype), store(d_up, d.dtype), store(out, d.dtype), row_sum(gate * d_gate + up * d_up)]]


def gating(d, n, k):
    """With a short K many gates are zero. What stands in for them is scaled up, to where an error would show."""
    a = d.a(k)
    y, saved = Gating(0, formula(argument(0)), BF16).forward([gemm((a, d.b(n, k))) for _ in range(2)])
    tiny = call("lt", call("abs", saved), 2.0**-50)
    return [[store(y, BF16), store(call("where", tiny, saved * 2.0**88, saved), BF16)]]


def gating_backward(d, n, k):
    saved = d.matrix(d.rows, n, 128, 2)
    saved[:, ::3] *= 2.0**-88
    pairs = Gating(0, formula(argument(0)), BF16).backward(d.gemm(n, k, transposed=True), d.tile(n), tile(saved))
    return [[*(store(dz, BF16) for dz, _ in pairs), row_sum(pairs[0][1] + pairs[1][1])]]


def alternating(d, n, k):
    """Its sums are exact, so the packed bits can be compared."""
    (even, odd), source = alternate_tiles(d.matrix(d.rows, 2 * n, 8, 1)), _source(d, n, k)
    return [[store_alternately(source + odd, even * 2.0, d.dtype), store(even - odd * 3.0, FP32), column_sum(odd)]]


def _norm_backward(d, dn, n, stream):
    h, r, gain = d.tile(n, stream), d.row(), d.column(n, stream)
    dh = r * gain * dn - r * r * h * d.row() / n + d.tile(n, stream)
    return [[store(dh, stream or d.dtype), store(h * r * gain, d.dtype), column_sum(dn * h * r)]]


def norm_backward(d, n, ks, stream=None):
    return _norm_backward(d, gemm(*((d.a(k), d.b(n, k, transposed=True)) for k in ks)), n, stream)


def accumulate(d, n, k):
    return [[store(d.gemm(n, k, transposed=True) + d.tile(n, FP32), FP32)]]


def three_accumulators(d, n, ks):
    lefts = [d.a(k) for k in ks]

    def part(width):
        x, y, z = (gemm(*((a, d.b(width, a.shape[1], j == 1)) for a in lefts)) for j in range(3))
        return [store(x * y - z, d.dtype), column_sum(x), row_sum(z)]

    return [part(n), part(n + 16)]


def norm_pass(d, n):
    h = d.tile(n)
    return [[store(h * d.column(n), d.dtype), row_sum(h * h)]]


def norm_backward_pass(d, n):
    return _norm_backward(d, d.tile(n, FP32), n, None)


def rope_backward(d, pairing, heads=(3, 1), head_norm=False):
    _, unrotate = _rotation(d, pairing)
    parts = []
    for count in heads:
        n = count * pairing.period
        y, dy = d.tile(n), d.tile(n)
        if head_norm:
            gain = d.column(n)
            normed = y * call("rsqrt", group_sum(y * y, pairing.period) / pairing.period + 1e-6) * gain
            dz, d_gain = gradients(normed, unrotate(dy), [y, gain])
            parts.append([store(dz, d.dtype), row_sum(y * dy), column_sum(d_gain)])
        else:
            parts.append([store(unrotate(dy), d.dtype), row_sum(y * dy)])
    n = heads[1] * pairing.period
    return [*parts, [row_sum(d.tile(n) * d.tile(n))]]


def loss_backward(d, n):
    z = d.tile(n)
    hit = call("where", call("eq", column_index(), d.labels(n)), 1.0, 0.0)
    dz = (call("exp", z - d.row()) - hit) * d.row()
    return [[store(dz, d.dtype), row_sum(z * dz)]]


def _source(d, n, k):
    return d.gemm(n, k) if k else d.tile(n)


def maps(d, names, n, k):
    """The named elementwise maps, at zeros, ties and arguments outside their domains too."""
    x, y = _source(d, n, k), d.tile(n)

    def applied(name):
        if name == "where":
            return call("where", call("lt", x, y), x, d.row())
        value = call(name, *(x, y)[: ARITY[name]])
        return call("where", value, 1.0, -1.0) if name in ("lt", "le", "eq") else value

    return [[store(applied(name), FP32) for name in names]]


def non_finite(d, n, k):
    """Rows that hold NaN, either infinity, or nothing but minus infinity, through the maps and sinks that could err."""
    special = d.matrix(d.rows, n, 128, 2, FP32)
    special[0] = special[1, : n - 1] = special[2, n // 2 :] = -math.inf
    special[3, 1] = special[4, n - 1] = math.nan
    special[5, 2] = math.inf
    special[6] += 1000
    special[7] -= 1000
    x = _source(d, n, k) + tile(special)
    limited = [call("maximum", x, 0.0), call("minimum", 0.0, x), call("tanh", x), call("sigmoid", x)]
    return [[*(store(value, d.dtype) for value in limited), row_logsumexp(x), row_sum(x)]]


def padding(d, n, k):
    """Values that are not zero, or not finite, where a tile hangs over an edge."""
    x = _source(d, n, k)
    positive = call("abs", x) + call("abs", d.column(n)) + d.row()
    return [[row_sum(1.0 / positive), column_sum(call("log", positive)), row_logsumexp(x - 30.0), column_sum(x + 1.0)]]


def broadcasts(d, n, k):
    """Sinks and groups that are fed a vector or a constant."""
    r, c = d.row(), d.column(n)
    mixed = _source(d, n, k) + partner(c, Pairing(8, 16, 16)) + group_sum(r, 16)
    return [[store(mixed, FP32), store(r, d.dtype), store(lift(2.5), d.dtype), row_sum(r), column_sum(c)]]


def roundings(d, n, k):
    x = _source(d, n, k) * d.row()
    return [[store(x.round(BF16), FP32), store(x.round(FP16), FP32), store(x, BF16), store(x, FP16)]]


class Case(NamedTuple):
    name: str
    write: Callable[[Data], list]
    rows: int
    dtype: torch.dtype = BF16
    layout: str = "contiguous"
    """``strided`` leaves a gap after each row of each operand; ``misaligned`` also moves it off 16-byte boundaries."""

    def build(self, device, rows=None):
        """The program and its operands."""
        return build(*self.write(Data(rows or self.rows, self.dtype, self.layout, device)))

    def __str__(self):
        return self.name


def _half(size):
    return Pairing(size // 2, size, size)


_UNARY = [name for name, arity in ARITY.items() if arity == 1]
_OTHERS = [name for name in ARITY if name not in _UNARY]
_MAP_GROUPS = [_UNARY[:7], _UNARY[7:], _OTHERS[:5], _OTHERS[5:]]

ALIGNED = [
    Case("plain-square", lambda d: plain(d, 256, 256), 256),
    Case("plain-ragged", lambda d: plain(d, 328, 200), 139, FP16),
    Case("plain-one-row", lambda d: plain(d, 72, 8), 1),
    Case("plain-transposed-a", lambda d: plain(d, 136, 72, transposed_a=True), 152),
    Case("plain-transposed-both", lambda d: plain(d, 128, 128, True, True), 128, layout="strided"),
    Case("residual-square", lambda d: residual(d, 128, 128), 128),
    Case("residual-ragged", lambda d: residual(d, 328, 136), 141, layout="strided"),
    Case("residual-fp32-stream", lambda d: residual(d, 264, 72, FP32), 77, FP16),
    Case("dropout", lambda d: dropout(d, 328, 72), 141),
    Case("modulated", lambda d: modulated(d, 328, 72, 3), 141),
    Case("rope-64", lambda d: rope(d, _half(64), 72, (5, 1)), 133),
    Case("rope-128-square", lambda d: rope(d, _half(128), 128, (1, 1), tables=FP32), 128, FP16),
    Case("rope-256", lambda d: rope(d, _half(256), 64, (2, 1)), 37),
    Case("rope-80", lambda d: rope(d, _half(80), 72, (4, 1)), 45),
    Case("rope-96", lambda d: rope(d, _half(96), 64), 70, layout="strided"),
    Case("rope-interleaved", lambda d: rope(d, Pairing(1, 64, 64), 64), 45),
    Case("rope-partial", lambda d: rope(d, Pairing(16, 32, 80), 64), 45),
    Case("rope-partial-96-of-128", lambda d: rope(d, Pairing(48, 96, 128), 64), 45),
    Case("rope-partial-interleaved", lambda d: rope(d, Pairing(1, 64, 128), 64), 45),
    Case("head-norm-128", lambda d: rope(d, _half(128), 72, head_norm=True), 70),
    Case("head-norm-96", lambda d: rope(d, _half(96), 64, head_norm=True), 45),
    Case("gated-square", lambda d: gated(d, 128, 128), 128),
    Case("gated-ragged", lambda d: gated(d, 200, 136), 131, FP16, "strided"),
    Case("gating", lambda d: gating(d, 200, 8), 131),
    Case("gating-backward", lambda d: gating_backward(d, 264, 72), 135),
    Case("alternating", lambda d: alternating(d, 200, 72), 131),
    Case("alternating-fp16", lambda d: alternating(d, 136, 16), 67, FP16),
    Case("activation", lambda d: activation(d, 264, 72), 67),
    Case("head", lambda d: head(d, 520, 72), 131),
    Case("gated-backward-square", lambda d: gated_backward(d, 128, 128), 128),
    Case("gated-backward-ragged", lambda d: gated_backward(d, 264, 72), 135, layout="strided"),
    Case("norm-backward-square", lambda d: norm_backward(d, 128, (128, 128)), 128),
    Case("norm-backward-ragged", lambda d: norm_backward(d, 264, (136, 40, 40)), 263),
    Case("norm-backward-fp32-stream", lambda d: norm_backward(d, 136, (72,), FP32), 77, FP16, "strided"),
    Case("accumulate", lambda d: accumulate(d, 136, 264), 70, layout="strided"),
    *(Case(f"maps-{names[0]}", lambda d, names=names: maps(d, names, 72, 16), 35) for names in _MAP_GROUPS),
    Case("non-finite", lambda d: non_finite(d, 328, 16), 19),
    Case("padding", lambda d: padding(d, 136, 24), 131),
    Case("broadcasts", lambda d: broadcasts(d, 48, 16), 48),
    Case("roundings", lambda d: roundings(d, 72, 64), 35),
]
"""GEMMs in 16 bits whose rows are whole 16-byte vectors, and whose periods are multiples of 16."""

UNRULY = [
    Case("plain-odd", lambda d: plain(d, 131, 67), 77),
    Case("plain-odd-transposed", lambda d: plain(d, 45, 131, True, True), 67, FP16),
    Case("plain-fp32", lambda d: plain(d, 100, 52), 70, FP32),
    Case("residual-misaligned", lambda d: residual(d, 136, 72), 70, layout="misaligned"),
    Case("rope-20", lambda d: rope(d, _half(20), 40, (7, 2), head_norm=True), 21, FP32),
    Case("rope-misaligned", lambda d: rope(d, _half(32), 40), 21, layout="misaligned"),
    Case("gated-fp32", lambda d: gated(d, 72, 40), 72, FP32, "strided"),
    Case("head-odd", lambda d: head(d, 257, 64), 35),
    Case("accumulate-odd", lambda d: accumulate(d, 72, 257), 35),
    Case("norm-backward-misaligned", lambda d: norm_backward(d, 75, (33, 7)), 139, FP16, "misaligned"),
    Case("three-accumulators", lambda d: three_accumulators(d, 56, (72, 24)), 70),
]
"""GEMMs that a family may refuse: fp32, odd sizes, misaligned operands, more than two accumulators."""

PASSES = [
    Case("alternating-pass", lambda d: alternating(d, 200, 0), 131),
    Case("norm-pass-square", lambda d: norm_pass(d, 64), 64),
    Case("norm-pass-odd", lambda d: norm_pass(d, 1101), 7, FP32),
    Case("dropout-pass", lambda d: dropout(d, 203, 0), 21),
    Case("modulated-pass", lambda d: modulated(d, 203, 0, 7), 21),
    Case("norm-backward-pass", lambda d: norm_backward_pass(d, 200), 139),
    Case("rope-backward-64", lambda d: rope_backward(d, _half(64), (5, 1)), 37, layout="strided"),
    Case("rope-backward-80", lambda d: rope_backward(d, _half(80), (4, 2)), 21, FP16),
    Case("rope-backward-partial", lambda d: rope_backward(d, Pairing(1, 32, 96)), 21, layout="misaligned"),
    Case("head-norm-backward-128", lambda d: rope_backward(d, _half(128), head_norm=True), 70),
    Case("head-norm-backward-96", lambda d: rope_backward(d, _half(96), head_norm=True), 70),
    Case("loss-backward", lambda d: loss_backward(d, 2104), 9, layout="strided"),
    Case("loss-backward-odd", lambda d: loss_backward(d, 1257), 9, layout="misaligned"),
    *(Case(f"maps-{names[0]}-pass", lambda d, names=names: maps(d, names, 72, 0), 35) for names in _MAP_GROUPS),
    Case("non-finite-pass", lambda d: non_finite(d, 1100, 0), 9),
    Case("padding-pass", lambda d: padding(d, 131, 0), 67),
    Case("broadcasts-pass", lambda d: broadcasts(d, 48, 0), 48),
    Case("roundings-pass", lambda d: roundings(d, 72, 0), 35, FP32),
]
"""Programs without a GEMM."""

CASES = ALIGNED + UNRULY + PASSES


class Shipped(NamedTuple):
    """A program of a Llama's step, as the pass makes it. Without a GPU, build it on the ``meta`` device."""

    model: str
    step: str

    @property
    def name(self):
        return f"{self.model}-{self.step}"

    @property
    def rows(self):
        return programs.SHAPES[self.model].tokens

    def build(self, device, rows=None):
        program, d = (
            programs.shipped(self.step, programs.SHAPES[self.model]),
            Data(rows or self.rows, BF16, "contiguous", device),
        )

        indices = [part.ops[op.args[0]].attrs[0] for part in program.parts for op in part.ops if op.name == "lookup"]

        def operand(i, role, dtype, width, transposed, _):
            if role in ("a", "b"):
                return d.a(width, transposed) if role == "a" else d.b(program.heights[i], width, transposed)
            if role == "blocks":
                return timing.operands(program, d.rows, device)[i]
            if role in ("tile", "lookup"):
                return d.matrix(d.rows, width, 128, 2, getattr(torch, dtype))
            if i in indices:
                return torch.randperm(d.rows, device=device).float()
            return d.vector(d.rows if role == "row" else width, 0.5, getattr(torch, dtype)).add_(1)

        return program, [operand(i, *each) for i, each in enumerate(program.operands)]

    def __str__(self):
        return self.name


FULL_GEMMS = [*(Shipped("1B", step) for step in programs.GEMMS), Shipped("8B", "qkv_rope")]
FULL_SIZE = [*FULL_GEMMS, *(Shipped("1B", step) for step in programs.PASSES)]


def check(program, operands, plan, noise=FP32_NOISE):
    """Runs the kernel into buffers full of NaN that lie between guard bands, and compares with the reference."""
    kernel = Kernel(program, plan)
    shapes = kernel.allocate(operands)
    memories = [like.new_full((like.numel() + 2 * GUARD,), GUARD_VALUE) for like in shapes]
    buffers = [m[GUARD:-GUARD].view(like.shape).fill_(math.nan) for m, like in zip(memories, shapes, strict=True)]
    before = [operand.clone() for operand in operands]
    kernel.fill(operands, buffers)

    for i, memory in enumerate(memories):
        guards = torch.cat((memory[:GUARD], memory[-GUARD:]))
        assert (guards == GUARD_VALUE).all(), f"the kernel wrote outside output {i}"
    torch.testing.assert_close(list(operands), before, rtol=0, atol=0, equal_nan=True)

    unrounded = (p._replace(outputs=tuple(o._replace(dtype="float32") for o in p.outputs)) for p in program.parts)
    expected = reference.evaluate(program._replace(parts=tuple(unrounded)), operands)
    for i, (got, want) in enumerate(zip(finish(program, buffers), expected, strict=True)):
        torch.testing.assert_close(
            got.float(),
            want,
            rtol=torch.finfo(got.dtype).eps / 2 + noise,
            atol=noise * max(want.nan_to_num(0, 0, 0).abs().max().item(), 1),
            equal_nan=True,
            msg=lambda text, i=i: f"output {i} under {plan}: {text}",
        )
    if operands[0].is_cuda:
        _check_the_short_way(kernel, operands, before, buffers)
    return buffers


def _check_the_short_way(kernel, operands, copies, buffers):
    """A second call with the same layouts passes only addresses, and gives the same bits."""
    pairs = zip(operands, copies, strict=True)
    moved = [copy if copy.stride() == x.stride() and not x.data_ptr() % 16 else x for x, copy in pairs]
    kernel(operands)
    for output, got, want in zip(kernel.program.outputs, kernel(moved), buffers, strict=True):
        if not output.scratch:
            torch.testing.assert_close(got.float(), want.float(), rtol=0, atol=0, equal_nan=True)

"""The fused GEMMs of a Llama step, each as epilogue expressions over random operands."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue import language as e
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.program import Pairing, Program
from coda_inductor.reparam.gating import Gating

BF16 = torch.bfloat16
_SWIGLU = Gating(0, e.formula(e.argument(0)), BF16)
Parts = list[list[e.Result]]


class Shape(NamedTuple):
    tokens: int
    hidden: int
    inner: int
    kv: int
    head: int
    vocabulary: int


SHAPES = {
    "135M": Shape(16384, 576, 1536, 192, 64, 49152),
    "1B": Shape(16384, 2048, 8192, 512, 64, 128256),
    "8B": Shape(8192, 4096, 14336, 1024, 128, 128256),
    "70B": Shape(4096, 8192, 28672, 1024, 128, 128256),
}


def shape(text: str) -> Shape:
    """A name in `SHAPES`, with ``@TOKENS`` after it for another number of tokens."""
    name, _, tokens = text.partition("@")
    if name not in SHAPES or not (tokens.isdigit() or not tokens):
        raise ValueError(f"{text!r} is not one of {', '.join(SHAPES)}, optionally followed by @TOKENS")
    return SHAPES[name]._replace(tokens=int(tokens)) if tokens else SHAPES[name]


def _random(*sizes: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(sizes, dtype=dtype)


def _weight(outputs: int, inputs: int) -> Tensor:
    return _random(outputs, inputs) * inputs**-0.5


def _scale(s: Shape) -> e.Expr:
    return e.row(torch.rand(s.tokens) + 0.5)


def bare(s: Shape) -> Parts:
    """No epilogue, and two B operands in one tile."""
    a = _random(s.tokens, s.hidden)
    return [[e.store(e.gemm((a, _weight(s.inner, s.hidden))), BF16) for _ in range(2)]]


def _residual(s: Shape, depth: int) -> Parts:
    product = e.gemm((_random(s.tokens, depth), _weight(s.hidden, depth)))
    h = (product + e.tile(_random(s.tokens, s.hidden))).round(BF16)
    return [[e.store(h, BF16), e.store(h * e.column(_random(s.hidden)), BF16), e.row_sum(h * h)]]


def out_residual(s: Shape) -> Parts:
    return _residual(s, s.hidden)


def down_residual(s: Shape) -> Parts:
    return _residual(s, s.inner)


def qkv_rope(s: Shape) -> Parts:
    a, r = _random(s.tokens, s.hidden), _scale(s)
    cos, sin = (e.table(_random(s.tokens, s.head)) for _ in range(2))
    q, k, v = (e.gemm((a, _weight(width, s.hidden))) * r for width in (s.hidden, s.kv, s.kv))
    q, k = (z * cos + e.partner(z, Pairing(s.head // 2, s.head, s.head)) * sin for z in (q, k))
    return [[e.store(z, BF16)] for z in (q, k, v)]


def swiglu(s: Shape) -> Parts:
    a, r = _random(s.tokens, s.hidden), _scale(s)
    zs = [e.gemm((a, _weight(s.inner, s.hidden))) * r for _ in range(2)]
    return [[e.store(value, BF16) for value in _SWIGLU.forward(zs)]]


def swiglu_prefill(s: Shape) -> Parts:
    return [swiglu(s)[0][:1]]


def head(s: Shape) -> Parts:
    logits = (e.gemm((_random(s.tokens, s.hidden), _weight(s.vocabulary, s.hidden))) * _scale(s)).round(BF16)
    return [[e.store(logits, BF16), e.row_logsumexp(logits)]]


def swiglu_backward(s: Shape) -> Parts:
    upstream = e.gemm((_random(s.tokens, s.hidden), _weight(s.hidden, s.inner).t()))
    gate, up = (_random(s.tokens, s.inner) for _ in range(2))
    y = torch.nn.functional.silu(gate) * up
    (d_gate, first), (d_up, second) = _SWIGLU.backward(upstream, e.tile(y), e.tile(gate))
    return [[e.store(d_gate, BF16), e.store(d_up, BF16), e.row_sum(first + second)]]


def _norm_backward(s: Shape, *depths: int) -> Parts:
    dn = e.gemm(*((_random(s.tokens, depth), _weight(depth, s.hidden).t()) for depth in depths))
    gain, r = e.column(_random(s.hidden)), _scale(s)
    unit = e.tile(_random(s.tokens, s.hidden)) * r
    dh = dn * gain * r - unit * _scale(s) + e.tile(_random(s.tokens, s.hidden))
    return [[e.store(dh, BF16), e.store(unit * gain, BF16), e.column_sum(dn * unit)]]


def qkv_backward(s: Shape) -> Parts:
    return _norm_backward(s, s.hidden, s.kv, s.kv)


def gate_up_backward(s: Shape) -> Parts:
    return _norm_backward(s, s.inner, s.inner)


def head_backward(s: Shape) -> Parts:
    """One of eight chunks of the vocabulary, added to the sum so far."""
    chunk = s.vocabulary // 2048 * 256
    dn = e.gemm((_random(s.tokens, chunk), _weight(chunk, s.hidden).t()))
    return [[e.store(dn + e.tile(_random(s.tokens, s.hidden, dtype=torch.float32)), torch.float32)]]


PROGRAMS: dict[str, Callable[[Shape], Parts]] = {
    function.__name__: function
    for function in (
        bare,
        qkv_rope,
        out_residual,
        swiglu,
        swiglu_prefill,
        down_residual,
        head,
        head_backward,
        swiglu_backward,
        gate_up_backward,
        qkv_backward,
    )
}


def problem(name: str, sizes: Shape, device: str) -> tuple[Program, list[Tensor]]:
    with torch.device(device):
        return build(*PROGRAMS[name](sizes))


def packed(program: Program, operands: list[Tensor]) -> tuple[Tensor, Tensor]:
    """One A and one B, ``[K, N]``, for a plain GEMM of the same size. B keeps the weights' layout."""
    a = torch.cat([operands[i] for i in program.a], 1)
    weights = [[operands[i] for i in terms] for part in program.parts for terms in part.b]
    if program.operands[program.parts[0].b[0][0]].transposed:
        return a, torch.cat([torch.cat([w.t() for w in terms]) for terms in weights], 1)
    return a, torch.cat([torch.cat(terms, 1) for terms in weights]).t()

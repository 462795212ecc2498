"""The programs of a Llama step, recorded from the pass, with random operands."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from torch.fx import GraphModule

from coda_inductor import torch_private as private
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.language import gemm, store
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering import timing
from coda_inductor.lowering.choice import Target
from coda_inductor.lowering.run import Launch
from coda_inductor.options import Options
from coda_inductor.reparam.rewrite.apply import Record
from coda_inductor.transform import transform

BF16 = torch.bfloat16
_TRACED_BATCH = (4, 2048)
"""With few tokens the head's backward is one chunk, and has no GEMM with an epilogue."""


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


class _Traced(Exception):
    """Stops a compile, with the regions that the pass has made."""


@functools.cache
def _launches(sizes: Shape, training: bool) -> dict[str, tuple[list[Program], list[Program]]]:
    """The forward and backward programs of each region of a one-layer Llama that has no memory."""
    config = transformers.LlamaConfig(
        hidden_size=sizes.hidden,
        intermediate_size=sizes.inner,
        head_dim=sizes.head,
        num_attention_heads=sizes.hidden // sizes.head,
        num_key_value_heads=sizes.kv // sizes.head,
        vocab_size=sizes.vocabulary,
        num_hidden_layers=1,
    )
    records: list[Record] = []

    def backend(module: GraphModule, _: object) -> Callable[..., None]:
        records.extend(transform(module, Options(), Target("reference", None)).regions[""])
        return _stop

    with private.without_data(), contextlib.suppress(_Traced), torch.set_grad_enabled(training):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
        ids = torch.zeros(_TRACED_BATCH).long()
        torch.compile(model, backend=backend, dynamic=False, fullgraph=True)(input_ids=ids, labels=ids, use_cache=False)
    torch.compiler.reset()
    return {x.region: (_fused(x.forward), _fused(x.backward)) for x in records}


def _fused(launches: tuple[Launch, ...]) -> list[Program]:
    return [launch.program for launch in launches if launch.program.has_epilogue]


def _stop(*_: object) -> None:
    raise _Traced


_FORWARD, _BACKWARD = 0, 1
GEMMS = {
    "qkv_rope": ("Projection", _FORWARD, 0),
    "out_residual": ("Residual", _FORWARD, 0),
    "swiglu": ("Mlp", _FORWARD, 0),
    "swiglu_prefill": ("Mlp", _FORWARD, 0),
    "down_residual": ("Mlp", _FORWARD, 1),
    "head": ("LossHead", _FORWARD, 0),
    "head_backward": ("LossHead", _BACKWARD, 1),
    "swiglu_backward": ("Mlp", _BACKWARD, 0),
    "gate_up_backward": ("Mlp", _BACKWARD, 1),
    "qkv_backward": ("Projection", _BACKWARD, 1),
}
"""Where each is among the launches of a region."""
PASSES = {"rope_backward": ("Projection", _BACKWARD, 0), "loss_backward": ("LossHead", _BACKWARD, 0)}
PROGRAMS = ["bare", *GEMMS]


def shipped(name: str, sizes: Shape) -> Program:
    """``bare`` is for comparison: SwiGLU's GEMM with no epilogue."""
    if name == "bare":
        a, *weights = (
            torch.empty(rows, sizes.hidden, dtype=BF16, device="meta") for rows in (1, sizes.inner, sizes.inner)
        )
        return build([store(gemm((a, weight)), BF16) for weight in weights])[0]
    region, direction, position = (GEMMS | PASSES)[name]
    return _launches(sizes._replace(tokens=0), training=name != "swiglu_prefill")[region][direction][position]


def problem(name: str, sizes: Shape, device: str) -> tuple[Program, list[Tensor]]:
    program = shipped(name, sizes)
    return program, timing.operands(program, sizes.tokens, device)


def packed(program: Program, operands: list[Tensor]) -> tuple[Tensor, Tensor]:
    """One A and one B, ``[K, N]``, for a plain GEMM of the same size. B keeps the weights' layout."""
    a = torch.cat([operands[i] for i in program.a], 1)
    weights = [[operands[i] for i in terms] for part in program.parts for terms in part.b]
    if program.operands[program.parts[0].b[0][0]].transposed:
        return a, torch.cat([torch.cat([w.t() for w in terms]) for terms in weights], 1)
    return a, torch.cat([torch.cat(terms, 1) for terms in weights]).t()

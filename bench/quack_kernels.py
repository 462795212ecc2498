"""QuACK's kernels for the programs that it has, on weights packed for it beforehand."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.programs import packed
from coda_inductor.epilogue.program import Program

# Tile rows and columns, ping-pong, and the cluster's rows and columns.
_CONFIGURATIONS = [(128, 192, True, 2, 1), (192, 128, True, 1, 2), (128, 256, False, 2, 1), (256, 192, False, 1, 2)]


class Peer(NamedTuple):
    call: Callable[[], Tensor]
    output: int
    """Which of the program's outputs it returns. It writes the others too, in its own layout."""


def contenders(name: str, program: Program, operands: list[Tensor]) -> Iterator[Peer]:
    """One for each configuration; none if QuACK is not installed, or has no kernel that does the same work."""
    if importlib.util.find_spec("quack") is None or not (found := _kernel(name, program, operands)):
        return
    from quack.gemm_config import GemmConfig

    for rows, columns, pingpong, down, across in _CONFIGURATIONS[: 3 if name == "swiglu_backward" else None]:
        config = GemmConfig(
            rows, columns, pingpong=pingpong, is_dynamic_persistent=False, cluster_m=down, cluster_n=across
        )
        yield Peer(partial(found[0], config=config, tuned=False, dynamic_scheduler=False), found[1])


def _kernel(name: str, program: Program, operands: list[Tensor]) -> tuple[Callable[..., Tensor], int] | None:
    from quack import gemm_interface as quack
    from quack.epilogue import library

    def having(role: str) -> list[Tensor]:
        return [tensor for operand, tensor in zip(program.operands, operands, strict=True) if operand.role == role]

    def returning(key: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Tensor]:
        return lambda **options: function(*args, **kwargs, **options)[key]

    a, b = packed(program, operands)
    match name:
        case "out_residual" | "down_residual":
            (residual,), (gain,) = having("tile"), having("column")
            scaled = max(i for i, output in enumerate(program.outputs) if output.sink == "store")
            return returning(0, quack.gemm_rms, a, b, residual, gain, premult_out=torch.empty_like(residual)), scaled
        case "swiglu" | "swiglu_prefill":
            b = torch.stack(having("b"), 1).flatten(0, 1).t()
            options = {"activation": "swiglu", "store_preact": name == "swiglu"}
            return returning(1, quack.gemm_norm_act, a, b, *having("row"), **options), 0
        case "swiglu_backward":
            gate, y = (tile.float() for tile in having("tile"))
            up = (y / torch.nn.functional.silu(gate)).nan_to_num()
            saved = torch.stack([gate, up], 2).flatten(1).to(a.dtype)
            both = returning(0, quack.gemm_dact, a, b, saved, "swiglu", colvec_reduce=True)
            return lambda **options: both(**options)[:, ::2], 0
        case "head":
            return returning("D", library.rstd_lse_epi, a, b, rstd=having("row")[0]), 0
    return None

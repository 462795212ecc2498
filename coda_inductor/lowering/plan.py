"""What the op and the kernel families agree on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from coda_inductor.epilogue import blocks
from coda_inductor.epilogue.program import BLOCK, Output, Part, Program, as_text, from_text

FEW_ROWS = 64
"""With at most this many, a GEMM's time is that of reading its B operands."""
SHARED_ROWS = 16
"""A product that is summed in shares has a multiple of this many rows, so that no warp's store spans two shares."""
MOST_SUMS = 16
"""How many sums of partial results one launch can finish."""
DRAW_LEVELS = 2**16
"""A mask that we draw ourselves takes its probability to the nearest of so many."""
NORMAL_TAIL = (-1.3313276e-6, 5.1465536e-5, -8.5292343e-4, 8.2261225e-3, -0.053466631, -0.45884543, -1.151148, -1.0)
"""``log2(ndtr(-|x|))`` as a polynomial in ``|x|``, from the highest power down. It gives ``ndtr`` to within 1e-6, and
to 0.01% of its value from -6 on, with one exponential and no branch."""
ALIGNED_BYTES = 16

Stretch = tuple[Tensor, int, int]
"""Where to write a result: a tensor, its axis -2 or -1, and the first position along that."""
Again = Callable[[list[int]], None]
"""Repeats a launch on tensors of the same shapes and strides. It takes their addresses, which are aligned."""
Launcher = Callable[[Sequence[Tensor], Sequence[Tensor]], Again | None]
"""Takes the operands and the outputs, and fills the outputs on the current stream. There is at least one row."""


class Side(NamedTuple):
    """One side of a sum over rows: `matrix` times any `scale` of its columns, which stands for a matrix of `dtype`."""

    matrix: Tensor
    dtype: torch.dtype
    scale: Tensor | None = None
    keep: Tensor | None = None
    """Which of its elements count, if not all."""


def extents(x: Tensor) -> tuple[int, int]:
    """The elements in each of its contiguous rows, and from one row's start to the next's."""
    width = math.prod(x.shape[1:])
    return width, width if x.is_contiguous() else x.stride(0)


def in_rows(x: Tensor) -> Tensor:
    """`x` if it is some columns of a wider matrix, which kernels read in place, and else a contiguous tensor."""
    layout: tuple[Any, ...] = (x.shape[1], *x.stride(), x.storage_offset()) if x.dim() == 2 else ()
    if layout and all(isinstance(number, int) for number in layout):
        width, pitch, step, offset = layout
        if step == 1 and pitch > width and not (pitch | offset) * x.itemsize % ALIGNED_BYTES:
            return x
    return x.contiguous()


def capability_of(device: torch.device | int) -> int:
    """An NVIDIA GPU's, written as 90 for Hopper."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


class Plan(NamedTuple):
    """How one program is tiled. It is fixed at trace time, because the partial sums' shapes follow from it."""

    family: str
    rows: int
    columns: int
    """The rows and columns of the output that one tile covers."""
    bands: int
    """How many partial sums of each column one tile writes."""
    options: tuple[tuple[str, int], ...] = ()
    """The family's own settings."""
    replaceable: bool = False
    """Whether Triton may run the program instead, should this family fail to."""

    def shape(self, part: Part, output: Output, rows: int, shares: int = 1) -> tuple[int, ...]:
        """The shape of the contiguous buffer that a kernel fills. A reduction is finished along its first axis."""
        if output.transposed:
            return part.width, blocks.count(rows) * BLOCK
        if output.sink == "store":
            return (rows, part.width) if shares == 1 else (shares, rows, part.width)
        if output.by_columns:
            return (rows + self.rows - 1) // self.rows * self.bands, part.width
        return -(-part.width // self.columns), rows

    def dumps(self) -> str:
        return as_text(self)

    @staticmethod
    def loads(text: str) -> Plan:
        return Plan(*from_text(text))


class Binary(NamedTuple):
    """A kernel compiled ahead of time, which needs no GPU."""

    cubin: bytes
    ptx: str
    shared_bytes: int


class Family(Protocol):
    """A kernel family's ``family`` module. A capability is written as 90 for Hopper."""

    def plan(self, program: Program, rows: int | None, capability: int) -> Plan:
        """The default tiling for that many rows (None: unknown). Raises a `Refusal` if the family cannot run it."""

    def candidates(self, program: Program, rows: int, capability: int) -> list[Plan]:
        """A few tilings that may be faster than the default."""

    def launcher(self, program: Program, plan: Plan) -> Launcher:
        """A kernel for any number of rows, on the current device."""

    def binary(self, program: Program, plan: Plan, capability: int) -> Binary:
        """The kernel that `launcher` would run."""

    def source(self, program: Program, plan: Plan) -> tuple[str, str]:
        """A file suffix and the kernel's text, for the dump."""

"""What the backend did at each site of a graph, as data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Kind = Literal[
    "rmsnorm", "layernorm", "residual", "gated", "activation", "rope", "loss", "mask", "attention", "rows", "experts"
]
KINDS: tuple[Kind, ...] = get_args(Kind)
ATTENTION_KINDS: frozenset[Kind] = frozenset(("mask", "attention"))
"""These go to other people's kernels."""
EPILOGUE_KINDS: frozenset[Kind] = frozenset(KINDS) - ATTENTION_KINDS - {"rows"}
"""These make up regions, in which alone ``rows`` acts."""


class Source(NamedTuple):
    """A line of the user's model."""

    path: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.path.replace(chr(92), '/').rpartition('/')[2]}:{self.line}"


Site = tuple[Kind, Source]


class Code(NamedTuple):
    """One reason to leave a site to Inductor. The name is public and stable; each folder lists its own in ``codes``."""

    name: str
    meaning: str
    remedy: str


@dataclass(frozen=True)
class Fused:
    kind: Kind
    source: Source
    kernel: str
    provider: str | None = None
    """Whose kernel an attention gets, if its mask has a structure."""
    fp8: bool = False
    not_fp8: tuple[Code, str] | None = None
    """Why not, if it was asked for."""
    cublas: bool = False
    """Whether timing gave one of its GEMMs to cuBLAS, with the epilogue as a pass."""


@dataclass(frozen=True)
class Declined:
    kind: Kind
    source: Source
    code: Code
    reason: str
    """The offending fact, such as the shape or the operation that was found."""


class Refusal(Exception):
    """Raised where a site turns out not to be fusable, and caught where it becomes a `Declined`."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(f"[{code.name}] {reason}")
        self.code = code
        self.reason = reason

    def declining(self, *sites: Site) -> list[Declined]:
        return [Declined(*site, self.code, self.reason) for site in sites]

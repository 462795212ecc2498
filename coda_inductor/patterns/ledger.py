"""Which kinds are wanted, and the near misses found so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.fx import Node

from coda_inductor.findings import Declined, Kind, Refusal, Source


@dataclass
class Ledger:
    disabled: frozenset[Kind]
    declined: list[Declined] = field(default_factory=list)
    explained: set[Node] = field(default_factory=set)
    """The nodes of the declined sites."""
    heads: set[Node] = field(default_factory=set)
    """The results of the layers whose loss is matched or declined."""
    rotations: dict[Node, Refusal] = field(default_factory=dict)
    """Why a layer's rotation is not matched, by its result. The census makes one site of an attention's."""

    def wants(self, kind: Kind) -> bool:
        return kind not in self.disabled and not (kind == "experts" and self.disabled >= {"gated", "activation"})

    def decline(self, kind: Kind, source: Source, refusal: Refusal, nodes: Iterable[Node] = ()) -> None:
        self.explained.update(nodes)
        if self.wants(kind):
            self.declined += refusal.declining((kind, source))

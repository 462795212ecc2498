"""Which kinds are wanted, and the near misses found so far."""

from dataclasses import dataclass, field

from coda_inductor.findings import Declined, Kind, Refusal, Source


@dataclass
class Ledger:
    disabled: frozenset[Kind]
    declined: list[Declined] = field(default_factory=list)

    def wants(self, kind: Kind) -> bool:
        return kind not in self.disabled

    def decline(self, kind: Kind, source: Source, refusal: Refusal) -> None:
        if self.wants(kind):
            self.declined.append(Declined(kind, source, refusal.code, refusal.reason))

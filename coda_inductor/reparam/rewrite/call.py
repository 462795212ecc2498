"""The functions that the rewrite puts into a graph."""

from typing import Any

import torch

from coda_inductor import torch_private as private
from coda_inductor import tree
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam.algebra.rope import Table
from coda_inductor.reparam.regions.protocol import Region, Returned
from coda_inductor.reparam.runtime.runner import Runner


def coda_region(encoded: Any, target: Any) -> tuple[Any, ...]:
    """The leaves of what the region returns."""
    return tuple(tree.leaves(apply(tree.decode(encoded), tree.decode(target))))


def coda_table(encoded: Any) -> torch.Tensor:
    return tree.decode(encoded).build()


def apply(region: Region, target: Target) -> Returned:
    """A region names every dtype itself, so autocast has no part in it."""
    built: dict[str, torch.Tensor] = {}

    def shared(table: Table) -> torch.Tensor:
        """As in the rewritten graph, so that a trial has the programs that will run."""
        key = repr(tree.replace(table, torch.Tensor, id))
        return built[key] if key in built else built.setdefault(key, table.build())

    with private.without_autocast():
        return tree.replace(region, Table, shared).apply(Runner(target))


CACHEABLE = (coda_region, coda_table)

"""The functions that the rewrite puts into a graph, and the plain data in which a region reaches them."""

from typing import Any

import torch

from coda_inductor.epilogue.program import Op, Pairing
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam import tree
from coda_inductor.reparam.branches import Map, NormedRope, Plain, Rope
from coda_inductor.reparam.head import Head
from coda_inductor.reparam.mlp import Mlp
from coda_inductor.reparam.norm import Next
from coda_inductor.reparam.operands import Adapter, Extra, Hints, Input, Layout, Linear, Norm, Returned
from coda_inductor.reparam.projection import Projection
from coda_inductor.reparam.readers import Reader, Readers
from coda_inductor.reparam.residual import Join, Residual
from coda_inductor.reparam.tables import Table

Region = Projection | Mlp | Residual | Head

_TYPES = {
    kind.__name__: kind
    for kind in (
        *(Projection, Mlp, Residual, Head, Table, Plain, Map, Rope, NormedRope, Join, Next, Reader, Readers),
        *(Adapter, Extra, Hints, Input, Layout, Linear, Norm, Op, Pairing, Target),
    )
}


def encode(value: Any) -> Any:
    """A named tuple becomes its type's name and its fields, and a plain tuple a list: FX can print and hash those."""
    if not isinstance(value, tuple):
        return value
    items = [encode(item) for item in value]
    return (type(value).__name__, *items) if hasattr(value, "_fields") else items


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(decode, value))
    return _TYPES[value[0]](*map(decode, value[1:])) if isinstance(value, tuple) else value


def coda_region(encoded: Any, target: Any) -> tuple[Any, ...]:
    """The leaves of what the region returns."""
    return tuple(tree.leaves(apply(decode(encoded), decode(target))))


def coda_table(encoded: Any) -> torch.Tensor:
    return decode(encoded).build()


CACHEABLE = (coda_region, coda_table)


def apply(region: Region, target: Target) -> Returned:
    """A region names every dtype itself, so autocast has no part in it."""
    with torch.autocast(tree.tensors(region)[0].device.type, enabled=False):
        return tree.replace(region, Table, Table.build).apply(target)

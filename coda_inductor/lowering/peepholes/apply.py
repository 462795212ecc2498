"""The peepholes, in their order."""

import logging

from torch.fx import Graph

from coda_inductor.lowering.peepholes import (
    ahead,
    copies,
    launches,
    lists,
    partials,
    reductions,
    scatters,
    slots,
    sums,
    unpacks,
)

PEEPHOLES = {
    "4-bit weights unpacked by one kernel": unpacks.replace_all,
    "copies made by an earlier kernel": copies.absorb_all,
    "table gradients summed in a small buffer": scatters.compact,
    "searches that start from a list": lists.reuse_all,
    "reductions made by an earlier launch": reductions.absorb_all,
    "sums that share a launch": sums.gather_all,
    "launches that finish a reduction": partials.absorb_all,
    "launches that store in a slot": slots.absorb_all,
    "launches that return no list": launches.unlist_lone_results,
}
"""Each edits a graph, and tells in how many places."""

log = logging.getLogger(__name__)


def apply(graph: Graph) -> None:
    log.info("edits of Inductor's graph: %s", {name: edit(graph) for name, edit in PEEPHOLES.items()})
    ahead.start_all(graph)

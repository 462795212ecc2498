"""The order of the peepholes."""

from torch.fx import Graph

from coda_inductor.lowering.peepholes import partials, scatters, slots
from coda_inductor.lowering.peepholes.launches import short_calls


def apply(graph: Graph) -> None:
    scatters.compact(graph)
    for call in short_calls(graph):
        partials.absorb(call)
    if sum(slots.absorb(call) for call in short_calls(graph)):
        slots.merge_counters(graph)

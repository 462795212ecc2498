"""The order of the peepholes."""

from torch.fx import Graph

from coda_inductor.lowering.peepholes import partials, slots
from coda_inductor.lowering.peepholes.launches import short_calls


def apply(graph: Graph) -> None:
    calls = [partials.absorb(call) for call in list(short_calls(graph))]
    wrote = False
    for call in calls:
        # An earlier call's results may have been replaced since these operands were read.
        wrote |= slots.absorb(call._replace(operands=list(call.node.args[0])))
    if wrote:
        slots.merge_counters(graph)

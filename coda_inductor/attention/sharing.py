"""Tells each classification in a layer's graph what its masks are made from, so that `shared` can recall it."""

from typing import Any

from torch.fx import GraphModule

from coda_inductor.attention import origin
from coda_inductor.attention.inserted import classify, classify_live
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import nodes_in
from coda_inductor.graph.replay import Replays


def mark(module: GraphModule, replays: Replays) -> None:
    memory = Memory(module.graph, replays)
    for node in module.graph.nodes:
        if node.target in (classify, classify_live):
            use = _all_that_it_reads(node)
            if recipe := origin.recipe(nodes_in(use), memory, inputs=True):
                node.update_kwarg("source", (recipe.fingerprint(use), recipe.sizes, recipe.inputs))
    module.recompile()


def _all_that_it_reads(node: Any) -> Any:
    """The rows that a loss or an index reads come from a call of our own, which is a function of its arguments."""
    return (node.args[0], node.args[1].args[1:], node.args[2]) if node.target is classify_live else node.args

"""Runs `find` on what Dynamo captures, and compiles nothing."""

import torch

from coda_inductor.patterns.find import find
from coda_inductor.patterns.matches import Loss, Map, Matches, Rope
from coda_inductor.patterns.normal import normalise
from coda_inductor.patterns.replay import Replays


def capture(function, *args, dynamic=False, disabled=frozenset(), **kwargs):
    """The matches of all the graphs and bodies of one call, as one `Matches`."""
    found = []

    def backend(module, _):
        for body in (body for body in module.modules() if isinstance(body, torch.fx.GraphModule)):
            memory = normalise(body.graph, Replays())
            before = str(body.graph)
            found.append(find(body.graph, memory, disabled))
            assert str(body.graph) == before
            body.recompile()
        return module

    torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*args, **kwargs)
    fields = ("projections", "residuals", "declined")
    return Matches(*(tuple(item for matches in found for item in getattr(matches, name)) for name in fields))


def kinds(matches):
    """The kind of every site, sorted."""
    found = ["residual"] * len(matches.residuals)
    found += [residual.norm.kind for residual in matches.residuals if residual.norm]
    for projection in matches.projections:
        branches = projection.branches
        found += [projection.norm.kind] if projection.norm else []
        found += ["rope" for branch in branches if isinstance(branch, Rope) and branch.counts]
        found += ["loss" for branch in branches if isinstance(branch, Loss)]
        found += [branch.kind for branch in branches if isinstance(branch, Map)]
    return sorted(found)


def reasons(matches):
    return sorted(f"{declined.kind}:{declined.code.name}" for declined in matches.declined)

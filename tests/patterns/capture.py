"""Runs `find` on what Dynamo captures, and compiles nothing."""

from dataclasses import fields

import torch

from coda_inductor.graph.normal import normalise
from coda_inductor.graph.replay import Replays
from coda_inductor.patterns.find import find
from coda_inductor.patterns.matches import Matches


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
    return Matches(*(tuple(item for one in found for item in getattr(one, field.name)) for field in fields(Matches)))


def kinds(matches):
    """The kind of every site, sorted."""
    return sorted(kind for match in matches.all for kind, _ in match.sites)


def reasons(matches):
    return sorted(f"{declined.kind}:{declined.code.name}" for declined in matches.declined)

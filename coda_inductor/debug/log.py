"""What the backend says through `logging`. It is quiet, but for one warning when linear layers fuse nothing."""

import logging
from collections import Counter

from torch.fx import GraphModule

from coda_inductor.options import Options
from coda_inductor.transform import Transformed

log = logging.getLogger("coda_inductor")

_LINEAR = ("linear", "addmm")
_NO_PATTERN = (
    "No norm, residual sum, activation, rotation or loss is in the same graph as they are. If the model has them, a "
    "graph break has probably come between: TORCH_LOGS=graph_breaks shows where"
)


class Log:
    def __init__(self) -> None:
        self._warned = False

    def graph(self, module: GraphModule, options: Options, transformed: Transformed) -> None:
        log.info("fused %s", dict(Counter(site.kind for site in transformed.fused)) or "nothing")
        for site in dict.fromkeys(transformed.declined):
            log.info("%s: %s declined [%s]: %s", site.source, site.kind, site.code.name, site.reason)
        if not (self._warned or transformed.regions or options.disable - {"mask"}) and _has_linear_layers(module):
            self._warned = True
            log.warning("coda fused nothing into the linear layers of a graph. %s", _likely_cause(transformed))


def _has_linear_layers(module: GraphModule) -> bool:
    graphs = (body.graph for body in module.modules() if isinstance(body, GraphModule))
    return any(getattr(node.target, "__name__", None) in _LINEAR for graph in graphs for node in graph.nodes)


def _likely_cause(transformed: Transformed) -> str:
    declined = [site for site in transformed.declined if site.kind != "mask"]
    if not declined:
        return f"{_NO_PATTERN}."
    ((code, _),) = Counter(site.code for site in declined).most_common(1)
    site = next(site for site in declined if site.code == code)
    return f"Most sites were declined as [{code.name}], such as {site.source}, where {site.reason}. {code.remedy}"

"""The rows in a region's call: which operands have one for each token, and where its results keep theirs."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from coda_inductor import tree
from coda_inductor.graph.nodes import example, traced
from coda_inductor.graph.values import shape
from coda_inductor.operands import Adapter, Norm, Routing
from coda_inductor.padding.axes import Axes, leading, same_count
from coda_inductor.reparam.algebra.branches import Extra
from coda_inductor.reparam.algebra.join import Join
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.rope import Rope
from coda_inductor.reparam.regions.head import LossHead
from coda_inductor.reparam.runtime.layout import Layout

_BY_ROW: dict[type, tuple[str, ...]] = {
    Input: ("x", "state"),
    Join: ("residual", "mean"),
    Extra: ("tensor",),
    Rope: ("own", "cross"),
    Adapter: ("low",),
    Routing: ("chosen", "weights"),
}


def of(node: Node) -> Any:
    return tree.decode(node.args[0])


def is_head(region: Any) -> bool:
    """A head keeps its rows in place, so that its logits are stored once, as the caller gets them."""
    return isinstance(region, LossHead)


def routes_by_token(region: Any) -> bool:
    """Whether each of its routings can be cut down to some of the tokens."""
    routings = tree.find(region, Routing)
    flat = (len(shape(x)) < 2 and one.per_token > 1 for one in routings for x in tree.find(one, Node))
    return all(one.ends is None for one in routings) and not any(flat)


def scales_by_token(region: Any) -> bool:
    """Whether no operand has one value for each sequence, as a drop-path and adaLN do."""
    extras = tree.find(region, Extra)
    if any(extra.role == "lookup" for extra in extras) or any(norm.modulation for norm in tree.find(region, Norm)):
        return False
    vectors = (extra.tensor for extra in extras if extra.role == "row")
    return all(same_count(shape(vector), shape(region.input.x)[:-1]) for vector in vectors)


def with_rows(region: Any, function: Callable[[Node], Any]) -> Any:
    """`region` with `function` applied to each operand that has rows."""

    def mapped(record: Any, names: tuple[str, ...]) -> Any:
        own = () if isinstance(record, Extra) and record.role in ("column", "lookup") else names
        return record._replace(**{name: tree.replace(getattr(record, name), Node, function) for name in own})

    for kind, names in _BY_ROW.items():
        region = tree.replace(region, kind, lambda record, names=names: mapped(record, names))  # type: ignore[misc]
    return region


def layouts(node: Node) -> list[Layout | None]:
    """For each of the call's results. A norm's state has none, and a head's terms count as having none."""
    region = of(node)
    of_head = [region.layout, *(None for _ in region.terms.terms), region.normed] if is_head(region) else None
    own = iter(of_head or tree.find(region, Layout))
    return [None if value is None else next(own, None) for value in example(node)]


def result_axes(node: Node) -> list[Axes | None]:
    region, found = of(node), list[Axes | None]()
    for value, layout in zip(example(node), layouts(node), strict=True):
        if layout is None:
            found.append(None if value is None or is_head(region) else (0,))
            continue
        axes = leading([traced(size) for size in layout.shape], shape(region.input.x)[:-1])
        assert axes is not None
        found.append(axes if layout.axes is None else tuple(map(layout.axes.index, axes)))
    return found

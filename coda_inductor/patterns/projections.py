"""Joins a norm, the linear layers that read it and their branches into launches."""

from collections.abc import Sequence
from contextlib import suppress

from torch.fx import Node

from coda_inductor.findings import Refusal
from coda_inductor.patterns import codes
from coda_inductor.patterns.barriers import Found, Region, at, check, outside_reader, region
from coda_inductor.patterns.branches import outputs
from coda_inductor.patterns.ledger import Ledger
from coda_inductor.patterns.linears import Layers
from coda_inductor.patterns.matches import Branch, Linear, Loss, Norm, Plain, Projection, Rope
from coda_inductor.patterns.survey import Survey
from coda_inductor.patterns.values import same_width


def readers_of(survey: Survey, norm: Found[Norm], layers: Layers) -> tuple[list[Found[Linear]], Region]:
    """The linear layers that read the norm, and the norm with the views between. Refuses any other reader."""
    readers: list[Found[Linear]] = []
    strangers: list[tuple[Node, Node]] = []
    views = [norm.match.output]
    downs: list[Found[Linear]] = []
    adapts = norm.match.kind == "rmsnorm" and norm.match.shift is None
    for value in views:
        for node in survey.readers[value]:
            layer = layers.by_product.get(node) or (layers.downs.get(node) if adapts else None)
            if survey.keeps_rows(node) or survey.is_identity(node):
                views.append(node)
            elif layer and layer.match.input in views and value not in (layer.match.weight, layer.match.bias):
                (readers if node in layers.by_product else downs).append(layer)
            else:
                strangers.append((value, node))
    lows = {adapter.low for layer in readers for adapter in layer.match.adapters}
    # The norm's backward needs each adapter whole, beside its layer.
    strangers += [(norm.match.output, low) for low in sorted(lows ^ {down.match.output for down in downs})]
    if not strangers:
        return readers, Region.union([norm.region, region(views), *(down.region for down in downs)])
    value, stranger = strangers[0]
    if readers or downs or stranger.op == "output":
        raise outside_reader(value, stranger)
    if survey[stranger].name == "slice" and same_width(stranger, value):
        raise Refusal(codes.NORM_ROWS, f"{at(stranger)} takes some of the rows")
    raise Refusal(codes.NORM_NO_LINEAR, f"its result goes to {at(stranger)}")


def join(survey: Survey, branches: Sequence[Found[Branch]], norm: Found[Norm] | None = None) -> Found[Projection]:
    """One launch for all of `branches`. Raises a `Refusal` if there can be none."""
    dtypes = {linear.dtype for branch in branches for linear in branch.match.linears}
    if len(dtypes) > 1:
        raise Refusal(codes.NORM_SHARED, f"its readers run in {' and '.join(sorted(map(str, dtypes)))}")
    if len(branches) > 1 and any(isinstance(branch.match, Loss) for branch in branches):
        raise Refusal(codes.NORM_SHARED, "it feeds a head with a loss, and another linear layer")
    if norm and any(isinstance(branch.match, Loss) and branch.match.linear.adapters for branch in branches):
        raise Refusal(codes.NORM_SHARED, "it feeds a head with a loss, and that head's adapter")
    area = Region.union([*([norm.region] if norm else []), *(branch.region for branch in branches)])
    results = [node for branch in branches for node in outputs(branch.match)]
    check(survey, area, results, dtypes.pop())
    return Found(Projection(norm.match if norm else None, tuple(branch.match for branch in branches)), area)


def without_norm(survey: Survey, branches: Sequence[Found[Branch]], ledger: Ledger) -> list[Found[Projection]]:
    """Launches for the branches that gain from one. Rotations share theirs, with the plain layers (values) if sound."""
    launches, projections = _smallest_launches(branches), []
    rotating = [launch for launch in launches if any(isinstance(branch.match, Rope) for branch in launch)]
    without_loss = [launch for launch in launches if not isinstance(launch[0].match, Loss)]
    for together in (without_loss, rotating) if rotating else ():
        members = {branch for launch in together for branch in launch}
        with suppress(Refusal):  # Smaller launches may be sound, and tell their own reasons if not.
            projections.append(join(survey, [branch for branch in branches if branch in members]))
            launches = [launch for launch in launches if launch not in together]
            break
    for launch in launches:
        special = [branch.match for branch in launch if not isinstance(branch.match, Plain)]
        try:
            projections += [join(survey, launch)] if special else []
        except Refusal as refusal:
            for branch in special:
                if isinstance(branch, Rope):
                    ledger.rotations[branch.linear.output] = refusal
                else:
                    ledger.decline(branch.kind, branch.source, refusal, (x for b in launch for x in b.region.nodes))
    return projections


def _smallest_launches(branches: Sequence[Found[Branch]]) -> list[list[Found[Branch]]]:
    """Only the pieces of one stored weight must stay together."""
    launches: list[list[Found[Branch]]] = []
    for branch in branches:
        touching = [launch for launch in launches if any(branch.region.nodes & b.region.nodes for b in launch)]
        launches = [launch for launch in launches if launch not in touching]
        launches.append([*(member for launch in touching for member in launch), branch])
    return launches

"""Joins a norm, the linear layers that read it and their branches into launches."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import Cover, at, check, outside_reader
from coda_inductor.graph.codes import SECOND_READER
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import same_width
from coda_inductor.patterns import codes
from coda_inductor.patterns.branches import outputs
from coda_inductor.patterns.layers import others
from coda_inductor.patterns.layers.linears import Layers, readers
from coda_inductor.patterns.ledger import Ledger
from coda_inductor.patterns.matches import Branch, Layer, Loss, NormLayer, Plain, Projection, Rope


def readers_of(survey: Survey, norm: NormLayer, layers: Layers) -> tuple[list[Layer], NormLayer]:
    """The linear layers that read the norm, and the norm with the views between. Refuses one that has no such layer."""
    views, found, strangers = readers(survey, norm.output, layers)
    if found or not strangers:
        shared = frozenset(views if strangers else ())
        return found, replace(norm, cover=norm.cover | Cover.of(views, (), shared), shared=shared)
    value, stranger = strangers[0]
    if stranger.op == "output":
        raise outside_reader(value, stranger)
    if survey[stranger].name == "slice" and same_width(stranger, value):
        raise Refusal(codes.NORM_ROWS, f"{at(stranger)} takes some of the rows")
    named = next(filter(None, (others.refusal(survey, node, depth=1) for _, node in strangers)), None)
    raise named or Refusal(codes.NORM_NO_LINEAR, f"its result goes to {at(stranger)}")


def join(survey: Survey, branches: Sequence[Branch], norm: NormLayer | None = None) -> Projection:
    """One launch for all of `branches`. Raises a `Refusal` if there can be none."""
    dtypes = {layer.dtype for branch in branches for layer in branch.layers}
    if len(dtypes) > 1:
        raise Refusal(codes.NORM_SHARED, f"its readers run in {' and '.join(sorted(map(str, dtypes)))}")
    if len(branches) > 1 and any(isinstance(branch, Loss) for branch in branches):
        raise Refusal(codes.NORM_SHARED, "it feeds a head with a loss, and another linear layer")
    if norm and any(isinstance(branch, Loss) and branch.layer.linear.adapters for branch in branches):
        raise Refusal(codes.NORM_SHARED, "it feeds a head with a loss, and that head's adapter")
    if norm and norm.operands.modulation and any(isinstance(branch, Loss) for branch in branches):
        raise Refusal(codes.NORM_FORM, "it is scaled or shifted for each sample, and feeds a head with a loss")
    projection = Projection(norm, tuple(branches))
    results, cover, dtype = [node for branch in branches for node in outputs(branch)], projection.cover, dtypes.pop()
    check(survey, cover, results, dtype)
    for normed in projection.normed:
        try:
            check(survey, cover, [*results, normed], dtype)
        except Refusal as refusal:
            raise Refusal(SECOND_READER, f"the norm has another reader, and {refusal.reason}") from None
    return projection


def without_norm(survey: Survey, branches: Sequence[Branch], ledger: Ledger) -> list[Projection]:
    """Launches for the branches that gain from one. Rotations share theirs, with the plain layers (values) if sound."""
    launches, projections = _smallest_launches(branches), []
    rotating = [launch for launch in launches if any(isinstance(branch, Rope) for branch in launch)]
    without_loss = [launch for launch in launches if not isinstance(launch[0], Loss)]
    for together in (without_loss, rotating) if rotating else ():
        members = {branch for launch in together for branch in launch}
        with suppress(Refusal):  # Smaller launches may be sound, and tell their own reasons if not.
            projections.append(join(survey, [branch for branch in branches if branch in members]))
            launches = [launch for launch in launches if launch not in together]
            break
    for launch in launches:
        special = [branch for branch in launch if not isinstance(branch, Plain)]
        try:
            projections += [join(survey, launch)] if special else []
        except Refusal as refusal:
            for branch in special:
                if isinstance(branch, Rope):
                    ledger.rotations[branch.layer.output] = refusal
                else:
                    ledger.decline(branch.kind, branch.source, refusal, (x for b in launch for x in b.cover.nodes))
    return projections


def _smallest_launches(branches: Sequence[Branch]) -> list[list[Branch]]:
    """Only the pieces of one stored weight must stay together."""
    launches: list[list[Branch]] = []
    for branch in branches:
        touching = [launch for launch in launches if any(branch.cover.nodes & b.cover.nodes for b in launch)]
        launches = [launch for launch in launches if launch not in touching]
        launches.append([*(member for launch in touching for member in launch), branch])
    return launches

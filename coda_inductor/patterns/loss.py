"""A head whose scores are reduced along the vocabulary: cross-entropy, log-sum-exp, and a label's score."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_inductor.epilogue.program import Formula
from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import Cover, at
from coda_inductor.graph.nodes import example, source, traced
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, guard_same_shape, is_number, is_tensor, same_shape, scalar, shape
from coda_inductor.operands import LossTerm, PerRow
from coda_inductor.patterns import codes, entropy
from coda_inductor.patterns.elementwise import express, is_elementwise
from coda_inductor.patterns.matches import Layer, Loss

Selection = tuple[tuple[int, int | None, int | None], ...]


class Placing(NamedTuple):
    """Where the head's elements lie in a tensor. Its rows are always in their first order."""

    classes: int
    """The axis of the vocabulary."""
    selection: Selection = ()
    regrouped: bool = False
    """Whether its axes are no longer the head's."""


class Reading(NamedTuple):
    output: Node
    term: LossTerm
    scores: Node
    labels: Node | None = None
    between: tuple[Node, ...] = ()
    """The nodes from `scores` to the term, which never exist once fused."""


def find_loss(survey: Survey, layer: Layer) -> Loss | None:
    """The reductions of this layer's scores. Raises a `Refusal` for a loss that a `Loss` cannot describe."""
    placings = _follow(survey, layer.output)
    readings = [reading for node, placing in placings.items() for reading in _readings(survey, node, placing)]
    reducing = [reading for reading in readings if reading.term.name != "picked"]
    if not reducing:
        return None
    main = min(reducing, key=lambda reading: (reading.labels is None, reading.term.name != "cross_entropy"))
    path = survey.cone(main.scores, placings)
    split = _logits_position(survey, path, layer.dtype, placings)
    logits, later = path[split], set(placings).difference(path[: split + 1])

    def route(reading: Reading) -> list[Node]:
        return [] if reading.scores is logits else survey.cone(reading.scores, later)

    def meaning(reading: Reading) -> tuple[Selection, Formula, list[Node]]:
        others = list(_per_row(survey, route(reading), placings, placings[reading.scores].selection))
        return placings[reading.scores].selection, express(survey, [logits, *others], route(reading)), others

    selection, scores, others = meaning(main)
    agreeing = [reading for reading in (main, *readings) if meaning(reading) == (selection, scores, others)]
    picking = next((reading for reading in agreeing if reading.labels), None)
    cover, terms = layer.cover | Cover.of(path[: split + 1]), {}
    for reading in agreeing[1:]:
        if picking is None or reading.labels is None or _labels(survey, reading) is _labels(survey, picking):
            terms[reading.output] = reading.term
            own, inputs = (*route(reading), *reading.between), (reading.labels, *reading.term, *others)
            cover |= Cover.of((*own, reading.output), inputs, _spared(survey, route(reading), reading.between))
    return Loss(
        layer,
        logits,
        _unless_identity(express(survey, path[:1], path[1 : split + 1])),
        _unless_identity(scores),
        selection,
        picking.labels if picking else None,
        dict(sorted(terms.items())),
        source(main.output),
        cover,
        tuple(_per_row(survey, route(main), placings, selection).values()),
    )


def _per_row(
    survey: Survey, route: list[Node], placings: Mapping[Node, Placing], selection: Selection
) -> dict[Node, PerRow]:
    """The operands of `route` that do not come from the head."""
    found: dict[Node, PerRow] = {}
    for node in route:
        classes, own, _ = placings[node]
        for operand in (x for x in survey.operands(node) if x not in placings):
            sizes = tuple(1 if axis == classes else size for axis, size in enumerate(shape(node)))
            is_one = equal(example(operand).numel(), 1)
            described = PerRow(operand, () if is_one else sizes, bool(own) and not is_one)
            earlier = found.setdefault(operand, described)
            alike = earlier.selected == described.selected and same_shape(earlier.shape, described.shape)
            if not alike or (described.selected and own != selection):
                raise Refusal(codes.LOSS_PATH, f"{at(node)} broadcasts an operand between two selections of the rows")
    return found


def _same_for_all_classes(survey: Survey, node: Node, placings: Mapping[Node, Placing], classes: int) -> list[Node]:
    """Those operands of `node`, unless they are computed from the head, which is the first of `placings`."""
    if survey[node].name not in ("mul", "div", "add", "sub"):
        return []
    head, axis = next(iter(placings)), classes - len(shape(node))
    others = (x for x in survey.operands(node) if x not in placings and dtype(x).is_floating_point)
    broadcast = (x for x in others if len(shape(x)) < -axis or equal(shape(x)[axis], 1))
    return [x for x in broadcast if x < head or not survey.depends(x, head)]


def _spared(survey: Survey, route: list[Node], between: tuple[Node, ...]) -> list[Node]:
    """The nodes that stay for their other readers, such as a metric. Inductor computes them inside those.

    Not one that leaves the graph, nor log-probabilities with a gradient: they would be stored, and nothing gained.
    """
    own = {*route, *between}

    def may_stay(node: Node) -> bool:
        others = [reader for reader in survey.readers[node] if reader not in own]
        trained = sum(is_tensor(reader) and example(reader).requires_grad for reader in others)
        return all(reader.op != "output" for reader in others) and (node in route or trained <= (node is between[-1]))

    return [node for node in own if may_stay(node)]


def _labels(survey: Survey, reading: Reading) -> Node:
    assert reading.labels is not None
    return survey.origin(reading.labels, reading.output, lambda node: survey[node].name == "reshape")[0]


def _unless_identity(function: Formula) -> Formula | None:
    return function if len(function) > 1 else None


def _follow(survey: Survey, head: Node) -> dict[Node, Placing]:
    """Everything that holds whole rows of a function of each logit, in graph order."""
    placings = {head: Placing(len(shape(head)) - 1)}
    vocabulary = shape(head)[-1]

    def accept(node: Node) -> bool:
        call = survey[node]
        known = {placings[operand] for operand in survey.operands(node) if operand in placings}
        if len(known) != 1 or call.name == "opaque":
            return False
        (placing,) = known
        if is_elementwise(survey, node, placings, _same_for_all_classes(survey, node, placings, placing.classes)):
            placings[node] = placing
        elif call.name == "permute":
            rows = [dim for dim in call["dims"] if dim != placing.classes]
            if rows == sorted(rows):
                placings[node] = Placing(call["dims"].index(placing.classes), placing.selection, regrouped=True)
        elif call.name in ("reshape", "slice") and placing.classes == len(shape(call.input)) - 1:
            if len(shape(node)) < 2 or not equal(shape(node)[-1], vocabulary):
                return False
            if call.name == "reshape":
                placings[node] = Placing(len(shape(node)) - 1, placing.selection, regrouped=True)
            elif not placing.regrouped and (selection := _selection(survey, node)):
                placings[node] = placing._replace(selection=placing.selection + selection)
        return node in placings

    return {node: placings[node] for node in (head, *survey.spread([head], accept))}


def _selection(survey: Survey, node: Node) -> Selection:
    call = survey[node]
    cuts = [cut for cut in call["cuts"] if cut.axis != len(shape(call.input)) - 1]
    fixed = all(bound is None or isinstance(bound, int) for cut in cuts for bound in (cut.start, cut.stop))
    if not (call["keeps_axes"] and fixed and all(equal(cut.step, 1) for cut in cuts)):
        return ()
    return tuple((cut.axis, cut.start, cut.stop) for cut in cuts)


def _logits_position(survey: Survey, path: list[Node], precision: torch.dtype, placings: Mapping[Node, Placing]) -> int:
    """The last node of `path` in the GEMM's dtype and shape through which all reads of the earlier ones pass.

    If its only reader is an exact copy in a wider dtype, which the graph returns, it is that copy.
    """
    best, open_reads = 0, set()
    for position, node in enumerate(path):
        open_reads.discard(node)
        if position and any(operand not in placings for operand in survey.operands(node)):
            break
        if not open_reads and dtype(node) == precision and placings[node] == placings[path[0]]:
            best = position
        open_reads.update(survey.readers[node])
    copy = survey.sole_reader(path[best])
    if (
        copy
        and copy in path
        and survey.is_lossless(copy)
        and any(reader.op == "output" for reader in survey.readers[copy])
    ):
        return best + 1
    return best


def _readings(survey: Survey, scores: Node, placing: Placing) -> Iterator[Reading]:
    def over_classes(node: Node) -> bool:
        return _is_class_axis(survey[node]["dim"], scores, placing)

    if any(survey[node].name in ("softmax", "log_softmax") for node in survey.readers[scores]):
        for node, term, between in entropy.sums(survey, scores, over_classes):
            yield Reading(node, term, scores, None, between)
    for node in survey.readers[scores]:
        call = survey[node]
        if call.args.get("input") is not scores:
            continue
        if call.name == "cross_entropy":
            yield Reading(node, _cross_entropy(survey, node, placing), scores, call["target"])
        elif call.name == "logsumexp" and _is_class_axis(call["dim"], scores, placing):
            yield Reading(node, LossTerm("logsumexp"), scores)
        elif _picks(survey, node, placing):
            yield Reading(node, LossTerm("picked"), scores, call["index"])
        elif call.name == "log_softmax" and _is_class_axis(call["dim"], scores, placing):
            yield from _log_probabilities(survey, scores, node, placing)


def _log_probabilities(survey: Survey, scores: Node, normalised: Node, placing: Placing) -> Iterator[Reading]:
    """The picks from a log-softmax. Any other reader of it is left for `barriers` to find."""
    between = [normalised]
    while (node := survey.sole_reader(between[-1])) is not None:
        if survey.keeps_rows(node) and placing.classes == len(shape(between[-1])) - 1 and len(shape(node)) > 1:
            placing = placing._replace(classes=len(shape(node)) - 1)
        elif not survey.is_identity(node):
            break
        between.append(node)
    for node in survey.readers[between[-1]]:
        call = survey[node]
        if call.name == "nll_loss" and call.input is between[-1]:
            yield Reading(node, _cross_entropy(survey, node, placing), scores, call["target"], tuple(between))
        elif _picks(survey, node, placing):
            yield Reading(node, LossTerm("log_probability"), scores, call["index"], tuple(between))


def _is_class_axis(dim: Any, scores: Node, placing: Placing) -> bool:
    dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
    return isinstance(dim, int) and dim % len(shape(scores)) == placing.classes


def _picks(survey: Survey, node: Node, placing: Placing) -> bool:
    """Whether `node` gathers one class from every row."""
    call = survey[node]
    if call.name != "gather" or not _is_class_axis(call["dim"], call.input, placing):
        return False
    sizes = [1 if axis == placing.classes else size for axis, size in enumerate(shape(call.input))]
    return dtype(call["index"]) == torch.int64 and guard_same_shape(shape(call["index"]), sizes)


def _cross_entropy(survey: Survey, node: Node, placing: Placing) -> LossTerm:
    call = survey[node]
    if placing.classes != 1:
        raise Refusal(codes.LOSS_AXIS, f"{at(node)} takes axis 1 of {shape(call.input)} for the classes")
    for option in ("weight", "size_average", "reduce"):
        if call[option] is not None:
            raise Refusal(codes.LOSS_OPTIONS, f"{at(node)} is given `{option}`")
    if dtype(call["target"]) != torch.int64:
        raise Refusal(codes.LOSS_OPTIONS, f"the targets of {at(node)} are {dtype(call['target'])}")
    smoothing, ignored = call.args.get("label_smoothing", 0.0), call["ignore_index"]
    if not is_number(smoothing) or is_tensor(ignored) or call["reduction"] not in ("mean", "sum", "none"):
        raise Refusal(codes.LOSS_OPTIONS, f"an option of {at(node)} is not a constant that we know")
    if not 0 <= traced(smoothing) <= 1:  # PyTorch ignores a negative one. If it is symbolic, this guards its range.
        raise Refusal(codes.LOSS_OPTIONS, f"the label smoothing of {at(node)} is not between 0 and 1")
    if isinstance(ignored, Node) and isinstance(example(ignored), int):
        ignored = example(ignored)
    return LossTerm("cross_entropy", ignored, call["reduction"], scalar(smoothing))


def is_picked_from(survey: Survey, reduction: Node) -> bool:
    """Whether labels choose among the classes that `reduction` runs over, which makes it a loss."""
    call = survey[reduction]
    scores = call.input if call.name == "logsumexp" else reduction
    views = survey.spread([scores], lambda node: survey[node].name in ("reshape", "cast", "permute", "slice"))
    picks = (survey[reader].name in ("gather", "nll_loss") for x in (scores, *views) for reader in survey.readers[x])
    return call.name == "cross_entropy" or any(picks)


def unreached(survey: Survey, path: list[Node], reduction: Node) -> Refusal:
    """Why `find_loss` found no loss behind the head at the end of `path`, whose start `reduction` reads."""
    placings = _follow(survey, path[-1])
    if blocker := next((node for node in reversed(path) if node not in placings), None):
        return Refusal(codes.LOSS_PATH, f"{at(blocker)} lies between the head and the loss")
    if not _is_class_axis(survey[reduction].args.get("dim"), path[0], placings[path[0]]):
        return Refusal(codes.LOSS_AXIS, f"{at(reduction)} runs over another axis of {shape(path[0])}")
    return Refusal(codes.LOSS_OPTIONS, f"nothing picks one class for each row from the result of {at(reduction)}")

"""A head whose scores are reduced along the vocabulary: cross-entropy, log-sum-exp, and a label's score."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_inductor.epilogue.program import Formula
from coda_inductor.findings import Refusal
from coda_inductor.graphs import example, source
from coda_inductor.patterns import codes
from coda_inductor.patterns.barriers import Found, at, region
from coda_inductor.patterns.formulas import express, is_elementwise
from coda_inductor.patterns.matches import CrossEntropy, Linear, Loss, RowStatistic
from coda_inductor.patterns.survey import Survey
from coda_inductor.patterns.values import dtype, equal, guard_same_shape, is_number, is_tensor, scalar, shape

Selection = tuple[tuple[int, int | None, int | None], ...]


class Layout(NamedTuple):
    """Where the head's elements lie in a tensor. Its rows are always in their first order."""

    classes: int
    """The axis of the vocabulary."""
    selection: Selection = ()
    regrouped: bool = False
    """Whether its axes are no longer the head's."""


class Reading(NamedTuple):
    reader: CrossEntropy | RowStatistic
    scores: Node
    labels: Node | None = None
    between: tuple[Node, ...] = ()
    """The nodes from `scores` to the reader, which never exist once fused."""


def find_loss(survey: Survey, layer: Found[Linear]) -> Found[Loss] | None:
    """The reductions of this layer's scores. Raises a `Refusal` for a loss that a `Loss` cannot describe."""
    linear = layer.match
    layouts = _follow(survey, linear.output)
    readings = [reading for node, layout in layouts.items() for reading in _readings(survey, node, layout)]
    reducing = [reading for reading in readings if getattr(reading.reader, "name", "") != "picked"]
    if not reducing:
        return None
    main = min(reducing, key=lambda reading: (reading.labels is None, isinstance(reading.reader, RowStatistic)))
    path = survey.cone(main.scores, layouts)
    split = _logits_position(survey, path, linear.dtype, layouts)
    logits, later = path[split], set(layouts).difference(path[: split + 1])

    def route(reading: Reading) -> list[Node]:
        return [] if reading.scores is logits else survey.cone(reading.scores, later)

    def meaning(reading: Reading) -> tuple[Selection, Formula]:
        return layouts[reading.scores].selection, express(survey, [logits], route(reading))

    selection, scores = meaning(main)
    agreeing = [reading for reading in (main, *readings) if meaning(reading) == (selection, scores)]
    picking = next((reading for reading in agreeing if reading.labels), None)
    area, readers = layer.region | region(path[: split + 1]), []
    for reading in agreeing[1:]:
        if picking is None or reading.labels is None or _labels(survey, reading) is _labels(survey, picking):
            readers.append(reading.reader)
            options = (getattr(reading.reader, name, None) for name in ("ignore_index", "label_smoothing"))
            own, inputs = (*route(reading), *reading.between), (reading.labels, *options)
            area |= region((*own, reading.reader.output), inputs, _spared(survey, route(reading), reading.between))
    loss = Loss(
        linear,
        logits,
        _unless_identity(express(survey, path[:1], path[1 : split + 1])),
        _unless_identity(scores),
        selection,
        picking.labels if picking else None,
        tuple(sorted(readers, key=lambda reader: survey.position[reader.output])),
        source(main.reader.output),
    )
    return Found(loss, area)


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
    return survey.origin(reading.labels, reading.reader.output, lambda node: survey[node].name == "reshape")[0]


def _unless_identity(function: Formula) -> Formula | None:
    return function if len(function) > 1 else None


def _follow(survey: Survey, head: Node) -> dict[Node, Layout]:
    """Everything that holds whole rows of a function of each logit, in graph order."""
    layouts = {head: Layout(len(shape(head)) - 1)}
    vocabulary = shape(head)[-1]

    def accept(node: Node) -> bool:
        call = survey[node]
        known = {layouts[operand] for operand in survey.operands(node) if operand in layouts}
        if len(known) != 1 or call.name == "opaque":
            return False
        (layout,) = known
        if is_elementwise(survey, node, layouts):
            layouts[node] = layout
        elif call.name == "permute":
            rows = [dim for dim in call["dims"] if dim != layout.classes]
            if rows == sorted(rows):
                layouts[node] = Layout(call["dims"].index(layout.classes), layout.selection, regrouped=True)
        elif call.name in ("reshape", "slice") and layout.classes == len(shape(call.input)) - 1:
            if len(shape(node)) < 2 or not equal(shape(node)[-1], vocabulary):
                return False
            if call.name == "reshape":
                layouts[node] = Layout(len(shape(node)) - 1, layout.selection, regrouped=True)
            elif not layout.regrouped and (selection := _selection(survey, node)):
                layouts[node] = layout._replace(selection=layout.selection + selection)
        return node in layouts

    return {node: layouts[node] for node in (head, *survey.spread([head], accept))}


def _selection(survey: Survey, node: Node) -> Selection:
    call = survey[node]
    cuts = [cut for cut in call["cuts"] if cut.axis != len(shape(call.input)) - 1]
    fixed = all(bound is None or isinstance(bound, int) for cut in cuts for bound in (cut.start, cut.stop))
    if not (call["keeps_axes"] and fixed and all(equal(cut.step, 1) for cut in cuts)):
        return ()
    return tuple((cut.axis, cut.start, cut.stop) for cut in cuts)


def _logits_position(survey: Survey, path: list[Node], precision: torch.dtype, layouts: Mapping[Node, Layout]) -> int:
    """The last node of `path` in the GEMM's dtype and shape through which all reads of the earlier ones pass.

    If its only reader is an exact copy in a wider dtype, which the graph returns, it is that copy.
    """
    best, open_reads = 0, set()
    for position, node in enumerate(path):
        open_reads.discard(node)
        if not open_reads and dtype(node) == precision and layouts[node] == layouts[path[0]]:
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


def _readings(survey: Survey, scores: Node, layout: Layout) -> Iterator[Reading]:
    for node in survey.readers[scores]:
        call = survey[node]
        if call.args.get("input") is not scores:
            continue
        if call.name == "cross_entropy":
            yield Reading(_cross_entropy(survey, node, layout), scores, call["target"])
        elif call.name == "logsumexp" and _is_class_axis(call["dim"], scores, layout):
            yield Reading(RowStatistic(node, "logsumexp"), scores)
        elif _picks(survey, node, layout):
            yield Reading(RowStatistic(node, "picked"), scores, call["index"])
        elif call.name == "log_softmax" and _is_class_axis(call["dim"], scores, layout):
            yield from _log_probabilities(survey, scores, node, layout)


def _log_probabilities(survey: Survey, scores: Node, normalised: Node, layout: Layout) -> Iterator[Reading]:
    """The picks from a log-softmax. Any other reader of it is left for `barriers` to find."""
    between = [normalised]
    while (node := survey.sole_reader(between[-1])) is not None:
        if survey.keeps_rows(node) and layout.classes == len(shape(between[-1])) - 1 and len(shape(node)) > 1:
            layout = layout._replace(classes=len(shape(node)) - 1)
        elif not survey.is_identity(node):
            break
        between.append(node)
    for node in survey.readers[between[-1]]:
        call = survey[node]
        if call.name == "nll_loss" and call.input is between[-1]:
            yield Reading(_cross_entropy(survey, node, layout), scores, call["target"], tuple(between))
        elif _picks(survey, node, layout):
            yield Reading(RowStatistic(node, "log_probability"), scores, call["index"], tuple(between))


def _is_class_axis(dim: Any, scores: Node, layout: Layout) -> bool:
    dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
    return isinstance(dim, int) and dim % len(shape(scores)) == layout.classes


def _picks(survey: Survey, node: Node, layout: Layout) -> bool:
    """Whether `node` gathers one class from every row."""
    call = survey[node]
    if call.name != "gather" or not _is_class_axis(call["dim"], call.input, layout):
        return False
    sizes = [1 if axis == layout.classes else size for axis, size in enumerate(shape(call.input))]
    return dtype(call["index"]) == torch.int64 and guard_same_shape(shape(call["index"]), sizes)


def _cross_entropy(survey: Survey, node: Node, layout: Layout) -> CrossEntropy:
    call = survey[node]
    if layout.classes != 1:
        raise Refusal(codes.LOSS_AXIS, f"{at(node)} takes axis 1 of {shape(call.input)} for the classes")
    for option in ("weight", "size_average", "reduce"):
        if call[option] is not None:
            raise Refusal(codes.LOSS_OPTIONS, f"{at(node)} is given `{option}`")
    if dtype(call["target"]) != torch.int64:
        raise Refusal(codes.LOSS_OPTIONS, f"the targets of {at(node)} are {dtype(call['target'])}")
    smoothing, ignored = call.args.get("label_smoothing", 0.0), call["ignore_index"]
    if not is_number(smoothing) or is_tensor(ignored) or call["reduction"] not in ("mean", "sum", "none"):
        raise Refusal(codes.LOSS_OPTIONS, f"an option of {at(node)} is not a constant that we know")
    if isinstance(ignored, Node) and isinstance(example(ignored), int):
        ignored = example(ignored)
    return CrossEntropy(node, ignored, call["reduction"], scalar(smoothing))


def is_picked_from(survey: Survey, reduction: Node) -> bool:
    """Whether labels choose among the classes that `reduction` runs over, which makes it a loss."""
    call = survey[reduction]
    scores = call.input if call.name == "logsumexp" else reduction
    views = survey.spread([scores], lambda node: survey[node].name in ("reshape", "cast", "permute", "slice"))
    picks = (survey[reader].name in ("gather", "nll_loss") for x in (scores, *views) for reader in survey.readers[x])
    return call.name == "cross_entropy" or any(picks)


def unreached(survey: Survey, path: list[Node], reduction: Node) -> Refusal:
    """Why `find_loss` found no loss behind the head at the end of `path`, whose start `reduction` reads."""
    layouts = _follow(survey, path[-1])
    if blocker := next((node for node in reversed(path) if node not in layouts), None):
        return Refusal(codes.LOSS_PATH, f"{at(blocker)} lies between the head and the loss")
    if not _is_class_axis(survey[reduction].args.get("dim"), path[0], layouts[path[0]]):
        return Refusal(codes.LOSS_AXIS, f"{at(reduction)} runs over another axis of {shape(path[0])}")
    return Refusal(codes.LOSS_OPTIONS, f"nothing picks one class for each row from the result of {at(reduction)}")

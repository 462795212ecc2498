"""Attention that a model spells out: a product, steps on its scores, a softmax, and a product with the weights."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from coda_inductor import torch_private as private
from coda_inductor.attention import codes
from coda_inductor.attention.axes import Axes
from coda_inductor.attention.calls import Call, Term, number
from coda_inductor.attention.form import Form
from coda_inductor.attention.products import SUMMED, Product, product
from coda_inductor.attention.repeats import Heads, unrepeated
from coda_inductor.attention.scores import Place, Scores
from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import Cover, at, check
from coda_inductor.graph.nodes import describe, example
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, guard_same_shape, is_tensor, shape

_REACH = 32
"""The most steps between a softmax and either product."""
_OTHER_PRODUCTS = ("linear", "matmul", "mm", "addmm", "einsum", "conv1d", "conv2d", "scaled_dot_product_attention")


def path_through(survey: Survey, softmax: Node) -> list[Node] | None:
    """The nodes from one product of activations through `softmax` to another. Only then is it an attention's."""
    if not survey.readers[softmax] or survey[softmax].name != "softmax":
        return None
    before, after = _way(survey, softmax, survey.operands), _way(survey, softmax, survey.readers.__getitem__)
    return [*reversed(before), *after[1:]] if before and after else None


def _way(survey: Survey, start: Node, neighbours: Callable[[Node], Sequence[Node]]) -> list[Node] | None:
    """A way to a product, through tensors that are about as large as `start`."""
    ways, seen, size = [[start]], {start}, _size(start)
    while ways:
        way = ways.pop()
        if len(way) > 1 and product(survey, way[-1]):
            return way
        passes = way[-1] is start or (size // 2 <= _size(way[-1]) <= size and describe(way[-1]) not in _OTHER_PRODUCTS)
        for node in reversed(neighbours(way[-1]) if passes and len(way) < _REACH else ()):
            if node not in seen and is_tensor(node) and dtype(node).is_floating_point:
                seen.add(node)
                ways.append([*way, node])
    return None


def _size(node: Node) -> int:
    return private.number_hint(example(node).numel()) or 0


def read(survey: Survey, path: list[Node]) -> Call:
    first, second = product(survey, path[0]), product(survey, path[-1])
    assert first is not None and second is not None
    if not all(private.is_plain_example(example(node)) for node in path):
        raise Refusal(codes.KERNEL, "an operand is a tensor subclass, nested, or under a `torch.func` transform")
    if not all(private.number_hint(size) for node in (*first.operands, *second.operands) for size in shape(node)):
        raise Refusal(codes.SHAPE, "a size is zero or depends on data")
    scores = Scores(survey, path[:-1], first)
    keys = int(scores.key in first.labels[1])
    own = set(first.labels[1 - keys]) - set(first.labels[keys])
    if not own or scores.key in first.labels[1 - keys] or any(pair != {max(own), scores.key} for pair in scores.kept):
        raise Refusal(codes.FORM, f"the softmax after {at(path[0])} does not run along the keys of one query")
    return _Reader(survey, scores, max(own), first.operands[1 - keys]).call(path, first, keys, second)


class _Reader:
    """Finds the batch and the heads among the leading axes, which may be merged or split anywhere on the way."""

    def __init__(self, survey: Survey, scores: Scores, query: int, q: Node) -> None:
        self.survey, self.scores, self.query = survey, scores, query
        leads = [[shape(x.node)[x.labels.index(label)] for label in self._lead(x)] for x in scores.places]
        if survey[q].name == "reshape" and len(leads[0]) == 1 and len(shape(q)) == 3:
            whole = shape(survey[q].input)
            leads += [list(whole[:2])] if len(whole) == 4 and guard_same_shape(whole[2:], shape(q)[1:]) else []
        split = [lead for lead in leads if len(lead) > 1]
        if any(not guard_same_shape(lead[:1], split[0][:1]) for lead in split):
            raise Refusal(codes.SHAPE, f"the scores' leading axes are regrouped as {split}")
        self.heads = int(math.prod(split[0][1:])) if split else 1

    def _lead(self, place: Place) -> list[int]:
        return sorted(set(place.labels) - {self.query, self.scores.key})

    def _axes(self, place: Place, lead: Sequence[int], *last: int) -> Axes:
        order = tuple(place.labels.index(label) if label in place.labels else -1 for label in (*lead, *last))
        sizes = (int(shape(place.node)[axis]) if axis >= 0 else 1 for axis in order[1:-2])
        return Axes(order, tuple(sizes) if len(lead) > 2 else (self.heads,) * (len(lead) == 1))

    def _term(self, place: Place, node: Node, factor: float) -> Term:
        axes = self._axes(place, self._lead(place), self.query, self.scores.key)
        return Term(place.node, axes, 1.0, dtype(node)).through(node, factor)

    def _operand(self, place: Place, result: Node, lead: Sequence[int], *last: int) -> Heads:
        """One head of it may serve neighbouring heads of the `result`."""
        axes = self._axes(place, lead, *last)
        sizes = [shape(place.node)[axis] if axis >= 0 else 1 for axis in axes.order[:-2]]
        full = [
            equal(size, shape(result)[label]) or not equal(size, 1) for size, label in zip(sizes, lead, strict=True)
        ]
        if (lead and not full[0]) or any(
            size != 1 for size in sizes[full.index(False) if False in full else len(full) :]
        ):
            raise Refusal(codes.SHAPE, f"{at(place.node)} of shape {shape(place.node)} is broadcast to {shape(result)}")
        return Heads(place.node, axes)

    def call(self, path: list[Node], first: Product, keys: int, second: Product) -> Call:
        survey, scores, start, end = self.survey, self.scores, path[0], path[-1]
        lead = self._lead(scores.places[0])
        q = self._operand(Place(first.operands[1 - keys], first.labels[1 - keys]), start, lead, self.query, SUMMED)
        k = self._operand(Place(first.operands[keys], first.labels[keys]), start, lead, scores.key, SUMMED)
        v, result = self._values(second, end)
        (q, q_factor), (k, k_factor), (v, _) = self._peeled(q), self._peeled(k), self._peeled(v, exact=True)
        narrowest = min(dtype(start), torch.promote_types(dtype(q.node), dtype(k.node)), key=lambda each: each.itemsize)
        precision = torch.promote_types(narrowest, dtype(end))
        keeps, biases = (tuple(self._term(*each) for each in own) for own in (scores.keeps, scores.biases))
        sinks = scores.sinks and self._term(*scores.sinks)
        inputs = [x.node for x in (q, k, v, *keeps, *biases, sinks) if x]
        output = result.node
        cover = Cover.of([*path, *scores.inert, output], inputs)
        check(survey, cover, [output], precision, scores.inert)
        rounding = str(scores.rounding).removeprefix("torch.")
        form = Form(
            scores.scale * q_factor * k_factor, scores.cap, scores.dropout, scores.fill, True, rounding, bool(sinks)
        )
        unrepeated_k, v = unrepeated(k, v, end, survey.memory)
        return Call(output, q, unrepeated_k, v, form, precision, keeps, biases, sinks or None, axes=result.axes)

    def _values(self, second: Product, end: Node) -> tuple[Heads, Heads]:
        """The values, and the result."""
        weights = self.scores.places[-1]
        side = int(second.operands[0] is not weights.node)
        new = dict(zip(weights.labels, second.labels[side], strict=False))
        width = set(second.labels[1 - side]) - set(second.labels[side])
        plain = second.operands[side] is weights.node and second.addend is None and number(second.alpha, "factor") == 1
        if not plain or new[self.scores.key] != SUMMED or len(width) != 1 or new[self.query] in second.labels[1 - side]:
            raise Refusal(codes.FORM, f"{at(end)} is no plain sum of the values over the keys")
        lead = [new[label] for label in self._lead(weights)]
        own = [shape(weights.node)[second.labels[side].index(label)] for label in lead]
        if not guard_same_shape(own, [shape(end)[label] for label in lead]):
            raise Refusal(codes.SHAPE, f"the weights of shape {shape(weights.node)} are broadcast to {shape(end)}")
        values = self._operand(Place(second.operands[1 - side], second.labels[1 - side]), end, lead, SUMMED, *width)
        axes = self._axes(Place(end, tuple(range(len(shape(end))))), lead, new[self.query], *width)
        split = self.survey.sole_reader(end)
        if (
            split
            and axes.order == (0, 1, 2)
            and self.survey[split].name == "reshape"
            and self._splits_heads(split, end)
        ):
            return values, Heads(split)
        return values, Heads(end, axes)

    def _splits_heads(self, whole: Node, merged: Node) -> bool:
        return len(shape(whole)) == 4 and guard_same_shape(shape(whole)[1:], (self.heads, *shape(merged)[1:]))

    def _peeled(self, heads: Heads, *, exact: bool = False) -> tuple[Heads, float]:
        """Steps back over views and, unless it must stay `exact`, over widening casts and factors."""
        survey, (node, axes, _), factor = self.survey, heads, 1.0
        while len(operands := survey.operands(node)) == 1 and is_tensor(earlier := operands[0]):
            call, same = survey[node], example(node).requires_grad == example(earlier).requires_grad
            if not (same and survey.is_final(node) and survey.is_final(earlier, since=node)) or call.in_place:
                break
            if call.name == "permute":
                axes = axes._replace(order=tuple(call["dims"][axis] if axis >= 0 else axis for axis in axes.order))
            elif call.name == "reshape" and axes.order in ((0, 1, 2), (0, 2, 1)) and self._splits_heads(earlier, node):
                axes = Axes((0, 1, axes.order[1] + 1, axes.order[2] + 1))
            elif (
                not exact
                and survey.is_scaling(node)
                and dtype(earlier) == dtype(node)
                and number(survey.factor(node), "scale") > 0
            ):
                factor *= number(survey.factor(node), "scale")
            elif not survey.is_lossless(node) or (exact and dtype(earlier) != dtype(node)):
                break
            node = earlier
        return Heads(node, axes), factor

"""Elementwise functions of one linear layer (an activation) or of two that read the same rows (a gate)."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from coda_inductor import tree
from coda_inductor.findings import Kind, Refusal, Source
from coda_inductor.graph.barriers import Cover, check
from coda_inductor.graph.nodes import source
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, same_width
from coda_inductor.patterns.elementwise import express, is_affine, is_elementwise
from coda_inductor.patterns.layers.linears import Layers, readers
from coda_inductor.patterns.matches import Layer, Map, NormLayer, Projection


class KnownNorms(NamedTuple):
    by_input: Mapping[Node, NormLayer]
    nodes: Container[Node]


def find_maps(survey: Survey, layers: Sequence[Layer], norms: KnownNorms) -> list[Map]:
    """The largest function that each of `layers` enters. They have one dtype, and read the same rows."""
    by_output = {layer.output: layer for layer in layers}
    sources = {output: frozenset([output]) for output in by_output}

    def accept(node: Node) -> bool:
        if node in norms.nodes or not is_elementwise(survey, node, sources):
            return False
        read = frozenset().union(*(sources[operand] for operand in survey.operands(node)))
        if len(read) <= 2:
            sources[node] = read
        return node in sources

    reached = dict.fromkeys(survey.spread(by_output, accept))
    ends: dict[frozenset[Node], list[Node]] = defaultdict(list)
    for node in reached:
        if dtype(node) in (layers[0].dtype, *map(dtype, sources[node])) and not _repeats_its_input(survey, node):
            ends[sources[node]].append(node)

    maps: list[Map] = []
    taken: set[Node] = set()
    for read in sorted(ends, key=len, reverse=True):
        if read & taken:
            continue
        inputs = survey.ordered(read)
        cones = [survey.cone(end, reached) for end in reversed(ends[read])]
        nodes = next((cone for cone in cones if _has_one_exit(survey, inputs, cone)), cones[0])
        if not is_affine(survey, nodes):
            taken |= read
            own = tuple(by_output[node] for node in inputs)
            cover = Cover.of(nodes).union(layer.cover for layer in own)
            kind: Kind = "gated" if len(own) == 2 else "activation"
            maps.append(Map(kind, own, express(survey, inputs, nodes), nodes[-1], _site(survey, nodes), cover))
    return maps


def _repeats_its_input(survey: Survey, node: Node) -> bool:
    return survey.is_identity(node) and dtype(survey[node].input) == dtype(node)


def _has_one_exit(survey: Survey, inputs: list[Node], nodes: list[Node]) -> bool:
    inside = set(nodes)
    return all(inside.issuperset(survey.readers[node]) for node in (*inputs, *nodes[:-1]))


def _site(survey: Survey, nodes: list[Node]) -> Source:
    return source(next(node for node in reversed(nodes) if not survey.is_identity(node)))


def with_tail(survey: Survey, projection: Projection, layers: Layers, claimed: Container[Node]) -> Projection | None:
    """Lets a lone map take in the linear layer that is its only reader, unless that is `claimed` already."""
    lone, *others = projection.branches
    if others or not isinstance(lone, Map) or lone.operands or not same_width(lone.output, lone.layers[0].output):
        return None
    between, found, strangers = readers(survey, lone.output, layers)
    if strangers or len(found) != 1 or (tail := found[0]).output in claimed or tail.dtype != lone.layers[0].dtype:
        return None
    if projection.cover.nodes.intersection(tree.find(tail.linear, Node)):
        return None
    cover = tail.cover.unshared() | Cover.of(between)
    tailed = replace(projection, branches=(replace(lone, tail=replace(tail, cover=cover)),))
    with suppress(Refusal):  # The map is sound without it.
        check(survey, tailed.cover, [tail.output, *tailed.normed], tail.dtype)
        return tailed
    return None

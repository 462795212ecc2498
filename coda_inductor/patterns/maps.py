"""Elementwise functions of one linear layer (an activation) or of two that read the same rows (a gate)."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from coda_inductor.findings import Kind, Source
from coda_inductor.graphs import source
from coda_inductor.patterns.barriers import Found, region
from coda_inductor.patterns.formulas import express, is_affine, is_elementwise
from coda_inductor.patterns.linears import Layers
from coda_inductor.patterns.matches import Linear, Map, Norm
from coda_inductor.patterns.survey import Survey
from coda_inductor.patterns.values import dtype, same_width


class KnownNorms(NamedTuple):
    by_input: Mapping[Node, Found[Norm]]
    nodes: Container[Node]


def find_maps(survey: Survey, layers: Sequence[Found[Linear]], norms: KnownNorms) -> list[Found[Map]]:
    """The largest function that each of `layers` enters. They have one dtype, and read the same rows."""
    by_output = {layer.match.output: layer for layer in layers}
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
        if dtype(node) == layers[0].match.dtype and not _repeats_its_input(survey, node):
            ends[sources[node]].append(node)

    maps: list[Found[Map]] = []
    taken: set[Node] = set()
    for read in sorted(ends, key=len, reverse=True):
        if read & taken:
            continue
        inputs = survey.ordered(read)
        cones = [survey.cone(end, reached) for end in reversed(ends[read])]
        nodes = next((cone for cone in cones if _has_one_exit(survey, inputs, cone)), cones[0])
        if not is_affine(survey, nodes):
            taken |= read
            area = region(nodes)
            for node in inputs:
                area |= by_output[node].region
            linears = tuple(by_output[node].match for node in inputs)
            kind: Kind = "gated" if len(linears) == 2 else "activation"
            formula = express(survey, inputs, nodes)
            maps.append(Found(Map(kind, linears, formula, nodes[-1], _site(survey, nodes)), area))
    return maps


def _repeats_its_input(survey: Survey, node: Node) -> bool:
    return survey.is_identity(node) and dtype(survey[node].input) == dtype(node)


def _has_one_exit(survey: Survey, inputs: list[Node], nodes: list[Node]) -> bool:
    inside = set(nodes)
    return all(inside.issuperset(survey.readers[node]) for node in (*inputs, *nodes[:-1]))


def _site(survey: Survey, nodes: list[Node]) -> Source:
    return source(next(node for node in reversed(nodes) if not survey.is_identity(node)))


def with_tail(survey: Survey, found: Found[Map], layers: Layers) -> Found[Map] | None:
    """The map with the linear layer that is its only reader."""
    if found.match.operands or not same_width(found.match.output, found.match.linears[0].output):
        return None
    between: list[Node] = []
    node = survey.sole_reader(found.match.output)
    while node is not None and survey.keeps_rows(node):
        between.append(node)
        node = survey.sole_reader(node)
    tail = layers.by_product.get(node) if node else None
    if tail is None or tail.match.input not in (found.match.output, *between) or tail.match.adapters:
        return None
    if tail.match.dtype != found.match.linears[0].dtype or {tail.match.weight, tail.match.bias} & found.region.nodes:
        return None
    return Found(replace(found.match, tail=tail.match), found.region | tail.region | region(between))

"""A graph as plain data, taken before the pass rewrites it in place."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from coda_inductor import torch_private as private
from coda_inductor.findings import Source
from coda_inductor.graph.nodes import describe, example, source
from coda_inductor.reparam.rewrite.apply import Record
from coda_inductor.transform import Transformed

_GEMMS = ("linear", "addmm", "mm", "matmul")


@dataclass(frozen=True, eq=False)
class Step:
    """An input of a graph, or an operation that fills new memory. A view counts as the step that it views."""

    body: str
    name: str
    operation: str
    """Empty for an input."""
    inputs: tuple[Step, ...]
    shape: tuple[int, ...]
    """At the traced sizes."""
    bytes: int
    is_weight: bool
    """Whether it is a parameter, or is computed from parameters alone."""
    requires_grad: bool
    source: Source

    @property
    def is_gemm(self) -> bool:
        return self.operation in _GEMMS and any(step.is_weight for step in self.inputs)

    @property
    def is_attention(self) -> bool:
        """A softmax over several heads' scores stands for one that is spelled out."""
        return self.operation == "scaled_dot_product_attention" or (self.operation == "softmax" and len(self.shape) > 3)


class Snapshot(NamedTuple):
    code: str
    steps: tuple[Step, ...]
    """In the order in which they run, with those of each body where it is called."""

    @staticmethod
    def of(module: GraphModule) -> Snapshot:
        return Snapshot(code(module), tuple(_steps(module, "")))

    def owners(self, transformed: Transformed) -> dict[Step, Record]:
        """The region that stands for each replaced step."""
        regions = transformed.regions.items()
        named = {(body, name): record for body, records in regions for record in records for name in record.replaced}
        return {step: named[step.body, step.name] for step in self.steps if (step.body, step.name) in named}


def code(module: GraphModule) -> str:
    return module.print_readable(print_output=False)


def _steps(module: GraphModule, path: str) -> Iterator[Step]:
    made: dict[Node, Step] = {}
    for node in module.graph.nodes:
        for argument in node.all_input_nodes:
            if argument.op == "get_attr" and isinstance(body := getattr(module, argument.target, None), GraphModule):
                yield from _steps(body, f"{path}.{argument.target}".lstrip("."))
        value, read = example(node), [argument for argument in node.all_input_nodes if argument in made]
        if not isinstance(value, torch.Tensor):
            if read and isinstance(value, tuple | list) and value and all(_views(item, read[0]) for item in value):
                made[node] = made[read[0]]
            continue
        if viewed := [argument for argument in read if _views(value, argument)]:
            made[node] = made[viewed[0]]
            continue
        inputs = tuple(dict.fromkeys(made[argument] for argument in read))
        shape = tuple(private.number_hint(size) or 0 for size in value.shape)
        is_input = node.op in ("placeholder", "get_attr")
        operation = "" if is_input else describe(node).strip("_")
        is_weight = all(step.is_weight for step in inputs) if inputs else isinstance(value, torch.nn.Parameter)
        size = math.prod(shape) * value.element_size()
        made[node] = Step(path, node.name, operation, inputs, shape, size, is_weight, value.requires_grad, source(node))
        yield made[node]


def _views(value: Any, node: Node) -> bool:
    return not set(private.memories(value)).isdisjoint(private.memories(example(node)))

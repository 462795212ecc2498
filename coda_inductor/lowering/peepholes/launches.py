"""Reads and edits the calls of ``coda::launch`` in an ATen graph."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from coda_inductor.epilogue.program import Output, Program
from coda_inductor.lowering import op, plain_ops  # noqa: F401 (registers the ops)
from coda_inductor.lowering.plan import FEW_ROWS, Plan
from coda_inductor.torch_private import inductor_setting, value

LAUNCH = torch.ops.coda.launch.default
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default, torch.ops.aten.alias.default)


class Call(NamedTuple):
    node: Any
    operands: list[Node]
    program: Program
    plan: Plan

    @property
    def blocks(self) -> Node | None:
        """The list of its live rows."""
        return self.operands[-1] if self.program.skips == "rows" else None


def call_of(node: Any) -> Call:
    operands, program, plan = node.args
    return Call(node, list(operands), Program.loads(program), Plan.loads(plan))


def unviewed(node: Node) -> Node:
    """The earliest node that holds the same elements in the same shape."""
    found, shape = node, value(node).shape
    while node.target in _RESHAPES:
        node = node.all_input_nodes[0]
        found = node if str(value(node).shape) == str(shape) else found
    return found


def producer(matrix: Node) -> tuple[Call, int, Output] | None:
    """The launch that gives `matrix`, and which part and output of it does."""
    item: Any = unviewed(matrix)
    if item.target is not operator.getitem or item.args[0].target is not LAUNCH:
        return None
    call = call_of(item.args[0])
    index, output = [(i, x) for i, part in enumerate(call.program.parts) for x in part.outputs][item.args[1]]
    return call, index, output


def short_calls(graph: Graph) -> Iterator[Call]:
    """The GEMMs beside which another kernel's launch would cost much.

    Each is read when its turn comes, so it shows the edits made for those before it.
    """
    for call in map(call_of, graph.find_nodes(op="call_function", target=LAUNCH)):
        if call.plan.family == "triton" and call.plan.rows <= FEW_ROWS and call.program.a and not call.program.skips:
            yield call


def unlist_lone_results(graph: Graph) -> int:
    """Inductor's C++ wrapper takes a list of one tensor for a tensor, in older releases."""
    launches = graph.find_nodes(op="call_function", target=LAUNCH) if inductor_setting("cpp_wrapper", {}) else []
    lone = [node for node in launches if len(value(node)) == 1]
    for node in lone:
        with graph.inserting_before(node):
            result = insert(graph, torch.ops.coda.launch_one.default, *node.args, example=value(node)[0])
        pin_strides(result)
        for old in (*node.users, node):
            old.replace_all_uses_with(result)
            graph.erase_node(old)
    return len(lone)


def insert(graph: Graph, target: Callable[..., Any], *args: Any, example: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = example
    return node


def pin_strides(node: Node) -> None:
    """Inductor lays an op's arguments out as they were when it was traced. These are new, so it is told."""
    node.meta["eager_input_vals"] = (map_arg(node.args, value), {})

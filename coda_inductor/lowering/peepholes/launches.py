"""Reads and edits the calls of ``coda::launch`` in an ATen graph."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from coda_inductor.epilogue.program import Program
from coda_inductor.lowering import op  # noqa: F401 (registers the ops)
from coda_inductor.lowering.plan import FEW_ROWS, Plan
from coda_inductor.torch_private import inductor_setting, value

LAUNCH = torch.ops.coda.launch.default


class Call(NamedTuple):
    node: Node
    operands: list[Node]
    program: Program
    plan: Plan


def short_calls(graph: Graph) -> Iterator[Call]:
    """The GEMMs beside which another kernel's launch would cost much.

    Each is read when its turn comes, so it shows the edits made for those before it.
    """
    for node in graph.find_nodes(op="call_function", target=LAUNCH):
        operands, program_text, plan_text = node.args
        plan = Plan.loads(plan_text)
        short = plan.family == "triton" and plan.rows <= FEW_ROWS
        if short and (program := Program.loads(program_text)).a and not program.skips:
            yield Call(node, list(operands), program, plan)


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

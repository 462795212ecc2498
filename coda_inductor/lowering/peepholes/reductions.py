"""Moves a pass that only finds a matrix's peaks or column sums into an earlier launch that stores or loads it."""

import operator

import torch
from torch.fx import Graph, Node

from coda_inductor import torch_private as private
from coda_inductor.epilogue.program import Op
from coda_inductor.lowering.choice import HOPPER, family
from coda_inductor.lowering.peepholes.launches import LAUNCH, Call, call_of, insert, pin_strides, producer
from coda_inductor.torch_private import value

_FINISHES = (torch.ops.aten.sum.dim_IntList, torch.ops.aten.amax.default)

Holder = tuple[Call, int, tuple[Op, ...], int]
"""A launch, its part that has the matrix, operations to append to that part's, and the matrix's place among them."""


def absorb_all(graph: Graph) -> int:
    return sum(map(_absorb, graph.find_nodes(op="call_function", target=LAUNCH)))


def _absorb(node: Node) -> bool:
    own = call_of(node)
    (part, *others), matrix = own.program.parts, own.operands[0]
    reduces = all(output.is_peak or output.by_columns for output in part.outputs)
    if others or [op.name for op in part.ops] != ["tile"] or not reduces or not _only_finished(own):
        return False
    holders = (found for found in (_storer(matrix), *_loaders(matrix, node)) if found)
    if (holder := next((x for x in holders if x[0].blocks is own.blocks and _only_finished(x[0])), None)) is None:
        return False
    call, index, ops, position = holder
    parts, added = list(call.program.parts), tuple(output._replace(value=position) for output in part.outputs)
    first = sum(len(each.outputs) for each in parts[: index + 1])
    parts[index] = parts[index]._replace(ops=parts[index].ops + ops, outputs=parts[index].outputs + added)
    program, rows = call.program._replace(parts=tuple(parts)), value(matrix).shape[0]
    plan = call.plan
    if not program.a or plan.family == "cublas":  # A pass's tile depends on its reductions, and not on the GPU.
        plan = family(plan.family).plan(program, rows if isinstance(rows, int) else None, HOPPER)
    call.node.args = (call.operands, program.dumps(), plan.dumps())
    with private.faking(value(matrix)):
        call.node.meta["val"] = values = LAUNCH(list(map(value, call.operands)), *call.node.args[1:])
    pin_strides(call.node)
    for item in list(call.node.users):
        item.update_arg(1, item.args[1] + len(added) * (item.args[1] >= first))
        item.meta["val"] = values[item.args[1]]
    for item in list(own.node.users):
        with node.graph.inserting_after(call.node):
            place = first + item.args[1]
            item.replace_all_uses_with(insert(node.graph, operator.getitem, call.node, place, example=values[place]))
        node.graph.erase_node(item)
    node.graph.erase_node(node)
    return True


def _storer(matrix: Node) -> Holder | None:
    if (found := producer(matrix)) is None:
        return None
    call, index, output = found
    if output.sink != "store" or output.transposed or call.program.skips == "depth":
        return None
    return call, index, (Op("round", (output.value,), (output.dtype,)),), len(call.program.parts[index].ops)


def _loaders(matrix: Node, before: Node) -> list[Holder]:
    calls = [call_of(node) for node in matrix.users if node.target is LAUNCH and node < before]
    return [
        (call, index, (), position)
        for call in calls
        for index, part in enumerate(call.program.parts)
        for position, op in enumerate(part.ops)
        if op.name == "tile" and op.attrs[0] in call.program.whole_tiles(part)
        if call.operands[op.attrs[0]] is matrix
    ]


def _only_finished(call: Call) -> bool:
    """Whether nothing depends on how many partial results it gives."""
    partials = (item for item in call.node.users if call.program.outputs[item.args[1]].sink != "store")
    return all(user.target in _FINISHES and user.args[1:] == ([0],) for item in partials for user in item.users)

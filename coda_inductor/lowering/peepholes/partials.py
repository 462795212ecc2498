"""Lets a launch finish the reduction that gives one of its row vectors, such as ``rsqrt(partials.sum(0) / d + eps)``.

Each tile then sums the same few numbers again, which costs less than a launch.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_inductor.epilogue.program import Op, Operand, Part
from coda_inductor.lowering.peepholes.launches import LAUNCH, Call, pin_strides, short_calls
from coda_inductor.torch_private import value

_aten = torch.ops.aten
_MAPS = {
    _aten.add.Tensor: "add",
    _aten.sub.Tensor: "sub",
    _aten.mul.Tensor: "mul",
    _aten.div.Tensor: "div",
    _aten.rsqrt.default: "rsqrt",
    _aten.clamp_min.default: "maximum",
}
_MOST_LOADED = 8192
"""For one tile. More would not stay in registers."""


def absorb_all(graph: Graph) -> int:
    return sum(map(_absorb, short_calls(graph)))


def _absorb(call: Call) -> bool:
    program, rows = call.program, call.plan.rows
    absorbed = {
        i: node
        for i, (operand, node) in enumerate(zip(program.operands, call.operands, strict=True))
        if operand.role == "row" and _follows_from_partials(node, rows)
    }
    if not absorbed:
        return False
    # The operands are numbered anew, without the absorbed ones and with the partial sums last.
    kept = [i for i in range(len(call.operands)) if i not in absorbed]
    nodes, operands = [call.operands[i] for i in kept], [program.operands[i] for i in kept]

    def partials(node: Node) -> int:
        if node not in nodes:
            nodes.append(node)
            operands.append(Operand("partials", "float32", value(node).shape[0]))
        return nodes.index(node)

    def rewritten(part: Part) -> Part:
        ops: list[Op] = []
        known: dict[Any, int] = {}

        def add(op: Op) -> int:
            ops.append(op)
            return len(ops) - 1

        def spell(node: Any) -> int:
            if not isinstance(node, Node):
                return add(Op("constant", (), (float(node),)))
            if node not in known and node.target in _MAPS:
                known[node] = add(Op(_MAPS[node.target], tuple(map(spell, node.args))))
            elif node not in known:
                known[node] = add(Op("row", (), (partials(node.all_input_nodes[0]),)))
            return known[node]

        moved: list[int] = []
        for op in part.ops:
            if op.name == "row" and op.attrs[0] in absorbed:
                moved.append(spell(absorbed[op.attrs[0]]))
            else:
                moved.append(add(op.among(kept)._replace(args=tuple(moved[i] for i in op.args))))
        outputs = tuple(output._replace(value=moved[output.value]) for output in part.outputs)
        return Part(part.width, tuple(tuple(map(kept.index, terms)) for terms in part.b), tuple(ops), outputs)

    parts = tuple(map(rewritten, program.parts))
    program = program._replace(operands=tuple(operands), a=tuple(map(kept.index, program.a)), parts=parts)
    call.node.args = (nodes, program.dumps(), call.plan.dumps())
    pin_strides(call.node)
    return True


def _follows_from_partials(node: Node, rows: int) -> bool:
    """Whether `node` is an elementwise function of constants and of sums over launches' partial results."""
    vector = value(node)
    if node.kwargs or not isinstance(vector, torch.Tensor) or vector.dim() != 1 or vector.dtype != torch.float32:
        return False
    if node.target in _MAPS:
        inputs = node.all_input_nodes
        alike = all(_follows_from_partials(x, rows) and str(value(x).shape) == str(vector.shape) for x in inputs)
        return alike and all(isinstance(x, Node | int | float) for x in node.args)
    if node.target is not _aten.sum.dim_IntList or node.args[1:] != ([0],):
        return False
    summed = node.all_input_nodes[0]
    if summed.target is not operator.getitem or summed.all_input_nodes[0].target is not LAUNCH:
        return False
    count = value(summed).shape[0]
    return value(summed).dtype == torch.float32 and isinstance(count, int) and 0 < count * rows <= _MOST_LOADED

"""bitsandbytes' 4-bit layers, respelled as plain ones whose weight is unpacked just before each use and never saved."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from coda_inductor import torch_private as private
from coda_inductor.graph.effects import Mode, modes
from coda_inductor.graph.nodes import bodies_of, describe, example, nodes_in, run
from coda_inductor.operators import DEQUANTISE

_PRODUCT = (
    "A",
    "B",
    "shapeB",
    "absmax",
    "blocksize",
    "quant_type",
    "bias",
    "absmax_8bit",
    "absmax_code",
    "absmax_offset",
)
_AROUND_FORWARD = {"_set_grad_enabled", "view"}
_BACKWARD = {
    "_set_grad_enabled",
    "to",
    "iadd",
    "sum",
    "matmul",
    "dequantize_blockwise.default",
    "dequantize_4bit.default",
}
_FEW_ROWS = 256
"""With no more, as in decoding, bitsandbytes' kernel that reads the packed weight beats unpacking it."""


def respell(graph: Graph) -> bool:
    """Tells whether it has found any."""
    casts: dict[Any, Node] = {}
    found = [(node, call) for node in graph.nodes if (call := _product(node)) and not _decodes(call["A"])]
    mode = modes(graph) if found else {}
    shared = {node: _first_cast(call["A"], casts, mode) for node, call in found}
    for node, call in found:
        x, result = call["A"], example(node)[0] if bodies_of(node) else example(node)
        if not example(x).numel() or (dtype := _gemm_dtype(example(x), mode[node])) is None:
            continue
        nested = [call[name] for name in _PRODUCT[-3:] if call.get(name) is not None]
        layer = (call["B"], list(call["shapeB"]), call["absmax"], call["blocksize"], call["quant_type"], nested, dtype)
        with graph.inserting_before(node):
            weight = graph.call_function(DEQUANTISE, layer)
            y = graph.call_function(F.linear, (shared[node], weight, call.get("bias")))
            whole = y if dtype == result.dtype else graph.call_method("to", (y, result.dtype))
        with private.faking(result):
            weight.meta.update(node.meta, example_value=run(weight, example))
            y.meta.update(node.meta, example_value=result.to(dtype))
        whole.meta.update(node.meta, example_value=result)
        _replace(node, whole)
    return bool(found)


def _product(node: Node) -> dict[str, Any] | None:
    """The arguments of a 4-bit product, alone or in an `autograd.Function` with a linear layer's backward."""
    if describe(node) == "gemm_4bit.default":
        trains = any(getattr(example(x), "requires_grad", False) for x in node.all_input_nodes)
        return None if trains and example(node).requires_grad else _arguments(node)
    if describe(node) != "autograd_function_apply" or len(bodies := bodies_of(node)) != 2:
        return None
    products = [x for x in bodies[0].graph.nodes if describe(x) == "gemm_4bit.default"]
    if len(products) != 1 or not _is_only(bodies[0], _AROUND_FORWARD | {"gemm_4bit.default"}):
        return None
    returned: Any = bodies[0].graph.output_node().args[0]
    only_result = all(user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users)
    if returned[0][0] is not products[0] or not only_result or not _is_linear_backward(bodies[1]):
        return None
    outer = dict(zip(bodies[0].graph.find_nodes(op="placeholder"), node.args[2:], strict=True))
    call = _arguments(products[0])
    while call["B"] not in outer:
        call["B"] = call["B"].args[0]
    return dict(map_arg(call, outer.__getitem__)) if outer.keys() >= set(nodes_in(call)) else None  # type: ignore[arg-type]


def _arguments(product: Node) -> dict[str, Any]:
    return dict(zip(_PRODUCT, product.args, strict=False)) | product.kwargs


def _is_only(body: GraphModule, names: set[str]) -> bool:
    calls = (x for x in body.graph.nodes if x.op.startswith("call"))
    return all(describe(x) in names or isinstance(example(x), int | torch.SymInt | torch.SymBool) for x in calls)


def _is_linear_backward(body: GraphModule) -> bool:
    """Whether the gradient goes into nothing but a product with the unpacked weight and a sum, which are returned."""
    gradient, *_ = body.graph.find_nodes(op="placeholder")
    ends = (describe(x) in ("matmul", "sum") and [user.op for user in x.users] == ["output"] for x in gradient.users)
    return _is_only(body, _BACKWARD) and all(ends)


def _decodes(x: Node) -> bool:
    value = example(x)
    rows = private.number_hint(value.numel() // value.shape[-1])
    return (
        value.is_cuda
        and not value.requires_grad
        and rows is not None
        and rows <= _FEW_ROWS
        and value.shape[-2:-1] == (1,)
    )


def _gemm_dtype(x: Tensor, mode: Mode) -> torch.dtype | None:
    """That of a plain linear layer in its place. None where the graph changes the autocast."""
    if any(name == "_enter_autocast" for name, _ in mode.contexts):
        return None
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _first_cast(x: Node, casts: dict[Any, Node], mode: dict[Node, Mode]) -> Node:
    """Each layer casts its input for itself. With one cast, the layers that read the same rows can be told."""
    if x.target != "to" or len(x.users) != 1 or x not in mode or example(x) is example(source := x.all_input_nodes[0]):
        return x
    unwritten = private.write_count(example(source)) == 0
    return casts.setdefault((source, example(x).dtype, example(x).device, mode[x]), x) if unwritten else x


def _replace(node: Node, result: Node) -> None:
    for old in list(node.users) if bodies_of(node) else ():
        old.replace_all_uses_with(result)
        node.graph.erase_node(old)
    node.replace_all_uses_with(result)
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    for operand in operands:
        if not operand.users and (operand.op == "get_attr" or operand.target == "to"):
            node.graph.erase_node(operand)
            if operand.op == "get_attr" and not node.graph.find_nodes(op="get_attr", target=operand.target):
                delattr(node.graph.owning_module, str(operand.target))


def unpack_again(joint: Graph) -> None:
    """Has the backward unpack each weight anew, where the partitioner would save it or a view of it."""
    unpacked: set[Node] = set()
    for node in joint.nodes:
        is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
        if node.target is DEQUANTISE or (is_view and node.args[0] in unpacked):
            unpacked.add(node)
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=node.meta.get("ac_graph_id", 0))

"""Lets a launch store a result straight into one slot of a longer tensor: ``buffer[:, :, position] = result``.

That is how a decoding step extends its keys and values. The buffer is an argument of the graph, of the shape
``[M, groups, slots, width]`` or ``[M, slots, groups, width]``.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_inductor.lowering.peepholes.launches import Call, insert, pin_strides, short_calls
from coda_inductor.lowering.triton.tiling import Tiling
from coda_inductor.torch_private import value

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten.reshape.default, _aten.permute.default, _aten.unsqueeze.default)


class _Write(NamedTuple):
    put: Node
    """The ``index_put`` that makes the buffer's new value."""
    commit: Node
    """The ``copy_`` that gives it that value, at the graph's end."""
    buffer: Node
    position: Node
    axis: int
    width: int


def absorb_all(graph: Graph) -> int:
    if count := sum(map(_absorb, short_calls(graph))):
        _merge_counters(graph)
    return count


def _absorb(call: Call) -> bool:
    """Replaces `call` with one that writes in place, and tells whether it did."""
    results: dict[Any, Node] = {user.args[1]: user for user in call.node.users}
    sinks = [output.sink for part in call.program.parts for output in part.outputs]
    if len(results) != len(sinks) or len(results) != len(call.node.users):
        return False
    found = {i: write for i, sink in enumerate(sinks) if sink == "store" and (write := _write_of(results[i]))}
    first = next(iter(found.values()), None)
    writes = {i: w for i, w in found.items() if first and (w.axis, w.width) == (first.axis, first.width)}
    if first is None:
        return False

    graph = call.node.graph
    with graph.inserting_before(call.node):
        outputs: list[Any] = [
            writes[i].buffer if i in writes else _allocate(graph, call, value(results[i])) for i in range(len(sinks))
        ]
        if None in outputs:
            return False
        bits = sum(1 << i for i in writes)
        tiling = Tiling.of(call.plan)._replace(slots=bits, slot_axis=first.axis, slot_width=first.width)
        operands = [*call.operands, *(write.position for write in writes.values())]
        arguments = (operands, outputs, call.program.dumps(), tiling.plan().dumps())
        pin_strides(insert(graph, torch.ops.coda.launch_into.default, *arguments, example=None))
    for i, result in results.items():
        if write := writes.get(i):
            write.commit.replace_all_uses_with(write.buffer)
            graph.erase_node(write.commit)
            write.put.replace_all_uses_with(write.buffer)
            graph.erase_node(write.put)
            _erase_with_readers(result)
        else:
            result.replace_all_uses_with(outputs[i])
            graph.erase_node(result)
    graph.erase_node(call.node)
    return True


def _merge_counters(graph: Graph) -> None:
    """Advances the positions of all buffers in one kernel, where each would have its own."""
    by_step: dict[int, list[Node]] = {}
    for commit in graph.find_nodes(op="call_function", target=_aten.copy_.default):
        counter, total = commit.all_input_nodes[0], commit.all_input_nodes[-1]
        advances = total.target is _aten.add.Tensor and total.args[0] is counter and type(total.args[1]) is int
        if advances and len(total.users) == 1 and not total.kwargs and value(counter).dtype == torch.int64:
            by_step.setdefault(total.args[1], []).append(commit)
    for step, commits in by_step.items():
        totals = [commit.all_input_nodes[-1] for commit in commits]
        if len(totals) < 2 or len({value(total).device for total in totals}) > 1:
            continue
        with graph.inserting_before(min(commits)):
            counters = [total.args[0] for total in totals]
            merged = insert(graph, _aten._foreach_add.Scalar, counters, step, example=list(map(value, totals)))
            for i, total in enumerate(totals):
                total.replace_all_uses_with(insert(graph, operator.getitem, merged, i, example=value(total)))
                graph.erase_node(total)


def _write_of(result: Node) -> _Write | None:
    """The write that is the only reader of `result`, if nothing reads its buffer's old value."""
    node = result
    while len(node.users) == 1 and next(iter(node.users)).target in _VIEWS:
        node = next(iter(node.users))
    put: Any = next(iter(node.users), None)
    if len(node.users) != 1 or put.target is not _aten.index_put.default or put.kwargs or any(put.args[3:]):
        return None
    buffer, (*whole_axes, position), written = put.args[:3]
    axis, (target, source, stored) = len(whole_axes), map(value, (buffer, node, result))
    if written is not node or any(whole_axes) or axis not in (1, 2) or target.dim() != 4 or source.dim() != 4:
        return None
    commits = [user for user in buffer.users if user.target is _aten.copy_.default and user.args == (buffer, put)]
    if buffer.op != "placeholder" or len(commits) != 1 or len(buffer.users) != 2:
        return None
    if any(_shares_memory(value(returned), value(put)) for returned in put.graph.output_node().all_input_nodes):
        return None  # It stands for a copy, which a later write to the buffer must not change.

    rows, width = stored.shape[0], target.shape[3]
    expected = [(rows, stored.stride(0)), (target.shape[3 - axis], width), (width, 1)]
    expected.insert(axis, (1, 0))
    in_order = all(
        _same(source.shape[i], size) and (_same(size, 1) or _same(source.stride(i), stride))
        for i, (size, stride) in enumerate(expected)
    )
    # A reshape that had to copy has strides that say nothing about the order in which the kernel makes the elements.
    is_view = _shares_memory(source, stored)
    fits = _same(target.shape[0], rows) and _is_static(width) and _same(target.stride(3), 1)
    alike = (target.dtype, target.device) == (stored.dtype, stored.device)
    position = _without_zero(position)
    index = value(position)
    is_one = index.dtype == torch.int64 and index.device == stored.device and _same(index.numel(), 1)
    if not (in_order and is_view and fits and alike and is_one and position < result.all_input_nodes[0]):
        return None
    return _Write(put, commits[0], buffer, position, axis, width)


def _without_zero(position: Node) -> Node:
    """``arange(1) + counter`` is the counter."""
    if position.target is _aten.add.Tensor and not position.kwargs and len(position.all_input_nodes) == 2:
        for zero, other in (position.all_input_nodes, position.all_input_nodes[::-1]):
            if zero.target is torch.ops.prims.iota.default and zero.args == (1,) and zero.kwargs["start"] == 0:
                return other
    return position


def _allocate(graph: Graph, call: Call, like: torch.Tensor) -> Node | None:
    """An uninitialised tensor, or None if the graph does not have its sizes."""
    rows = call.operands[call.program.row_operand]
    if not all(_is_static(size) or _same(size, value(rows).shape[0]) for size in like.shape):
        return None
    sizes = [
        size if _is_static(size) else insert(graph, _aten.sym_size.int, rows, 0, example=size) for size in like.shape
    ]
    return insert(graph, _aten.empty.memory_format, sizes, dtype=like.dtype, device=like.device, example=like)


def _erase_with_readers(node: Node) -> None:
    for user in list(node.users):
        _erase_with_readers(user)
    node.graph.erase_node(node)


def _shares_memory(x: Any, y: torch.Tensor) -> bool:
    return isinstance(x, torch.Tensor) and x.untyped_storage() is y.untyped_storage()


def _same(x: Any, y: Any) -> bool:
    return statically_known_true(x == y)


def _is_static(size: Any) -> bool:
    return isinstance(size, int)

"""Sums scattered rows in a buffer of their own number, not in one as tall as their table.

Inductor makes a table's gradient by zeroing an fp32 table, adding each row to its place, and reading all of it again to
round it or to add it to another gradient. With a large vocabulary nearly all of that is zeros.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from coda_inductor import torch_private as private
from coda_inductor.lowering.peepholes.launches import insert
from coda_inductor.torch_private import value

aten, prims = torch.ops.aten, torch.ops.prims
_CONVERT = prims.convert_element_type.default
_PUT, _MASKED_PUT = aten.index_put.default, private.masked_index_put
"""An embedding's gradient is the first in older releases of PyTorch, and the second in newer ones."""
_TALLER = 2
"""A table that is not this many times as tall as the scattered rows costs less as it is."""
SMALLEST = 2**26
"""A table of fewer elements saves the GPU less time than the four more launches cost the host."""


def compact(graph: Graph) -> int:
    scatters = (node for target in (_PUT, _MASKED_PUT) for node in graph.find_nodes(op="call_function", target=target))
    return sum(_rewrite(graph, node) for node in list(scatters) if _scatters_few_rows(node))


def _arguments(node: Any) -> tuple[Any, ...]:
    """The table, the indices, the rows, whether they accumulate, and the mask of those that count."""
    if node.target is _PUT:
        return *node.args[:3], node.args[3:] == (True,), None
    table, mask, indices, rows = node.args
    return table, indices, rows, True, mask


def _scatters_few_rows(node: Node) -> bool:
    table, indices, rows, accumulates, _ = _arguments(node)
    if not accumulates or table.target != aten.full.default or table.args[1] != 0 or len(indices) != 1:
        return False
    table, index, rows = value(table), value(indices[0]), value(rows)
    if table.dim() != 2 or not table.is_floating_point() or index.dtype not in (torch.int32, torch.int64):
        return False
    count, height = private.number_hint(index.numel()), private.number_hint(table.shape[0])
    whole = rows.dim() == index.dim() + 1 and index.dim() > 0 and index.device == table.device
    large = (private.number_hint(table.numel()) or 0) >= SMALLEST
    return whole and large and bool(count and height) and height >= _TALLER * count


def _rewrite(graph: Graph, scatter: Node) -> bool:
    """Each row of the table that is named elects one of its namers, whose place in the small buffer takes the sum."""
    zeros, (index,), rows, _, mask = _arguments(scatter)
    replaced = [scatter]
    if rounded := _only_user(scatter, _CONVERT):
        replaced.append(rounded)
    wide = value(scatter).dtype
    exact = torch.promote_types(value(replaced[-1]).dtype, wide) == wide  # The addend's rows pass through `wide`.
    if addend := _addend(replaced[-1]) if exact else None:
        replaced += replaced[-1].users
    if (last := replaced[-1]) is scatter:
        return False
    result = value(last)

    def call(target: Any, *args: Any, **kwargs: Any) -> Node:
        with result.fake_mode:
            return insert(graph, target, *args, example=target(*map_arg(args, value), **kwargs), **kwargs)

    def filled(shape: list[Any], dtype: torch.dtype) -> Node:
        return call(aten.full.default, shape, 0, dtype=dtype, device=result.device)

    with graph.inserting_before(last):
        height, width = zeros.args[0]
        if mask is not None:  # An index that the mask hides may lie outside the table.
            index = call(aten.remainder.Scalar, index, height)
            rows = call(aten.where.self, mask, rows, filled([], value(rows).dtype))
        names = call(aten.reshape.default, index, [-1])
        count = size if isinstance(size := value(names).shape[0], int) else call(aten.sym_size.int, names, 0)
        places = call(
            prims.iota.default, count, start=0, step=1, dtype=torch.int64, device=result.device, requires_grad=False
        )
        elected = call(aten.index_put.default, filled([height], torch.int64), [names], places)
        table = addend or filled([height, width], result.dtype)
        # The addend is read here and not in the last step, where several rows would read and write one place.
        start = (
            call(_CONVERT, call(aten.index.Tensor, addend, [names]), wide) if addend else filled([count, width], wide)
        )
        place = call(aten.index.Tensor, elected, [index])
        sums = call(aten.index_put.default, start, [place], rows, True)
        summed = call(_CONVERT, call(aten.index.Tensor, sums, [place]), result.dtype)
        last.replace_all_uses_with(call(aten.index_put.default, table, [index], summed))
    for node in (*reversed(replaced), zeros):
        if not node.users:
            graph.erase_node(node)
    return True


def _only_user(node: Node, target: Any) -> Node | None:
    return next(iter(node.users)) if [user.target for user in node.users] == [target] else None


def _addend(node: Node) -> Node | None:
    """The table that `node` is added to, if that is all that happens to it."""
    if (total := _only_user(node, aten.add.Tensor)) is None or total.kwargs or len(total.all_input_nodes) != 2:
        return None
    (other,) = (each for each in total.all_input_nodes if each is not node)
    if not isinstance(value(other), torch.Tensor):
        return None
    return other if len({str((x.shape, x.stride(), x.dtype)) for x in map(value, (other, total, node))}) == 1 else None

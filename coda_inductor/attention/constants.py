"""The route of a mask that is a constant, found in time and memory that are linear in its length.

Its recipe runs on the CPU. A value too large to hold is kept as a `_Sum` or a `_Band`, which is all that the usual
masks need. For any other, nothing is found here, and the mask is classified when it is first used.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from coda_inductor import torch_private as private
from coda_inductor.attention.origin import Recipe
from coda_inductor.attention.repeats import adds_axes
from coda_inductor.attention.structure import Route, recover, spans
from coda_inductor.graph.nodes import example, torch_name

LARGEST = 2**22
"""The most elements that a tensor gets here."""
_FILLS = {"ones": 1, "ones_like": 1, "new_ones": 1, "zeros": 0, "zeros_like": 0, "new_zeros": 0}
_SAME = ("to", "bool", "int", "long", "float", "contiguous", "clone")
_CONJUNCTIONS = ("and", "and_", "logical_and")
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq"}
_ELEMENTWISE = (*_SAME, *_CONJUNCTIONS, *_MIRRORED, "ne", "add", "sub", "mul", "or", "or_", "invert", "logical_not")


class _TooLarge(Exception):
    pass


class _Sum(NamedTuple):
    """Whole numbers: one for each query, ``[..., queries, 1]``, plus one for each key, ``[..., 1, keys]``."""

    row: Tensor
    column: Tensor


class _Band(NamedTuple):
    """One from each query's `start` key up to its `stop`, and zero elsewhere. Both are ``[..., queries, 1]``."""

    start: Tensor
    stop: Tensor


def route(recipe: Recipe, queries: int, keys: int, *, negated: bool = False) -> Route | None:
    """None if it is not found, or if padded queries need a call of their own."""
    with private.real_tensors(), torch.device("cpu"):
        try:
            found = spans_of(recipe, negated=negated)
        except _TooLarge:
            return None
        header = recover(found, found.shape[1], queries, keys).header
    return None if header.padded else header.route


def spans_of(recipe: Recipe, *, negated: bool = False) -> Tensor:
    values: dict[Node, Any] = {}
    for node in recipe.steps:
        args, kwargs = map_arg(map_aggregate((node.args, node.kwargs), _on_cpu), values.__getitem__)
        values[node] = _value(node, args, kwargs)
    mask, shape = values[node], example(node).shape
    if isinstance(mask, Tensor) and not _is_large(shape):
        return spans(_as_rows(~mask if negated else mask))
    band = _inverted(_band(mask, shape[-1]), shape[-1]) if negated else _band(mask, shape[-1])
    start, stop = (_as_rows(x.expand(*shape[:-1], 1))[..., 0] for x in band)
    seen = start < stop
    return torch.stack((start.where(seen, shape[-1]), stop.where(seen, 0) - 1, (stop - start) * seen)).int()


def _on_cpu(argument: Any) -> Any:
    names_device = isinstance(argument, torch.device) or (isinstance(argument, str) and argument.startswith("cuda"))
    return "cpu" if names_device else argument


def _is_large(shape: Any) -> bool:
    return math.prod(shape) > LARGEST


def _value(node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    name, like = torch_name(node), example(node)
    call: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    kwargs = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
    given = [item for x in (*args, *kwargs.values()) for item in (x if isinstance(x, list) else [x])]
    large = isinstance(like, Tensor) and _is_large(like.shape)
    if large and name in _FILLS:
        return torch.full((), _FILLS[name], dtype=like.dtype).expand(like.shape)
    if not any(isinstance(x, _Sum | _Band) for x in given):
        if not large or name == "expand" or _adds_batch_axes(node):
            return call(*args, **kwargs)
        args = [_thin(x) if isinstance(x, Tensor) else x for x in args]
        small = not _is_large(
            torch.broadcast_shapes(*(x.shape for x in (*args, *kwargs.values()) if torch.is_tensor(x)))
        )
        if name in _ELEMENTWISE and small:
            return call(*args, **kwargs).expand(like.shape)
    if not large or not args or like.dim() < 2 or (kwargs and name not in (*_SAME, "tril", "triu")):
        raise _TooLarge
    return _symbolic(name, args, kwargs, node)


def _symbolic(name: str, args: Any, kwargs: dict[str, Any], node: Node) -> _Sum | _Band:
    shape, (x, *rest) = example(node).shape, args
    if name in ("add", "sub") and example(node).dtype == torch.int64:
        return _Sum(*map(getattr(operator, name), *map(_sum, args)))
    if name in _MIRRORED:
        return _compared(name, _Sum(*map(operator.sub, *map(_sum, args))), shape)
    start, stop = _band(x, shape[-1])
    if name in _CONJUNCTIONS:
        other = _band(rest[0], shape[-1])
        return _Band(torch.maximum(start, other.start), torch.minimum(stop, other.stop))
    if name in ("tril", "triu"):
        edge = torch.arange(shape[-2])[:, None] + (rest[0] if rest else kwargs.get("diagonal", 0))
        return (
            _Band(start, torch.minimum(stop, edge + 1)) if name == "tril" else _Band(torch.maximum(start, edge), stop)
        )
    if name in ("invert", "logical_not") and example(node).dtype == torch.bool:
        return _inverted(_Band(start, stop), shape[-1])
    before = example(node.all_input_nodes[0]).shape
    if name in (*_SAME, "expand") and before[-2:] == shape[-2:]:
        return _Band(start, stop)
    if _adds_batch_axes(node):
        return _Band(*(side.expand(*before[:-1], 1).reshape(*shape[:-1], 1) for side in (start, stop)))
    raise _TooLarge


def _inverted(band: _Band, keys: int) -> _Band:
    (start, stop), empty = band, band.start >= band.stop
    if not (empty | (start == 0) | (stop == keys)).all():
        raise _TooLarge
    first = (start == 0) & ~empty
    return _Band(stop * first, torch.where(first | empty, keys, start))


def _as_rows(mask: Tensor) -> Tensor:
    """A mask that all heads share, as [batch or 1, queries or 1, keys]."""
    return mask[(None,) * (4 - mask.dim())][:, 0]


def _adds_batch_axes(node: Node) -> bool:
    return adds_axes(node) and example(node.all_input_nodes[0]).shape[-2:] == example(node).shape[-2:]


def _thin(x: Tensor) -> Tensor:
    """`x` with a size of one along each axis that it is broadcast along."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def _sum(x: Any) -> _Sum:
    if isinstance(x, _Sum):
        return x
    thin = torch.atleast_2d(_thin(torch.as_tensor(x))) if isinstance(x, int | Tensor) else None
    if thin is None or thin.dtype != torch.int64 or 1 not in thin.shape[-2:]:
        raise _TooLarge
    return _Sum(thin, thin.new_zeros(1, 1)) if thin.shape[-1] == 1 else _Sum(thin.new_zeros(1, 1), thin)


def _band(x: Any, keys: int) -> _Band:
    if isinstance(x, _Band):
        return x
    if isinstance(x, Tensor) and (((x := torch.atleast_2d(_thin(x))) == 0) | (x == 1)).all():
        first, last, count = spans(x != 0).long()[..., None]
        if (count == 0).logical_or(last - first + 1 == count).all():
            width = keys // x.shape[-1]  # A single column stands for all keys.
            return _Band(first * width, (last + 1) * width)
    raise _TooLarge


def _compared(name: str, difference: _Sum, shape: Any) -> _Band:
    """The keys at which `difference` stands to zero as `name` says. They are one run if the keys' part is sorted."""
    row, column = difference
    if (column.diff() < 0).any():
        row, column, name = -row, -column, _MIRRORED[name]
    if (column.diff() < 0).any():
        raise _TooLarge
    batch = torch.broadcast_shapes(row.shape[:-2], column.shape[:-2])
    column, wanted = column.expand(*batch, 1, shape[-1])[..., 0, :], -row.expand(*batch, shape[-2], 1)[..., 0]
    low, high = (
        torch.searchsorted(column.contiguous(), wanted.contiguous(), right=r)[..., None] for r in (False, True)
    )
    start = {"gt": high, "ge": low, "eq": low}.get(name, torch.zeros_like(low))
    return _Band(start, {"lt": low, "le": high, "eq": high}.get(name, torch.full_like(low, shape[-1])))

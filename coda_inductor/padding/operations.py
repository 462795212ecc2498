"""What an ordinary operation does with the rows of its operands. One that is not known here may mix them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.fx import Node

from coda_inductor.attention.axes import from_heads, in_heads, laid_out
from coda_inductor.attention.inserted import copy_heads
from coda_inductor.findings import Refusal
from coda_inductor.graph.indexing import read
from coda_inductor.graph.nodes import describe, example, source, torch_name
from coda_inductor.graph.spelling import Call, spell
from coda_inductor.graph.values import dtype, equal, hint, is_number, is_tensor, same_shape, shape
from coda_inductor.padding import codes
from coda_inductor.padding.axes import Axes, keeps_features, long, reshaped, sizes

_EVERYWHERE = frozenset(
    """
    add sub mul neg abs exp expm1 sigmoid tanh erf sin cos logsigmoid softsign tanhshrink softplus relu relu6 silu mish
    selu hardswish hardsigmoid gelu elu leaky_relu hardtanh maximum minimum lt le gt ge where clamp masked_fill dropout
    detach cast expand
    """.split()  # noqa: SIM905
)
"""Elementwise, and finite on finite numbers, as their slopes are. A skipped row's NaN would spoil a gradient."""
_ALONG: tuple[str, ...] = (
    "mean",
    "sum",
    "var",
    "softmax",
    "log_softmax",
    "logsumexp",
    "cat",
    "stack",
    "repeat_interleave",
    "pieces",
)
_ALONG += ("topk", "gather")


class Rows(NamedTuple):
    """A value that is right only at the live positions."""

    stream: Node
    """The input of the first region that it comes from."""
    axes: Axes
    origin: Node | None = None
    """The result of a region or an attention that has the same features in each row."""
    zeros: bool = False
    """Whether its skipped rows are known to hold zeros."""
    offset: bool = False
    """Whether it stays away from zero, as a variance with its eps does."""


def refusal(node: Node, what: str = "may mix rows") -> Refusal:
    return Refusal(codes.READ, f"`{describe(node)}` at {source(node)} {what}")


def call_of(node: Node) -> Call:
    """Beside `spell`, it knows what the rewrite of attention has put in, and copies that broadcast."""
    x = node.args[0] if node.args else None
    if node.target in (laid_out, copy_heads):
        return Call("reshape", {"input": x})
    if node.target in (in_heads, from_heads) and sorted(order := node.args[1]) == [0, 1, 2, 3]:  # type: ignore
        dims = order if node.target is in_heads else tuple(map(order.index, range(4)))  # type: ignore
        return Call("permute", {"input": x, "dims": dims})
    call = spell(node)
    if call.name == "opaque" and (top := read(node)).name in ("topk", "item"):
        return top
    if call.name == "cat":  # An empty cache.
        full = [each for each in call["tensors"] if not equal(example(each).numel(), 0)]
        alone = len(full) == 1 and dtype(full[0]) == dtype(node)
        return Call("reshape", {"input": full[0]}) if alone else Call("cat", {"tensors": full, "dim": call["dim"]})
    return (
        Call("expand", {"input": x}) if call.name == "opaque" and torch_name(node) in ("expand", "expand_as") else call
    )


def through(node: Node, call: Call, known: Mapping[Node, Rows]) -> Rows | None:
    """The rows of its result, if it reads any that are `known`. Raises a `Refusal` unless it keeps them apart."""
    operands = [x for x in call.operands if x in known]
    if call.name == "opaque" or call.in_place:
        raise refusal(node)
    if not operands:
        return None
    x, rows = operands[0], known[operands[0]]
    own = Rows(rows.stream, rows.axes)
    if call.name == "item":
        return own
    same = rows._replace(origin=rows.origin if is_tensor(node) and _tracked(node) == _tracked(x) else None)
    match call.name:
        case "reshape" if (axes := reshaped(rows.axes, shape(x), shape(node))) is not None:
            return same._replace(axes=axes)
        case "permute":
            origin = same.origin if keeps_features(rows.axes, shape(x), call["dims"]) else None
            return same._replace(axes=tuple(map(call["dims"].index, rows.axes)), origin=origin)
        case "slice" if not any(cut.axis in rows.axes for cut in call["cuts"]):
            if (axes := rows.axes if call["keeps_axes"] else _without(node, x, call, rows.axes)) is not None:
                return own._replace(axes=axes, zeros=rows.zeros)
        case "linear" | "matmul" | "addmm" if operands == [call.args.get("mat1", call.input)]:
            matrix = next(call[name] for name in ("weight", "mat2", "other") if name in call.args)
            if len(shape(matrix)) == 2 and len(shape(x)) - 1 not in rows.axes and call.operands.count(x) == 1:
                return own
        case "layer_norm" | "rms_norm" if operands == [call.input] and _is_positive(call["eps"] or call["eps"] is None):
            if max(rows.axes) < len(shape(x)) - len(call["normalized_shape"]):
                return own
        case name if name in _ALONG and (axes := _along(node, call, operands, known)) is not None:
            return own._replace(axes=axes, offset=call.name == "sum" and _holds_the_likeliest(x, call["dim"]))
        case name if name in _EVERYWHERE or name in ("div", "pow", "sqrt", "rsqrt", "log", "reciprocal"):
            return _elementwise(node, call, operands, known)
    raise refusal(node)


def _holds_the_likeliest(node: Node, dim: object) -> bool:
    """Whether it is a softmax along `dim`, its last axis, or the largest values of one, as a router's weights are."""
    call = call_of(node)
    if call.name in ("cast", "reshape") and same_shape(shape(node), shape(call.input)):
        return dtype(node) != torch.float16 and _holds_the_likeliest(call.input, dim)
    if call.name == "item":
        top = read(call.input)
        largest = call["which"] == 0 and top.name == "topk" and top["largest"] is True and _is_positive(top["k"])
        return largest and _is_last(node, dim) and _holds_the_likeliest(top.input, top["dim"])
    return call.name == "softmax" and _is_last(node, dim) and _is_last(node, call["dim"])


def _is_last(node: Node, dim: object) -> bool:
    return dim in (-1, len(shape(node)) - 1)


def _tracked(node: Node) -> bool:
    return example(node).requires_grad


def _is_positive(value: object) -> bool:
    return is_number(value) and hint(value) > 0


def _without(node: Node, x: Node, call: Call, axes: Axes) -> Axes | None:
    """After indexing that has dropped axes, or added some of size one."""
    cut = {each.axis for each in call["cuts"]}
    kept = [axis for axis in long(shape(x), range(len(shape(x)))) if axis not in cut]
    result = long(shape(node), range(len(shape(node))))
    same = same_shape(sizes(shape(x), tuple(kept)), sizes(shape(node), result))
    return tuple(result[kept.index(axis)] for axis in axes) if same else None


def _along(node: Node, call: Call, operands: list[Node], known: Mapping[Node, Rows]) -> Axes | None:
    """After an operation along axes that hold no tokens."""
    x, axes, dims = operands[0], known[operands[0]].axes, call["dim"]
    dims, rank = [dims] if isinstance(dims, int) else dims, len(shape(x)) + (call.name == "stack")
    alike = all(known[other][:2] == known[x][:2] for other in operands)
    if not (alike and isinstance(dims, tuple | list) and dims and all(isinstance(dim, int) for dim in dims)):
        return None
    dims = [dim % rank for dim in dims]
    if call.name == "stack":
        return tuple(axis + (axis >= dims[0]) for axis in axes)
    if any(dim in axes for dim in dims) or (call.name == "repeat_interleave" and is_tensor(call["repeats"])):
        return None
    if call.name == "gather" and not all(same_shape(sizes(shape(y), axes), sizes(shape(node), axes)) for y in operands):
        return None
    kept = call.name in ("pieces", "topk") or len(shape(node)) == rank
    return axes if kept else tuple(axis - sum(dim < axis for dim in dims) for axis in axes)


def _elementwise(node: Node, call: Call, operands: list[Node], known: Mapping[Node, Rows]) -> Rows:
    places = {
        (known[x].stream, tuple(axis + len(shape(node)) - len(shape(x)) for axis in known[x].axes)) for x in operands
    }
    if len(places) > 1:
        raise refusal(node)
    rows, first = Rows(*places.pop()), known[operands[0]]
    if call.name == "pow" and is_number(call["exponent"]) and hint(call["exponent"]) >= 1:
        return rows
    if call.name not in _EVERYWHERE:
        singular = [call["other"]] if call.name == "div" else operands
        if any(isinstance(x, Node) and x in known and not known[x].offset for x in singular):
            raise refusal(node, "may not be finite in a row of zeros")
        return rows._replace(offset=call.name in ("sqrt", "rsqrt"))
    if call.name in ("cast", "detach", "expand"):
        return rows._replace(zeros=first.zeros, offset=first.offset)
    bounds = {"add": ("input", "other"), "clamp": ("min",)}.get(call.name, ())
    return rows._replace(offset=any(_is_positive(call[name]) for name in bounds))

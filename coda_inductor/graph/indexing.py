"""One spelling for the operations that sort rows and move them, to which `spell` gives no name.

==========  =======================  ===============================================================
sort        input                    ascending, of a vector; its results are `item`s
argsort     input
item        input, which             one result of a sort or of a top-k
topk        input, dim
histc       input, bins, min, max
cumsum      input                    of a vector
floordiv    input, other
convert     input                    the same elements in a dtype that is, or was, not floating
take        input, index             ``input[index]``, for an `index` with an entry for each row
put         input, index, source     a copy of `input`, with ``[index] = source``
accumulate  input, index, source     the same with ``+=``
arange                               from zero, in steps of one
blank       zeros                    a new tensor of zeros, or of anything
==========  =======================  ===============================================================
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from coda_inductor.graph import signatures
from coda_inductor.graph.nodes import example, torch_name
from coda_inductor.graph.signatures import takes
from coda_inductor.graph.spelling import OPAQUE, Call, spell
from coda_inductor.graph.values import dtype, is_tensor, same_shape, shape

_SIGNATURES = {
    **dict.fromkeys(("sort", "argsort"), takes("input", dim=-1, descending=False, stable=False)),
    **dict.fromkeys(("floordiv", "floor_divide"), takes("input", "other")),
    **dict.fromkeys(("index_select", "gather"), takes("input", "dim", "index")),
    **dict.fromkeys(("index_copy", "index_add"), takes("input", "dim", "index", "source")),
    **dict.fromkeys(("scatter", "scatter_add"), takes("input", "dim", "index", "src")),
    "index_put": takes("input", "indices", "values"),
    "div": takes("input", "other", "rounding_mode"),
    "topk": takes("input", "k", dim=-1, largest=True, sorted=True),
    "histc": takes("input", bins=100, min=0, max=0),
    "cumsum": takes("input", "dim", dtype=None),
}
_MOVES = {"index_select": "take", "gather": "take", "index_copy": "put", "scatter": "put"}
_MOVES |= {"index_add": "accumulate", "scatter_add": "accumulate"}
_BLANKS = ("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros")
_FIELDS = {"values": 0, "indices": 1}


def read(node: Any) -> Call:
    """What `node` computes, or `OPAQUE`."""
    name = torch_name(node) if isinstance(node, Node) and "out" not in node.kwargs else ""
    if name in _BLANKS:
        return Call("blank", {"zeros": "zeros" in name})
    if name == "arange":
        return Call("arange") if len(node.args) == 1 and not node.kwargs.keys() & {"start", "end", "step"} else OPAQUE
    if name in ("getitem", "getattr"):
        return _item(node, *node.args[:2])
    if name in (*signatures.CASTS, "int", "long") and is_tensor(node) and is_tensor(x := node.args[0]):
        floating = dtype(x).is_floating_point and dtype(node).is_floating_point
        return OPAQUE if floating or example(x).device != example(node).device else Call("convert", {"input": x})
    args = signatures.bind(node, name, _SIGNATURES[name]) if name in _SIGNATURES else None
    return OPAQUE if args is None or not is_tensor(args["input"]) else _simplified(node, name, args)


def _item(node: Node, x: Any, which: Any) -> Call:
    if not is_tensor(x):
        which = _FIELDS.get(which) if node.target is getattr else which
        return Call("item", {"input": x, "which": which}) if read(x).name in ("sort", "topk") else OPAQUE
    index = _only(which) if node.target is operator.getitem else None
    return Call("take", {"input": x, "index": index}) if _is_vector(index) else OPAQUE


def _simplified(node: Node, name: str, args: dict[str, Any]) -> Call:
    x, is_flat = args["input"], len(shape(args["input"])) == 1
    match name:
        case "sort" | "argsort":
            return Call(name, {"input": x}) if is_flat and args["descending"] is False else OPAQUE
        case "cumsum":
            return Call(name, {"input": x}) if is_flat else OPAQUE
        case "floordiv" | "floor_divide" | "div":  # Positions are not negative, so both roundings agree.
            return Call("floordiv", args) if args.get("rounding_mode", "floor") else OPAQUE
        case "index_put":
            index, source = _only(args["indices"]), args["values"]
            return _move("put", x, index, source) if _is_vector(index) else OPAQUE
        case _ if name in _MOVES:
            source = args.get("source", args.get("src", node))
            index = args["index"] if name.startswith("index") else _of_whole_rows(args["index"], x)
            along_rows = shape(x) and args["dim"] % len(shape(x)) == 0
            return _move(_MOVES[name], x, index, source) if index is not None and along_rows else OPAQUE
    return Call(name, args)


def _move(name: str, x: Node, index: Node, source: Any) -> Call:
    """A `source` that is broadcast, or only partly read, is something else."""
    if not is_tensor(source) or not same_shape(shape(source), (example(index).numel(), *shape(x)[1:])):
        return OPAQUE
    return Call(name, {"input": x, "index": index} | ({} if name == "take" else {"source": source}))


def _of_whole_rows(index: Node, x: Node) -> Node | None:
    """The index of a gather or a scatter, before it was repeated along the rows of `x`."""
    if len(shape(x)) == 1:
        return index
    if not same_shape(shape(index)[1:], shape(x)[1:]) or torch_name(index) not in ("expand", "expand_as"):
        return None
    column: Any = index.args[0]
    return column if spell(index) is OPAQUE and same_shape(shape(column), (shape(index)[0], 1)) else None


def _only(index: Any) -> Any:
    return index[0] if isinstance(index, tuple | list) and len(index) == 1 else index


def _is_vector(index: Any) -> bool:
    return is_tensor(index) and dtype(index) in (torch.int32, torch.int64) and len(shape(index)) == 1


def functional(node: Node, target: Node) -> tuple[str, tuple[Any, ...]] | None:
    """For a `put` or an `accumulate` in place: the method that gives a new tensor instead, and its arguments."""
    if node.target is not operator.setitem:
        moves = node.op == "call_method" and str(node.target)[:-1] in (*_MOVES, "index_put") and node.args[0] is target
        return (str(node.target)[:-1], node.args) if moves else None
    _, index, source = node.args
    if not _is_vector(index) or _move("put", target, index, source) is OPAQUE:  # type: ignore[arg-type]
        return None
    alike = dtype(source) == dtype(target) and example(source).device == example(target).device  # type: ignore[arg-type]
    return ("index_put", (target, (index,), source)) if alike else None

"""There are many ways to write an operation: as a method, a function or an operator, in place or not, with
positional or keyword arguments. `spell` gives each a single name and named arguments.

Beside the names in `signatures.SIGNATURES` there are:

=========  ==================  ==========================================================================
reshape    input               the same elements in the same order: views, copies, dropout that is off
cast       input               the same elements in another floating dtype
permute    input, dims
slice      input, cuts,        basic indexing, or one piece of a split; unless it keeps its axes, the result
           keeps_axes          drops or adds some of size one
pieces     input, dim          a split, whose pieces are slices of its input
metadata                       reads a tensor's size or type, and none of its elements
=========  ==================  ==========================================================================
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_inductor.graph import signatures
from coda_inductor.graph.nodes import example, nodes_in, traced
from coda_inductor.graph.values import dtype, equal, is_number, is_tensor, number, same_shape, shape


class Cut(NamedTuple):
    """``start:stop:step`` along an axis. A bound is an int, None, or symbolic."""

    axis: int
    start: Any
    stop: Any
    step: Any = 1


@dataclass(frozen=True)
class Call:
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    in_place: bool = False

    def __getitem__(self, parameter: str) -> Any:
        return self.args[parameter]

    @property
    def input(self) -> Any:
        return self.args["input"]

    @property
    def operands(self) -> list[Node]:
        """The tensors whose elements it reads."""
        nodes = nodes_in([value for name, value in self.args.items() if name != "cuts"])
        return [node for node in nodes if is_tensor(node)]


OPAQUE = Call("opaque")


def spell(node: Node) -> Call:
    """What `node` computes, or `OPAQUE` for an operation or an argument that no pattern knows."""
    name = signatures.name_of(node)
    if name in signatures.METADATA:
        return Call("metadata")
    in_place = name.endswith("_")
    name = name.removesuffix("_")
    name = signatures.SYNONYMS.get(name, name)
    if name not in signatures.KNOWN or "out" in node.kwargs or not _is_dense(node):
        return OPAQUE
    if name == "einsum":
        return _einsum(node)
    if name not in signatures.SIGNATURES:
        return OPAQUE if in_place else _rearrangement(node, name)
    args = signatures.bind(node, name)
    if args is None or (in_place and name in ("transpose", "detach")):
        return OPAQUE
    flag = args.pop("inplace", False)
    # Where `F.elu` takes this flag, `F.elu_` takes a scale.
    return _simplify(node, Call(name, args, flag or in_place)) if isinstance(flag, bool) else OPAQUE


def _is_dense(node: Node) -> bool:
    """Whether the result is one or several tensors, and they and the arguments all have a plain shape."""
    result = example(node)
    results = list(result) if isinstance(result, tuple | list) else [result]
    arguments = [example(argument) for argument in node.all_input_nodes if is_tensor(argument)]
    return all(isinstance(value, torch.Tensor) and not value.is_nested for value in results + arguments)


def _simplify(node: Node, call: Call) -> Call:
    match call.name:
        case "dropout" if call["training"] is False or (is_number(call["p"]) and number(call["p"]) == 0):
            return Call("reshape", {"input": call.input})
        case "div" if call["rounding_mode"] is not None:
            return OPAQUE
        case "grouped_mm" if call["offs"] is None or call["bias"] is not None:
            return OPAQUE
        case "square":
            return replace(call, name="pow", args=call.args | {"exponent": 2})
        case "clamp_min" | "clamp_max":
            return replace(call, name="clamp", args={"min": None, "max": None} | call.args)
        case "transpose":
            return _swap(call.input, call["dim0"], call["dim1"])
        case "narrow" if isinstance(call["start"], int) and call["start"] >= 0 and isinstance(call["length"], int):
            axis = call["dim"] % len(shape(node))
            return _slice(node, call.input, [Cut(axis, call["start"], call["start"] + call["length"])])
        case "tensor_split" if not isinstance(call["sizes"], int):
            return OPAQUE  # Its pieces can overlap.
        case "split" | "chunk" | "tensor_split" | "unbind":
            return Call("pieces", {"input": call.input, "dim": call["dim"] % len(shape(call.input))})
    return call


def _einsum(node: Node) -> Call:
    """A product of rows and a matrix is a ``linear`` or a ``matmul``."""
    equation, *operands = node.args
    operands = list(operands[0]) if len(operands) == 1 and isinstance(operands[0], tuple | list) else operands
    if not isinstance(equation, str) or len(operands) != 2:
        return OPAQUE
    given, _, result = equation.replace(" ", "").replace("...", "*").partition("->")
    sides: list[Any] = list(zip(given.split(","), operands, strict=True))
    for (rows, x), (matrix, weight) in (sides, sides[::-1]):
        depth, width = rows[-1:], result[-1:]
        distinct = len(set(rows + width)) == len(rows) + 1 and (depth + width).isalpha()
        if distinct and rows[:-1] == result[:-1] and matrix in (width + depth, depth + width):
            if not equal(shape(weight)[matrix.index(depth)], shape(x)[-1]):  # a size of one is broadcast
                return OPAQUE
            if matrix[0] == width:
                return Call("linear", {"input": x, "weight": weight, "bias": None})
            return Call("matmul", {"input": x, "other": weight})
    return OPAQUE


def _rearrangement(node: Node, name: str) -> Call:
    x = node.args[0] if node.args else node.kwargs.get("input")
    if not isinstance(x, Node) or not is_tensor(node):
        return OPAQUE
    if not is_tensor(x):
        return _piece(node, x) if name == "getitem" else OPAQUE
    if name == "getitem":
        return _indexing(node, x)
    if name == "permute":
        dims: Any = node.kwargs.get("dims", node.args[1:])
        dims = dims[0] if len(dims) == 1 and isinstance(dims[0], tuple | list) else dims
        if not all(isinstance(dim, int) for dim in dims):
            return OPAQUE
        return Call("permute", {"input": x, "dims": tuple(dim % len(dims) for dim in dims)})
    if name in signatures.TRANSPOSES:
        return _swap(x, -2, -1) if len(shape(x)) == 2 or name == "mT" else OPAQUE
    grows = name in signatures.EXPANSIONS and not equal(example(x).numel(), example(node).numel())
    if grows or example(x).device != example(node).device:
        return OPAQUE
    if dtype(x) == dtype(node):
        return Call("reshape", {"input": x})
    floating = dtype(x).is_floating_point and dtype(node).is_floating_point
    return Call("cast", {"input": x}) if name in signatures.CASTS and floating else OPAQUE


def _swap(x: Node, a: int, b: int) -> Call:
    dims = list(range(len(shape(x))))
    if not dims:
        return OPAQUE
    dims[a], dims[b] = dims[b], dims[a]
    return Call("permute", {"input": x, "dims": tuple(dims)})


def _piece(node: Node, pieces: Node) -> Call:
    call, which = spell(pieces), node.args[1]
    if call.name != "pieces" or not isinstance(which, int):
        return OPAQUE
    axis, rank = call["dim"], len(shape(call.input))
    sizes = [piece.shape[axis] if piece.dim() == rank else 1 for piece in example(pieces)]
    start = sum(sizes[:which])
    return _slice(node, call.input, [Cut(axis, start, start + sizes[which])])


def _indexing(node: Node, x: Node) -> Call:
    index: Any = node.args[1]
    entries = list(index) if isinstance(index, tuple) else [index]
    if not all(entry is None or entry is Ellipsis or type(entry) in (int, slice) for entry in entries):
        return OPAQUE
    adds_axes, entries = None in entries, [entry for entry in entries if entry is not None]
    cuts, axis = [], 0
    for entry in entries:
        if entry is Ellipsis:
            axis += len(shape(x)) - len(entries) + 1
            continue
        bounds = (entry, entry + 1 or None, None) if isinstance(entry, int) else (entry.start, entry.stop, entry.step)
        if any(isinstance(bound, Node) and not is_number(bound) for bound in bounds):
            return OPAQUE
        start, stop, step = map(traced, bounds)
        start, step = 0 if start is None else start, 1 if step is None else step
        if not (equal(start, 0) and stop is None and equal(step, 1)):
            cuts.append(Cut(axis, start, stop, step))
        axis += 1
    return _slice(node, x, cuts, adds_axes)


def _slice(node: Node, x: Node, cuts: list[Cut], adds_axes: bool = False) -> Call:
    if not cuts or same_shape(shape(x), shape(node)):
        return Call("reshape", {"input": x})
    keeps_axes = not adds_axes and len(shape(node)) == len(shape(x))
    return Call("slice", {"input": x, "cuts": tuple(cuts), "keeps_axes": keeps_axes})


def indices(cut: Cut, size: int) -> range:
    """The positions that `cut` takes from an axis of `size`. Symbolic bounds are guarded on from here on."""
    return range(size)[int(cut.start) : None if cut.stop is None else int(cut.stop) : int(cut.step)]

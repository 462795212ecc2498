"""RMSNorm and LayerNorm, as one call or written out."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import Cover, at
from coda_inductor.graph.nodes import source, traced
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import (
    dtype,
    guard_same_shape,
    has_features,
    is_number,
    is_tensor,
    number,
    same_shape,
    scalar,
    shape,
)
from coda_inductor.operands import Norm
from coda_inductor.patterns import codes
from coda_inductor.patterns.ledger import Ledger
from coda_inductor.patterns.matches import NormLayer


class Rows(NamedTuple):
    """A tensor, or a tensor less the mean of each row."""

    input: Node
    centred: bool


@dataclass
class _Trace:
    """What has been read of one norm so far."""

    survey: Survey
    anchor: Node
    nodes: list[Node] = field(default_factory=list)
    shared: list[Node] = field(default_factory=list)
    flaw: Refusal | None = None
    """Counts only if the rest turns out to be a norm."""

    def skip(self, node: Any, reshapes: bool = False) -> Any:
        """Steps back over casts, and over any reshape of a statistic, which keeps its rows in order."""
        while self.survey.is_identity(node) or (reshapes and self.survey[node].name == "reshape"):
            self.nodes.append(node)
            node = self.survey[node].input
        return node

    def input(self, node: Node) -> Node:
        x, passed = self.survey.origin(node, self.anchor, self.survey.is_lossless)
        self.shared += passed
        return x


def find_norms(survey: Survey, ledger: Ledger) -> list[NormLayer]:
    """Every norm, whatever reads it. Those of a disabled kind are among them, since a rotation can hold one."""
    found = []
    for node in survey.named("rms_norm", "layer_norm", "mul", "div"):
        if reading := _reading(survey, node):
            trace, norm = reading
            if trace.flaw:
                ledger.decline(norm.kind, norm.source, trace.flaw)
            else:
                norm = _with_affine(trace, norm)
                found.append(replace(norm, cover=Cover.of(trace.nodes, (norm.input, *norm.operands), trace.shared)))
    return found


def _reading(survey: Survey, node: Node) -> tuple[_Trace, NormLayer] | None:
    """The norm whose normalisation ends at `node`, if there is one."""
    call = survey[node]
    if call.name in ("rms_norm", "layer_norm"):
        trace = _Trace(survey, node, nodes=[node])
        return trace, _called(trace)
    orders = [(call.input, call["other"]), (call["other"], call.input)]
    for x, factor in orders if call.name == "mul" else orders[:1]:
        trace = _Trace(survey, node, nodes=[node])
        if is_tensor(x) and is_tensor(factor) and (norm := _written_out(trace, x, factor, call.name == "div")):
            return trace, norm
    return None


def _called(trace: _Trace) -> NormLayer:
    node, call = trace.anchor, trace.survey[trace.anchor]
    axes = traced(call["normalized_shape"])  # Under dynamic shapes, `x.shape[1:]` is a node.
    if len(axes) != 1:
        trace.flaw = Refusal(codes.NORM_AXIS, f"it normalises over the last {len(axes)} axes")
    eps = call["eps"]
    if eps is None:
        eps = torch.finfo(torch.promote_types(dtype(call.input), torch.float32)).eps
    elif not is_number(eps):
        trace.flaw, eps = Refusal(codes.NORM_FORM, "eps is computed from a tensor"), 0.0
    norm = Norm(call.name == "layer_norm", call["weight"], call.args.get("bias"), scalar(eps))
    return NormLayer(norm, trace.input(call.input), node, source(node), Cover())


def _written_out(trace: _Trace, x: Node, factor: Node, divides: bool) -> NormLayer | None:
    """``x * factor`` or ``x / factor``, where the factor is a power of x's mean square, plus eps."""
    gain = None
    under_root = _under_root(trace, factor, -1.0 if divides else 1.0)
    if under_root is None:
        return None
    statistic, eps = _plus_constant(trace, under_root)
    measured = _mean_square(trace, statistic)
    if measured is None:
        return None
    rows = _rows(trace, x)
    if rows != measured:
        scaled = _gain_first(trace, x)
        if scaled is None or _rows(trace, scaled[0]) != measured:
            return None
        gain = scaled[1]
    if not same_shape(shape(factor), (*shape(measured.input)[:-1], 1)):
        trace.flaw = Refusal(codes.NORM_AXIS, f"a statistic of shape {shape(factor)} scales {shape(x)}")
    norm = Norm(measured.centred, gain, None, scalar(eps))
    return NormLayer(norm, measured.input, trace.anchor, source(trace.anchor), Cover())


def _under_root(trace: _Trace, node: Node, sign: float) -> Node | None:
    """The value `v` for which ``node ** sign == v ** -0.5``."""
    node = trace.skip(node, reshapes=True)
    call = trace.survey[node]
    trace.nodes.append(node)
    match call.name:
        case "reciprocal":
            return _under_root(trace, call.input, -sign)
        case "div" if is_number(call.input) and is_tensor(call["other"]) and number(call.input) == 1:
            return _under_root(trace, call["other"], -sign)
        case "add" if sign < 0 and len(trace.survey.operands(node)) == 1 and is_number(call["other"]):
            trace.flaw = Refusal(codes.NORM_FORM, f"{at(node)} adds eps outside the root")
            return _under_root(trace, call.input, sign)
        case "rsqrt" if sign > 0:
            return call.input
        case "sqrt" if sign < 0:
            return call.input
        case "pow" if is_number(call["exponent"]) and number(call["exponent"]) * sign == -0.5:
            return call.input
    return None


def _plus_constant(trace: _Trace, node: Node) -> tuple[Node, Any]:
    node = trace.skip(node, reshapes=True)
    call = trace.survey[node]
    if call.name == "add" and call["alpha"] == 1:
        for value, constant in ((call.input, call["other"]), (call["other"], call.input)):
            if is_tensor(value) and (is_number(constant) or (is_tensor(constant) and not shape(constant))):
                if is_tensor(constant):
                    trace.flaw, constant = Refusal(codes.NORM_FORM, f"the eps of {at(node)} is a tensor"), 0.0
                trace.nodes.append(node)
                return value, constant
    return node, 0.0


def _mean_square(trace: _Trace, node: Node) -> Rows | None:
    node = trace.skip(node, reshapes=True)
    call = trace.survey[node]
    if call.name == "var":
        trace.nodes.append(node)
        _require_last_axis(trace, node)
        if call["correction"] != 0 and (call["unbiased"] is not False or call["correction"] is not None):
            trace.flaw = Refusal(codes.NORM_FORM, f"{at(node)} is not the biased variance")
        return Rows(_rows(trace, call.input).input, centred=True)
    averaged = _mean(trace, node)
    if averaged is None:
        return None
    square = trace.skip(averaged)
    call = trace.survey[square]
    trace.nodes.append(square)
    if call.name == "pow" and is_number(call["exponent"]) and number(call["exponent"]) == 2:
        return _rows(trace, call.input)
    if call.name == "mul" and is_tensor(call.input) and is_tensor(call["other"]):
        rows = _rows(trace, call.input)
        return rows if rows == _rows(trace, call["other"]) else None
    return None


def _mean(trace: _Trace, node: Node) -> Node | None:
    """What `node` is the mean of."""
    survey = trace.survey
    if survey[node].name != "mean":
        if not survey.is_scaling(node):
            return None
        scaling = node
        trace.nodes.append(node)
        node = trace.skip(survey.operands(node)[0], reshapes=True)
        if survey[node].name != "sum" or not has_features(survey[node].input):
            return None
        factor = number(survey.factor(scaling))
        if factor != 1 / int(shape(survey[node].input)[-1]):
            trace.flaw = Refusal(codes.NORM_FORM, f"{at(node)} is scaled by {factor}, which gives no mean")
    trace.nodes.append(node)
    _require_last_axis(trace, node)
    return survey[node].input


def _require_last_axis(trace: _Trace, node: Node) -> None:
    call = trace.survey[node]
    axes = list(call["dim"]) if isinstance(call["dim"], tuple | list) else [call["dim"]]
    if axes not in ([-1], [len(shape(call.input)) - 1]) or isinstance(axes[0], bool):
        trace.flaw = Refusal(codes.NORM_AXIS, f"{at(node)} reduces dim={call['dim']} of {shape(call.input)}")


def _rows(trace: _Trace, node: Node) -> Rows:
    x = trace.input(node)
    call = trace.survey[x]
    if call.name == "sub" and call["alpha"] == 1 and is_tensor(call.input) and is_tensor(call["other"]):
        attempt = _Trace(trace.survey, trace.anchor, nodes=[x])
        averaged = _mean(attempt, attempt.skip(call["other"], reshapes=True))
        is_row_mean = averaged and not attempt.flaw and same_shape(shape(call["other"]), (*shape(x)[:-1], 1))
        if averaged and is_row_mean and (uncentred := attempt.input(call.input)) is attempt.input(averaged):
            # The casts of the centred value lie inside the norm, so nothing else may read them.
            inner = trace.survey.origin(node, trace.anchor, trace.survey.is_lossless)[1]
            trace.shared = [shared for shared in trace.shared if shared not in inner] + attempt.shared
            trace.nodes += [*inner, *attempt.nodes]
            return Rows(uncentred, centred=True)
    return Rows(x, centred=False)


def _gain_first(trace: _Trace, node: Node) -> tuple[Node, Node] | None:
    """Reads ``gain * x`` in ``gain * x * rsqrt(...)``."""
    node = trace.skip(node)
    call = trace.survey[node]
    if call.name == "mul":
        for x, gain in ((call.input, call["other"]), (call["other"], call.input)):
            if is_tensor(x) and _is_per_feature(gain, x):
                trace.nodes.append(node)
                return x, gain
    return None


def _is_per_feature(vector: Any, x: Node) -> bool:
    """It meets `x` in an operation, whose own guard may be all that knows the two sizes to be equal."""
    return is_tensor(vector) and dtype(vector).is_floating_point and guard_same_shape(shape(vector), shape(x)[-1:])


def _with_affine(trace: _Trace, layer: NormLayer) -> NormLayer:
    """Takes in the gain, the shift and the casts that follow the normalisation."""
    survey, norm, output = trace.survey, layer.operands, layer.output
    while (node := survey.sole_reader(output)) is not None:
        call = survey[node]
        others = [operand for operand in survey.operands(node) if operand is not output]
        vector = others[0] if others and _is_per_feature(others[0], output) else None
        if call.name == "mul" and vector and norm.gain is None and norm.shift is None:
            norm = norm._replace(gain=vector)
        elif call.name == "add" and vector and call["alpha"] == 1 and norm.shift is None:
            norm = norm._replace(shift=vector)
        elif not survey.is_identity(node):
            break
        trace.nodes.append(output := node)
    return replace(layer, operands=_with_stored_gain(trace, norm) if norm.gain else norm, output=output)


def _with_stored_gain(trace: _Trace, norm: Norm) -> Norm:
    """Reads ``1 + weight.float()`` back to the weight, which exists before the layer that precedes the norm."""
    survey = trace.survey
    gain, _ = survey.origin(norm.gain, trace.anchor, survey.is_lossless)
    call = survey[gain]
    if call.name == "add" and call["alpha"] == 1 and not call.in_place and dtype(gain).itemsize >= 4:
        offset = next(filter(is_number, (call.input, call["other"])), None)
        if offset is not None and dtype(survey.operands(gain)[0]) == dtype(gain):
            weight, casts = survey.origin(survey.operands(gain)[0], trace.anchor, survey.is_lossless)
            unchanged = survey.is_final(gain) and survey.is_final(weight, since=(casts or [gain])[-1])
            if unchanged and survey.mode[gain] == survey.mode[trace.anchor]:
                return norm._replace(gain=weight, gain_offset=number(offset))
    return norm._replace(gain=gain)

"""Writes in every spelling, and readers that see more than a tensor's elements."""

import extension
import torch
import torch.nn.functional as F
from patterns.cases.base import case, swiglu


def _written_stream(name, write):
    def function(t):
        h = t.cos + F.linear(t.sin, t.w.detach())
        stream = h[:]
        write(h)
        return F.linear(F.rms_norm(stream, (8,)), t.u)

    function.__name__ = "stream_written_by_" + name.replace(" ", "_")
    case("rmsnorm", "residual:in-place-write")(function)


for _name, _write in extension.WRITES.items():
    _written_stream(_name, _write)


@case(declined="rmsnorm:in-place-write")
def gain_updated_as_a_running_mean(t):
    gain = t.cos[0].clone()
    normed = F.rms_norm(t.x, (8,), gain)
    other = F.batch_norm(t.sin, gain, t.sin[0].abs(), training=True)
    return F.linear(normed, t.w), other


@case(declined="gated:in-place-write")
def weight_renormalised_by_a_lookup(t):
    weight = t.cos.clone()
    with torch.no_grad():
        gate, rows = F.linear(t.x, weight), F.embedding(t.labels, weight, max_norm=0.5)
        return F.silu(gate) * F.linear(t.x, weight), rows


@case("gated")
def operand_written_earlier_and_read_by_an_unknown_op(t):
    x = t.x.clone()
    x[:, 0] = 1
    return swiglu(x, t), F.pad(x, (1, 1)).cumsum(1)


@case("gated residual")
def arithmetic_in_place_all_along(t):
    hidden = F.silu(F.linear(t.x, t.w), inplace=True)
    hidden *= F.linear(t.x, t.u)
    h = F.linear(hidden, t.v).mul_(0.5)
    h += t.x
    return h.clamp_(max=1.0)


@case("gated", dtype=torch.bfloat16)
def wider_operand_in_place(t):
    return swiglu(t.x, t).mul_(t.y.float())


@case("gated")
def result_written_and_read_no_more(t):
    hidden = swiglu(t.x, t)
    hidden[0] = 0
    return hidden


def _halves(t):
    z = F.linear(F.rms_norm(t.x, (8,)), t.packed)
    return F.gelu(z[..., :8]), z[..., 8:]


@case("rmsnorm activation")
def piece_read_by_its_elements(t):
    activated, rest = _halves(t)
    return activated, rest.contiguous().cumsum(1)


@case(declined="activation:layout-observed rmsnorm:layout-observed")
def piece_read_by_strides(t):
    activated, rest = _halves(t)
    return activated, rest.as_strided((2, 8, 8), (128, 16, 1), 4) * 2


@case(declined="activation:layout-observed rmsnorm:layout-observed")
def copy_of_a_piece_written(t):
    activated, rest = _halves(t)
    copy = rest.contiguous()
    view = copy[0]
    copy[0] = 0
    return activated, rest * 2, view * 2

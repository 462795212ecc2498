import torch
import torch.nn.functional as F
from patterns.cases.base import case, rms, swiglu
from torch.utils.checkpoint import checkpoint


def doubled(gradient):
    return gradient * 2


@torch.library.custom_op("coda_tests::halve_", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


@case("rmsnorm")
def norm_returned(t):
    normed = rms(t.x, t.gain)
    return F.linear(normed, t.w), normed


@case(declined="rmsnorm:second-reader")
def statistic_read_twice(t):
    scale = torch.rsqrt(t.x.pow(2).mean(-1, keepdim=True) + t.eps)
    return F.linear(t.x * scale, t.w), scale.sum()


@case("rmsnorm", dtype=torch.bfloat16)
def widened_input_read_twice(t):
    wide = t.x.float()
    return F.linear(rms(wide, t.gain).bfloat16(), t.w), wide.sum()


@case("rmsnorm")
def only_the_size_and_type_are_read(t):
    normed = rms(t.x, t.gain)
    return F.linear(normed, t.w).view(normed.size(0), -1), t.y.type_as(normed).view_as(normed)


@case("rmsnorm")
def input_written_before(t):
    x = t.x.clone()
    x[:, 0] = 1
    return F.linear(rms(x, t.gain), t.w)


@case(declined="rmsnorm:in-place-write")
def input_written_through_a_view(t):
    x = t.cos.clone()
    normed = F.rms_norm(x, (8,))
    x.view(-1)[:8].zero_()
    return F.linear(normed, t.w), x


@case(declined="rmsnorm:in-place-write")
def input_written_by_out(t):
    x = t.cos.clone()
    normed = F.rms_norm(x, (8,))
    torch.add(t.sin, 1, out=x)
    return F.linear(normed, t.w)


@case(declined="rmsnorm:in-place-write")
def input_written_by_a_custom_op(t):
    x = t.cos.clone()
    normed = F.rms_norm(x, (8,))
    halve(x)
    return F.linear(normed, t.w)


@case(declined="gated:in-place-write")
def weight_written_between_the_layers(t):
    weight = t.cos.clone()
    with torch.no_grad():
        gate = F.linear(t.x, weight)
        weight.data.mul_(2)
        return F.silu(gate) * F.linear(t.x, weight)


@case("gated")
def temporary_read_again_after_a_write(t):
    gate = F.linear(t.x, t.w)
    before = gate + 1
    gate.mul_(2)
    return before * gate * F.linear(t.x, t.u)


@case(declined="gated:in-place-write")
def result_written(t):
    hidden = swiglu(t.x, t)
    hidden[0].zero_()
    return hidden


@case(declined="gated:gate-path")
def gate_hooked(t):
    gate = F.linear(t.x, t.w)
    gate.register_hook(doubled)
    return F.silu(gate) * F.linear(t.x, t.u)


@case("gated")
def input_hooked_before(t):
    x = t.x * 1
    x.register_hook(doubled)
    return swiglu(x, t)


@case(declined="rmsnorm:mode-changes")
def norm_under_no_grad(t):
    with torch.no_grad():
        normed = rms(t.x, t.gain)
    return F.linear(normed, t.w)


@case("activation")
def weight_transposed_under_no_grad(t):
    with torch.no_grad():
        weight = t.w.t()
    return F.gelu(t.x @ weight)


@case("rmsnorm gated residual", dtype=torch.float32)
def block_under_autocast(t):
    with torch.autocast("cpu", torch.bfloat16):
        return t.x + F.linear(swiglu(rms(t.x, t.gain), t), t.v)


@case("gated", "rmsnorm:mode-changes", dtype=torch.float32)
def autocast_entered_after_the_norm(t):
    normed = rms(t.x, t.gain)
    with torch.autocast("cpu", torch.bfloat16):
        return swiglu(normed, t)


@case("gated residual")
def block_in_a_checkpoint(t):
    return checkpoint(lambda x: x + F.linear(swiglu(x, t), t.v), t.x, use_reentrant=False)


@case(declined="gated:inside-transform")
def block_under_vmap(t):
    return torch.vmap(lambda x: swiglu(x, t))(t.x)


@case(declined="activation:detached", dtype=torch.float32)
def layer_only_compared(t):
    return torch.where(F.linear(t.x, t.w) > 0, 1.0, 0.0) + t.y


@case(declined="gated:detached")
def gate_only_compared(t):
    return torch.where(F.linear(t.x, t.w) > 0, F.linear(t.x, t.u), 0.0)

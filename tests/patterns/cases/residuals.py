import torch
import torch.nn.functional as F
from patterns.cases.base import case, rms, swiglu


@case("residual rmsnorm")
def before_a_norm(t):
    h = F.linear(t.y, t.w, t.bias) + t.x
    return h, F.linear(rms(h, t.gain), t.u)


@case("residual rmsnorm")
def before_a_norm_whose_gain_comes_later(t):
    h = t.x + F.linear(t.y, t.w)
    return F.linear(rms(h, t.gain + h.mean((0, 1))), t.u)


@case("residual")
def with_a_multiplier(t):
    return t.x + F.linear(t.y, t.w) * t.scale


@case("residual")
def with_alpha_and_a_divisor(t):
    return torch.sub(t.x, F.linear(t.y, t.w) / 4, alpha=3)


@case()
def alpha_on_the_stream(t):
    return torch.add(F.linear(t.y, t.w), t.x, alpha=3)


@case()
def stream_subtracted(t):
    return F.linear(t.y, t.w) - t.x


@case()
def broadcast_over_the_batch(t):
    return F.linear(t.y, t.w) + t.x[0]


@case()
def layer_broadcast_over_the_batch(t):
    return F.linear(t.y[:1], t.w) + t.x


@case("residual")
def of_the_layers_own_input(t):
    return t.x + F.linear(t.x, t.w)


@case("residual")
def two_layers_in_one_sum(t):
    return F.linear(t.x, t.w) + F.linear(t.y, t.u)


@case("residual")
def dropout_that_is_off(t):
    return t.x + F.dropout(F.dropout(F.linear(t.y, t.w), 0.5, training=False), p=0.0)


@case(declined="residual:active-dropout")
def dropout_that_is_on(t):
    return t.x + F.dropout(F.linear(t.y, t.w), 1.0)


@case("residual")
def accumulated_into_the_layers_result(t):
    z = F.linear(t.y, t.w)
    z += t.x
    return z


@case("residual")
def accumulated_into_the_stream(t):
    h = t.x * 2
    h += F.linear(t.y, t.w)
    return h


@case(declined="residual:second-reader")
def layer_read_twice(t):
    z = F.linear(t.y, t.w)
    return t.x + z, z.sum()


@case("residual", dtype=torch.bfloat16)
def into_an_fp32_stream(t):
    return t.x.float() + F.linear(t.y, t.w)


@case(declined="residual:narrowing-cast")
def into_a_coarser_stream(t):
    return t.x.float() + F.linear(t.y, t.w).float()


@case("rmsnorm")
def of_a_layer_that_reads_a_norm(t):
    return t.x + F.linear(rms(t.x, t.gain), t.w)


@case("residual rmsnorm rmsnorm")
def between_two_norms(t):
    h = t.x + rms(F.linear(t.y, t.w, t.bias), 1 + t.gain) * t.scale
    return h, F.linear(rms(h, t.head_gain), t.u)


@case("gated residual layernorm layernorm")
def a_block_between_two_layer_norms(t):
    h = t.x - F.layer_norm(F.linear(swiglu(t.x, t), t.v), (8,), t.gain, t.shift)
    return F.linear(F.layer_norm(h, (8,), t.gain), t.u)


@case(disabled="rmsnorm")
def behind_a_disabled_norm(t):
    return t.x + rms(F.linear(t.y, t.w), t.gain)


@case(declined="residual:intermediate-returned rmsnorm:norm-feeds-no-linear")
def behind_a_norm_whose_input_is_returned(t):
    z = F.linear(t.y, t.w)
    return t.x + rms(z, t.gain), z


@case(declined="residual:active-dropout rmsnorm:norm-feeds-no-linear")
def behind_a_norm_and_dropout(t):
    return t.x + F.dropout(rms(F.linear(t.y, t.w), t.gain), 1.0)


@case("residual rmsnorm rmsnorm", dtype=torch.float32)
def before_two_norms_whose_layers_differ_in_dtype(t):
    h = t.x + F.linear(t.y, t.w)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = F.linear(F.rms_norm(h, (8,), t.gain, 1e-2), t.u)
    return narrow, F.linear(F.rms_norm(h, (8,), t.gain, 1e-2), t.v)


@case("residual layernorm")
def with_a_layer_scale(t):
    h = t.x + t.gain * F.linear(t.y, t.w, t.bias)
    return h, F.linear(F.layer_norm(h, (8,), t.head_gain), t.u)


@case("gated residual rmsnorm")
def a_block_with_two_layer_scales_and_a_constant(t):
    y = F.linear(swiglu(rms(t.x, t.gain), t), t.v)
    return t.x - y * t.gain * t.scale * t.shift[None, None].tanh()


@case("residual")
def with_a_learned_number(t):
    return t.x + F.linear(t.y, t.w) * t.gain[0]


@case("residual rmsnorm")
def with_a_layer_scale_behind_a_norm(t):
    return t.x + rms(F.linear(t.y, t.w), t.gain) * t.shift


@case("residual")
def with_a_layer_scale_and_a_drop_path(t):
    y = F.linear(t.y, t.w) * t.gain
    kept = y.new_empty(2, 1, 1).copy_(torch.arange(2).view(2, 1, 1)).div_(0.5)
    return t.x + y * kept


@case("residual")
def with_a_factor_for_each_position(t):
    return t.x + F.linear(t.y, t.w) * t.cos[:, :1]


@case("residual")
def with_a_mask(t):
    return t.x + F.linear(t.y, t.w) * (t.labels > 3)[..., None]


@case()
def with_a_learned_factor_for_each_row(t):
    return t.x + F.linear(t.y, t.w) * t.gain[:, None]


@case("residual")
def with_a_factor_for_each_sequence_and_column(t):
    return t.x + F.linear(t.y, t.w) * t.x[:, :1]


@case()
def with_a_factor_that_adds_an_axis(t):
    return t.x + F.linear(t.y, t.w) * t.gain[None, None, None]


@case(declined="residual:second-reader")
def with_a_layer_scale_whose_result_is_read_twice(t):
    y = F.linear(t.y, t.w) * t.gain
    return t.x + y, y.sum()


@case(declined="residual:in-place-write")
def with_a_factor_that_is_then_overwritten(t):
    factor = t.cos[:1].clone()
    with torch.no_grad():
        y = F.linear(t.y, t.w) * factor
        factor[0, :4].zero_()
        return t.x + y, factor


@case("gated rmsnorm", "residual:late-operand")
def into_a_function_of_the_blocks_own_norm(t):
    normed = rms(t.x, t.gain)
    return (normed + t.y).cumsum(1) + F.linear(swiglu(normed, t), t.v)


@case("gated rmsnorm", "residual:late-operand")
def with_a_factor_from_the_blocks_own_norm(t):
    normed = rms(t.x, t.gain)
    return t.x + F.linear(swiglu(normed, t), t.v) * normed.mean((0, 1))

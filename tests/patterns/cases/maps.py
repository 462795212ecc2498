from functools import partial

import torch
import torch.nn.functional as F
from patterns.cases.base import case, rms, swiglu

ACTIVATIONS = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "silu", "gelu", "mish", "selu", "elu", "softplus")},
    **{name: getattr(F, name) for name in ("hardswish", "hardsigmoid", "hardtanh", "logsigmoid", "softsign")},
    "tanhshrink": F.tanhshrink,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.2),
    "sharp_softplus": partial(F.softplus, beta=2, threshold=3),
    "elu_with_alpha": partial(F.elu, alpha=0.5),
    "relu_squared": lambda z: torch.square(z.relu()),
    "clamped": lambda z: z.clamp(min=-1, max=3),
    "clamped_below": lambda z: torch.clamp_min(z, 0),
    "chosen": lambda z: torch.where(z >= 1, z, 0.1 * z),
    "chosen_by_method": lambda z: z.where(z < 0, torch.sin(z)),
    "rational": lambda z: z / (1 + z**2) - (2 + z.cos()) ** -0.5,
    "with_alpha": lambda z: torch.sub(torch.add(1, z.tanh(), alpha=3), z, alpha=2),
    "largest": lambda z: torch.maximum(z, z * 0.5) + torch.erf(z),
}


@case("rmsnorm gated residual")
def block(t):
    return t.x + F.linear(swiglu(rms(t.x, t.gain), t), t.v)


@case("rmsnorm residual", disabled="gated")
def block_with_gated_disabled(t):
    return block(t)


@case("gated residual", disabled="rmsnorm")
def block_with_rmsnorm_disabled(t):
    return block(t)


@case("rmsnorm gated", disabled="residual")
def block_with_residual_disabled(t):
    return block(t)


@case("gated")
def up_first_and_silu_written_out(t):
    up, gate = F.linear(t.x, t.u), F.linear(t.x, t.w, t.bias)
    return up * (gate * torch.sigmoid(gate))


@case("gated")
def both_sides_bent(t):
    gate, up = F.linear(t.x, t.w).clamp(max=1.0), F.linear(t.x, t.u).clamp(-1.0, 1.0)
    return (up + 1) * gate * torch.sigmoid(gate * t.scale)


@case("gated")
def temporaries_reused_in_place(t):
    return F.linear(t.x, t.w).mul_(2).relu_() * F.linear(t.x, t.u)


@case("gated", dtype=torch.bfloat16)
def computed_in_fp32(t):
    return (F.silu(F.linear(t.x, t.w).float()) * F.linear(t.x, t.u).float()).bfloat16()


@case(declined="gated:narrowing-cast")
def gate_rounded(t):
    return F.silu(F.linear(t.x, t.w)).float() * F.linear(t.x, t.u)


@case(declined="gated:detached")
def gate_detached(t):
    return F.silu(F.linear(t.x, t.w)).detach() * F.linear(t.x, t.u)


@case(declined="gated:intermediate-returned")
def gate_returned(t):
    gate = F.linear(t.x, t.w)
    return F.silu(gate) * F.linear(t.x, t.u), gate


@case("gated")
def result_read_twice(t):
    hidden = swiglu(t.x, t)
    return F.linear(hidden, t.v), hidden.abs().mean()


@case("activation")
def layers_on_different_rows(t):
    return F.silu(F.linear(t.x, t.w)) * F.linear(t.y, t.u)


@case("activation")
def learned_slope(t):
    return F.linear(t.x, t.w).tanh() * t.gain


@case()
def with_infinite_coefficients(t):
    positive = [F.linear(t.y, weight) + 100 for weight in (t.w, t.u)]
    sharp = F.softplus(F.linear(t.x, t.w), torch.inf)
    return sharp, F.leaky_relu(positive[0], torch.inf), F.elu(positive[1], torch.inf)


@case()
def only_scaled(t):
    return F.linear(t.x, t.w) * 0.5 + 1


@case()
def not_elementwise(t):
    return F.linear(t.x, t.w).softmax(-1)


@case()
def tail_that_one_minus_erf_would_lose(t):
    return torch.erfc(F.linear(t.x, t.w) + 6).log()


@case()
def elu_in_place_with_a_scale(t):
    return F.elu_(F.linear(t.x, t.w), 1.0, 2.0)


@case()
def floor_division(t):
    return torch.div(F.linear(t.x, t.w).detach(), 0.3, rounding_mode="floor") * t.x


@case("activation activation")
def two_layers_in_a_row(t):
    return F.linear(F.linear(F.linear(t.x, t.w).relu(), t.u).tanh(), t.v)


@case("rmsnorm activation residual")
def beside_another_reader_of_the_norm(t):
    normed = rms(t.x, t.gain)
    return t.x + F.linear(F.gelu(F.linear(normed, t.w)), t.u), F.linear(normed, t.v)

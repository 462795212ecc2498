import torch
import torch.nn.functional as F
from patterns.cases.base import case, heads, rms, rotate


def adapted(x, weight, down, up, scale=2.0):
    return F.linear(x, weight) + F.linear(F.linear(x, down), up) * scale


@case("rmsnorm")
def products_with_and_without_a_transpose(t):
    normed = rms(t.x, t.gain)
    return normed @ t.w.T, torch.matmul(normed, t.u), F.linear(normed, weight=t.v.t())


@case("activation")
def bias_added_afterwards(t):
    return F.gelu(t.x @ t.w.transpose(0, 1) + t.bias)


@case()
def bias_for_each_token(t):
    return F.gelu(t.x @ t.w.T + t.bias[:, None])


@case("layernorm activation residual")
def addmm_between_views(t):
    def layer(x, weight):
        return torch.addmm(t.bias, x.view(-1, 8), weight).view(2, 8, 8)

    return t.x + layer(F.gelu(layer(F.layer_norm(t.x, (8,), t.gain, t.shift), t.w)), t.u)


@case()
def addmm_with_alpha(t):
    return F.gelu(torch.addmm(t.bias, t.x.view(-1, 8), t.w, alpha=2))


@case()
def addmm_of_a_matrix(t):
    return F.gelu(torch.addmm(t.u, t.x[0], t.w))


@case()
def batched_product(t):
    return F.gelu(t.x @ t.y)


@case("gated")
def chunked(t):
    up, gate = F.linear(t.x, t.packed, t.packed_bias).chunk(2, dim=-1)
    return up * F.silu(gate)


@case("gated")
def split(t):
    gate, up = torch.split(t.x @ t.packed.T, [8, 8], 2)
    return F.silu(gate) * up


@case("rmsnorm gated")
def sliced(t):
    z = F.linear(rms(t.x, t.gain), t.packed)
    return F.linear(F.silu(z[..., -8:]) * z[:, :, :8], t.v)


@case(declined="gated:split-weight")
def overlapping_slices(t):
    z = F.linear(t.x, t.packed)
    return F.silu(z[..., 7:15]) * z[..., :8]


@case(declined="gated:split-weight")
def split_and_returned_whole(t):
    z = F.linear(t.x, t.packed)
    return F.silu(z[..., 8:]) * z[..., :8], z


@case(declined="gated:gate-path")
def chunked_along_tokens(t):
    gate, up = F.linear(t.x, t.w).chunk(2, dim=1)
    return F.silu(gate) * up


@case("rmsnorm rope")
def queries_keys_and_values_in_one_weight(t):
    q, k, v = F.linear(rms(t.x, t.gain), t.qkv).split([64, 16, 16], -1)
    return rotate(heads(q), t.cos, t.sin), rotate(heads(k), t.cos, t.sin), heads(v)


@case("rmsnorm gated residual")
def adapters_on_a_gated_block(t):
    normed = rms(t.x, t.gain)
    hidden = F.silu(adapted(normed, t.w, t.down, t.up)) * adapted(normed, t.u, t.down, t.up, t.scale)
    return t.x + adapted(hidden, t.v, t.down, t.up)


@case("rmsnorm gated residual")
def adapter_on_a_split_weight_between_a_norm_and_a_layer(t):
    gate, up = adapted(rms(t.x, t.gain), t.packed, t.down, t.packed_up, t.scale).chunk(2, -1)
    return t.x + F.linear(F.silu(gate) * up, t.v)


@case("rmsnorm rope")
def adapters_on_some_readers_of_a_norm(t):
    normed = rms(t.x, t.gain)
    q, k = adapted(normed, t.wq, t.down, t.wide_up), F.linear(normed, t.wk)
    v = adapted(normed, t.w, t.u, t.v, 0.5).cumsum(1)
    return rotate(heads(q), t.cos, t.sin), rotate(heads(k), t.cos, t.sin), v


@case("rmsnorm")
def adapter_on_a_constant_input(t):
    return adapted(rms(t.x.detach(), t.cos[0]), t.cos, t.down, t.up)


@case(declined="rmsnorm:second-reader")
def adapter_behind_dropout(t):
    normed = rms(t.x, t.gain)
    return F.linear(normed, t.w) + F.linear(F.linear(F.dropout(normed, 1.0), t.down), t.up)


@case(declined="rmsnorm:second-reader")
def adapter_whose_low_rank_rows_are_read(t):
    normed = rms(t.x, t.gain)
    low = F.linear(normed, t.down)
    return F.linear(normed, t.w) + F.linear(low, t.up), low.sum()


@case("layernorm")
def adapter_behind_a_layer_norm(t):
    return adapted(F.layer_norm(t.x, (8,), t.gain, t.shift), t.w, t.down, t.up)


@case("rmsnorm gated")
def adapter_with_a_bias_on_a_split_weight(t):
    normed = rms(t.x, t.gain)
    z = F.linear(normed, t.packed) + F.linear(F.linear(normed, t.down), t.packed_up, t.packed_bias) * t.scale
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


@case("activation")
def adapter_with_a_bias_before_it_beside_one_without(t):
    return F.gelu(adapted(t.x, t.w, t.down, t.up) + F.linear(F.linear(t.x, t.u, t.bias), t.v))


@case("loss", "rmsnorm:norm-readers-differ")
def adapter_on_a_head_behind_a_norm(t):
    return F.cross_entropy(adapted(rms(t.x, t.gain), t.w, t.down, t.up).flatten(0, 1), t.labels.flatten())


@case("rope")
def adapter_before_a_rotation(t):
    return rotate(heads(adapted(t.x, t.wq, t.down, t.wide_up)), t.cos, t.sin), F.linear(t.x, t.wv)


@case("gated")
def adapter_on_a_split_weight(t):
    gate, up = adapted(t.x, t.packed, t.down, t.packed_up).chunk(2, -1)
    return F.silu(gate) * up


@case("loss")
def adapter_on_a_head(t):
    return F.cross_entropy(adapted(t.x, t.w, t.down, t.up).flatten(0, 1), t.labels.flatten())


@case("activation", dtype=torch.bfloat16)
def adapter_in_fp32(t):
    low = F.linear(t.x.float(), t.down.float())
    return F.gelu((F.linear(t.x, t.w) + F.linear(low, t.up.float()) * 0.5).to(t.x.dtype))


@case("residual")
def adapter_subtracted_from(t):
    return F.gelu(torch.add(F.linear(F.linear(t.x, t.down), t.up), F.linear(t.x, t.w), alpha=3))


@case("rmsnorm gated")
def two_adapters_at_once(t):
    def adapted(x, weight):
        first = F.linear(x, weight) + F.linear(F.linear(x, t.down), t.up) * t.scale
        return first + F.linear(F.linear(x, t.v), t.u) * 2

    normed = rms(t.x, t.gain)
    return F.silu(adapted(normed, t.w)) * adapted(normed, t.u)


@case("residual", dtype=torch.bfloat16)
def two_adapters_in_fp32(t):
    y, wide = F.linear(t.x, t.w), t.x.float()
    for down, up in ((t.down, t.up), (t.v, t.u)):
        y = y + F.linear(F.linear(wide, down.float()), up.float()) * t.scale
    return t.y + y.bfloat16()


@case("gated")
def by_einsum(t):
    return F.silu(torch.einsum("...i, io -> ...o", t.x, t.w)) * torch.einsum("oi,bti->bto", [t.u, t.x])


@case(declined="gated:gate-path")
def einsums_that_are_no_layers(t):
    return F.silu(torch.einsum("bti,to->bio", t.x, t.w)) * torch.einsum("bti,ii->bti", t.x, t.u)

import torch
import torch.nn.functional as F
from patterns.cases.base import case, rms


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


@case("rmsnorm")
def written_out(t):
    return F.linear(rms(t.x, t.gain), t.w)


@case("rmsnorm")
def called(t):
    return F.linear(F.rms_norm(t.x, (8,), t.gain, t.eps), t.w, t.bias)


@case("rmsnorm")
def called_with_no_weight_or_eps(t):
    return F.linear(F.rms_norm(t.x * 1e-8, (8,)), t.w)


@case(declined="rmsnorm:norm-axis")
def called_over_two_axes(t):
    return F.linear(F.rms_norm(t.x, (8, 8)), t.w)


@case("layernorm")
def called_over_the_last_size(t):
    return F.linear(F.layer_norm(t.x, t.x.shape[-1:], t.gain), t.w)


@case(declined="layernorm:norm-axis")
def called_over_the_last_two_sizes(t):
    return F.linear(F.layer_norm(t.x, t.x.shape[1:]), t.w)


@case("rmsnorm")
def product_and_division(t):
    return F.linear(t.x / torch.sqrt(t.eps + torch.mean(t.x * t.x, dim=[2], keepdim=True)) * t.gain, t.w)


@case("rmsnorm")
def square_sum_and_power(t):
    return F.linear((t.x.square().sum(-1).unsqueeze(-1) / 8 + t.eps) ** -0.5 * t.x, t.w)


@case("rmsnorm")
def gain_before_the_scale(t):
    return F.linear(t.gain * t.x * (1 / (mean_square(t.x) + t.eps).sqrt()), t.w)


@case(declined="rmsnorm:norm-form")
def sum_over_the_wrong_count(t):
    return F.linear(t.x * torch.rsqrt(t.x.square().sum(-1, keepdim=True) / 7 + t.eps), t.w)


@case(declined="rmsnorm:norm-form")
def eps_outside_the_root(t):
    return F.linear(t.x / (mean_square(t.x).sqrt() + t.eps), t.w)


@case(declined="rmsnorm:norm-form")
def learned_eps(t):
    return F.linear(t.x * torch.rsqrt(mean_square(t.x) + t.bias[0].exp()), t.w)


@case(declined="rmsnorm:norm-axis")
def mean_over_tokens(t):
    return F.linear(t.x * torch.rsqrt(mean_square(t.x, 1) + t.eps), t.w)


@case(declined="rmsnorm:norm-axis")
def statistic_broadcast_along_features(t):
    x = t.x[0]
    return F.linear(x * torch.rsqrt(x.pow(2).mean(-1) + t.eps), t.w)


@case()
def statistic_of_another_tensor(t):
    return F.linear(t.x * torch.rsqrt(mean_square(t.y) + t.eps), t.w)


@case()
def fourth_power(t):
    return F.linear(t.x * torch.rsqrt(t.x.pow(4).mean(-1, keepdim=True) + t.eps), t.w)


@case()
def eps_with_alpha(t):
    return F.linear(t.x * torch.rsqrt(torch.add(mean_square(t.x), t.eps, alpha=9)), t.w)


@case()
def statistic_of_a_detached_input(t):
    return F.linear(t.x * torch.rsqrt(mean_square(t.x.detach()) + t.eps), t.w)


@case(declined="rmsnorm:detached")
def detached_statistic(t):
    return F.linear(t.x * torch.rsqrt(mean_square(t.x) + t.eps).detach(), t.w)


@case("rmsnorm", dtype=torch.bfloat16)
def offset_gain_in_fp32(t):
    x = t.x.float()
    return F.linear((x * torch.rsqrt(mean_square(x) + t.eps) * (1.0 + t.gain.float())).type_as(t.x), t.w)


@case(declined="rmsnorm:narrowing-cast")
def rounded_below_the_gemm(t):
    return F.linear(rms(t.x, t.gain).float().double(), t.w)


@case(declined="rmsnorm:norm-feeds-no-linear")
def gain_for_each_token(t):
    return F.linear(rms(t.x, t.gain[:, None]), t.w)


@case("rmsnorm")
def rows_regrouped_before_the_linear(t):
    normed = rms(t.x, t.gain)
    return F.linear(normed[:, 0:, :].reshape(-1, 8), t.w), F.linear(F.dropout(normed, 0.0), t.u)


@case(declined="rmsnorm:norm-feeds-no-linear")
def features_regrouped_before_the_linear(t):
    return F.linear(rms(t.x, t.gain).reshape(2, 32, 2), t.up)


@case(declined="rmsnorm:norm-feeds-no-linear")
def transposed_before_the_linear(t):
    return F.linear(rms(t.x, t.gain).transpose(1, 2), t.w)


@case(declined="rmsnorm:norm-feeds-no-linear")
def used_as_a_weight(t):
    return F.linear(t.x, rms(t.w, t.gain))


@case(declined="rmsnorm:norm-feeds-no-linear")
def used_as_input_and_weight(t):
    normed = rms(t.w, t.gain)
    return normed @ normed.T


@case(declined="rmsnorm:norm-rows-sliced")
def last_token_only(t):
    return F.linear(rms(t.x, t.gain)[:, -1:], t.w)


@case("layernorm")
def layer_norm_called(t):
    return F.linear(F.layer_norm(t.x + 3, (8,), t.gain, t.shift, t.eps), t.w, t.bias)


@case("layernorm")
def layer_norm_from_squares(t):
    mean = t.x.mean(-1, keepdim=True)
    return F.linear(t.gain * ((t.x - mean) * torch.rsqrt(mean_square(t.x - mean) + t.eps)), t.w)


@case("layernorm")
def layer_norm_from_var(t):
    deviation = torch.sqrt(t.x.var(-1, keepdim=True, unbiased=False) + t.eps)
    return F.linear((t.x - t.x.mean(-1, keepdim=True)) / deviation * t.gain + t.shift, t.w)


@case(declined="layernorm:norm-form")
def layer_norm_from_unbiased_var(t):
    return F.linear((t.x - t.x.mean(-1, keepdim=True)) / torch.sqrt(t.x.var(-1, keepdim=True) + t.eps), t.w)


@case()
def variance_without_centring(t):
    return F.linear(t.x / torch.sqrt(t.x.var(-1, keepdim=True, correction=0) + t.eps), t.w)


@case("rmsnorm")
def centred_over_tokens(t):
    return F.linear(rms(t.x - t.x.mean(1, keepdim=True), t.gain), t.w)


@case("rmsnorm")
def rms_with_a_shift(t):
    return F.linear(rms(t.x, t.gain) + t.shift, t.w)


@case("rmsnorm")
def gain_after_the_shift(t):
    return F.linear((F.rms_norm(t.x, (8,)) + t.shift) * t.gain, t.w)


@case(disabled="layernorm")
def layer_norm_disabled(t):
    return F.linear(F.layer_norm(t.x, (8,)), t.w)


@case("rmsnorm")
def a_router_and_its_experts_read_one_norm(t):
    normed = rms(t.x, t.gain).view(-1, 8)
    return F.linear(normed, t.w).softmax(-1) * normed.roll(1, 0)


@case("layernorm gated residual")
def a_norm_that_is_its_blocks_residual(t):
    normed = F.layer_norm(t.x, (8,), t.gain, t.shift)
    return normed + F.linear(F.silu(F.linear(normed, t.w, t.bias)) * F.linear(normed, t.u), t.v), normed.sin()


@case("layernorm layernorm activation residual residual")
def two_blocks_with_their_norms_behind_them(t):
    normed = F.layer_norm(t.x, (8,), t.gain, t.shift)
    normed = F.layer_norm(normed + F.linear(F.linear(normed, t.w).cumsum(1), t.u), (8,), t.head_gain, t.bias)
    return normed.view(-1, 8) + F.linear(F.gelu(F.linear(normed, t.v)), t.u).view(-1, 8) * 1, t.y + F.linear(t.x, t.w)


@case("rmsnorm activation")
def only_the_other_reader_takes_a_gradient(t):
    normed = rms(t.x, t.gain)
    return F.linear(F.relu(F.linear(normed, t.w)), t.u).detach(), normed * 2


@case("layernorm loss")
def a_head_whose_normalised_rows_are_returned(t):
    normed = F.layer_norm(t.x, (8,), t.gain, t.shift)
    return F.cross_entropy(F.linear(normed, t.vocabulary).flatten(0, 1), t.labels.flatten()), normed


def _modulated(t, scale, shift):
    return F.layer_norm(t.x, (8,)) * (1 + scale) + shift


@case("layernorm")
def modulated_for_each_sample(t):
    return F.linear(_modulated(t, t.y[:, :1], t.y[:, 1:2]), t.w, t.bias).cumsum(1)


@case("rmsnorm gated residual")
def modulated_behind_its_own_gain_and_gated(t):
    normed = rms(t.x, t.gain) * t.y[:, :1]
    return t.x + t.y[:, 1:2] * F.linear(F.silu(F.linear(normed, t.w)) * F.linear(normed, t.u), t.v)


@case(declined="layernorm:norm-feeds-no-linear")
def modulated_for_each_token(t):
    return F.linear(_modulated(t, t.y, t.y), t.w)


@case(declined="layernorm:norm-feeds-no-linear")
def modulated_for_each_position(t):
    return F.linear(_modulated(t, t.y[:1], t.y[:1]), t.w)


@case(declined="layernorm:norm-feeds-no-linear")
def modulated_for_each_clip_and_each_frame(t):
    x, vectors = t.x.view(2, 2, 4, 8), t.y.view(2, 2, 4, 8)
    return F.linear(F.layer_norm(x, (8,)) * vectors[:, :1, :1] + vectors[:, :, :1], t.w)


@case("loss", declined="layernorm:norm-form")
def modulated_before_a_loss(t):
    logits = F.linear(_modulated(t, t.y[:, :1], t.y[:, 1:2]), t.vocabulary)
    return F.cross_entropy(logits.flatten(0, 1), t.labels.flatten())

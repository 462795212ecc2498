import torch
import torch.nn.functional as F
from patterns.cases.base import case, heads, rms, rotate, rotate_half


def queries(t):
    return heads(F.linear(t.x, t.wq))


def tokens_first(t):
    return F.linear(t.x, t.wq).view(2, 8, 8, 8)


def attention_inputs(t):
    normed = rms(t.x, t.gain)
    q, k, v = (heads(F.linear(normed, weight)) for weight in (t.wq, t.wk, t.wv))
    cos, sin = t.batch_cos.unsqueeze(1), t.batch_sin.unsqueeze(1)
    return rotate(q, cos, sin), rotate(k, cos, sin), v


@case("rmsnorm rope")
def halves(t):
    return attention_inputs(t)


@case("rmsnorm", disabled="rope")
def halves_with_rope_disabled(t):
    return attention_inputs(t)


@case("rope", disabled="rmsnorm")
def halves_with_rmsnorm_disabled(t):
    return attention_inputs(t)


@case("rope")
def halves_from_narrow_tables(t):
    first, second = tokens_first(t).chunk(2, -1)
    cos, sin = t.cos[None, :, None, :4], t.sin[None, :, None, :4]
    return torch.cat([first * cos + second * sin, first * (-sin) + second * cos], 3)


@case("rope")
def halves_from_slices_of_the_tables(t):
    first, second = queries(t).split(4, -1)
    low, high = first * t.cos[:, :4] - second * t.sin[:, :4], t.cos[:, 4:] * second + t.sin[:, 4:] * first
    return torch.cat((low, high), dim=-1)


@case("rope")
def table_negated_in_place(t):
    sin = t.sin.clone().neg_()
    return rotate(queries(t), t.cos, sin)


@case("rope")
def halves_by_rolling(t):
    q = queries(t)
    return q * t.cos + q.roll(4, -1) * t.sin


@case("rope")
def interleaved(t):
    q = queries(t)
    return q * t.cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * t.sin


@case("rmsnorm rope")
def interleaved_from_repeated_columns(t):
    normed = rms(t.x, t.gain)
    q, v = heads(F.linear(normed, t.wq)), heads(F.linear(normed, t.wv))
    cos, sin = (table.unsqueeze(1)[..., 2:6].repeat_interleave(2, dim=-1) for table in (t.batch_cos, t.batch_sin))
    return q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * sin, v


@case("rope")
def interleaved_from_one_table_of_pairs(t):
    q, table = tokens_first(t).reshape(2, 8, 8, 4, 2), t.pairs.view(1, 8, 1, 4, 2)
    even = q[..., 0] * table[..., 0] - q[..., 1] * table[..., 1]
    odd = q[..., 1] * table[..., 0] + q[..., 0] * table[..., 1]
    return torch.stack([even, odd], -1).flatten(3).transpose(1, 2)


@case("rope")
def complex_numbers(t):
    q = torch.view_as_complex(tokens_first(t).reshape(2, 8, 8, -1, 2))
    return torch.view_as_real(q * torch.view_as_complex(t.pairs).view(1, 8, 1, 4)).flatten(3)


@case("rope", dtype=torch.bfloat16)
def complex_numbers_in_fp32(t):
    q = torch.view_as_complex(queries(t).float().unflatten(-1, (4, 2)))
    return torch.view_as_real(torch.view_as_complex(t.pairs.float()) * q).flatten(3).type_as(t.x)


@case(declined="rope:rope-table")
def conjugated_table(t):
    q = torch.view_as_complex(queries(t).unflatten(-1, (4, 2)))
    return torch.view_as_real(q * torch.view_as_complex(t.pairs).conj()).flatten(3)


@case("rope")
def partial(t):
    q = queries(t)
    return torch.cat((rotate(q[..., :4], t.cos[:, :4], t.sin[:, :4]), q[..., 4:]), -1)


@case("rope")
def result_viewed_as_contiguous(t):
    return partial(t).view(16, 8, 8)


@case("rope")
def partial_at_the_end_of_the_head(t):
    q = queries(t)
    return torch.cat((q[..., :4], rotate(q[..., 4:], t.cos[:, :4], t.sin[:, :4])), -1)


@case(declined="rope:rope-layout")
def partial_with_the_rest_negated(t):
    q = queries(t)
    return torch.cat((rotate(q[..., :4], t.cos[:, :4], t.sin[:, :4]), -q[..., 4:]), -1)


@case(declined="rope:rope-layout")
def uneven_halves(t):
    q = queries(t)
    return q * t.cos + torch.cat((-q[..., 3:], q[..., :3]), -1) * t.sin


@case(declined="rope:rope-layout")
def mirrored(t):
    q = queries(t)
    return q * t.cos + q.flip(-1) * t.sin


@case()
def halves_of_the_tokens(t):
    q = queries(t)
    return q * t.cos + torch.cat((-q[:, :, 4:], q[:, :, :4]), 2) * t.sin


@case(declined="rope:rope-path")
def sum_with_alpha(t):
    q = queries(t)
    return torch.add(q * t.cos, rotate_half(q) * t.sin, alpha=2)


@case()
def partner_from_the_keys(t):
    return queries(t) * t.cos + rotate_half(heads(F.linear(t.x, t.wk))) * t.sin


@case(declined="rope:rope-table")
def tables_along_the_heads(t):
    return rotate(tokens_first(t), t.cos, t.sin)


@case("rope")
def tables_along_the_batch(t):
    return rotate(queries(t), t.cos[:2, None, None], t.sin[:1])


@case(declined="rope:rope-table-gradient")
def learned_tables(t):
    return rotate(queries(t), t.w, t.sin)


@case("rope")
def norm_of_each_head(t):
    return rotate(rms(tokens_first(t), t.head_gain).transpose(1, 2), t.cos, t.sin)


@case("rmsnorm rope")
def norm_of_each_head_behind_a_norm(t):
    q = heads(F.linear(rms(t.x, t.gain), t.wq, t.wide_gain))
    return rotate(F.rms_norm(q, (8,), 1 + t.head_gain, t.eps), t.cos, t.sin)


@case("rope")
def layer_norm_of_each_head(t):
    return rotate(F.layer_norm(queries(t), (8,), t.head_gain, t.shift), t.cos, t.sin)


@case(declined="rmsnorm:norm-feeds-no-linear")
def norm_on_one_side_only(t):
    q = queries(t)
    return rms(q, t.head_gain) * t.cos + rotate_half(q) * t.sin


@case("rope")
def norm_over_all_heads(t):
    return rotate(heads(rms(F.linear(t.x, t.wq), t.wide_gain)), t.cos, t.sin)


@case("rmsnorm rope")
def layer_norm_over_all_heads_behind_a_norm(t):
    q, k, v = F.linear(rms(t.x, t.gain), t.qkv).split([64, 16, 16], -1)
    q, k = F.layer_norm(q, (64,), t.wide_gain, t.wide_gain), F.rms_norm(k, (16,), t.packed_bias, t.eps)
    return rotate(heads(q), t.cos, t.sin), rotate(heads(k), t.cos, t.sin), v.cumsum(1)


@case(declined="rope:rope-path rmsnorm:norm-feeds-no-linear")
def norm_over_all_heads_and_of_each(t):
    return rotate(rms(heads(rms(F.linear(t.x, t.wq), t.wide_gain)), t.head_gain), t.cos, t.sin)


def in_turns(x, t):
    return F.linear(x, t.qkv).view(2, 8, 4, 24).transpose(1, 2).chunk(3, -1)


@case("layernorm rope")
def heads_in_turns_into_attention(t):
    q, k, v = in_turns(F.layer_norm(t.x, (8,), t.gain, t.shift), t)
    q, k = (torch.cat((rotate(z[..., :4], t.cos[:, :4], t.sin[:, :4]), z[..., 4:]), -1) for z in (q, k))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous().view(2, 8, 32)


@case("rope")
def heads_in_turns_along_an_axis_and_viewed(t):
    v, k, q = F.linear(t.x, t.qkv).view(2, 8, 4, 3, 8).unbind(3)
    return *(rotate(z, t.cos[:, None], t.sin[:, None]).view(-1) for z in (q, k)), v


@case(declined="rope:rope-table")
def heads_in_turns_with_different_tables(t):
    q, k, v = in_turns(t.x, t)
    return rotate(q, t.cos, t.sin), rotate(k, t.sin, t.cos), v


@case(declined="rope:intermediate-returned")
def heads_in_turns_with_the_keys_also_unrotated(t):
    q, k, v = in_turns(t.x, t)
    return rotate(q, t.cos, t.sin), rotate(k, t.cos, t.sin), k, v


@case(declined="rope:rope-path")
def heads_in_turns_with_a_norm(t):
    q, k, v = in_turns(t.x, t)
    return rotate(rms(q, t.head_gain), t.cos, t.sin), rotate(rms(k, t.gain), t.cos, t.sin), v


@case(declined="rope:rope-path")
def heads_in_turns_under_one_norm(t):
    q, k, v = F.rms_norm(F.linear(t.x, t.qkv).view(2, 8, 4, 24), (24,)).transpose(1, 2).chunk(3, -1)
    return rotate(q, t.cos, t.sin), rotate(k, t.cos, t.sin), v


def packed(x, t):
    return F.linear(x, t.qkv).view(2, 8, 3, -1, 8)


@case("layernorm rope")
def packed_and_unbound(t):
    q, k, v = (z.transpose(1, 2) for z in packed(F.layer_norm(t.x, (8,), t.gain, t.shift), t).unbind(-3))
    return F.scaled_dot_product_attention(rotate(q, t.cos, t.sin), rotate(k, t.cos, t.sin), v)


@case("rope")
def packed_permuted_and_indexed_out_of_order(t):
    qkv = packed(t.x, t).permute(2, 0, 3, 1, 4)
    return rotate(rms(qkv[2], t.head_gain), t.cos, t.sin), rotate(qkv[0], t.cos, t.sin), qkv[-2].cumsum(2)


@case("rope")
def packed_by_addmm(t):
    z = torch.addmm(t.qkv[:, 0], t.x.view(-1, 8), t.qkv.t()).view(2, 8, 96)
    q, k, v = z.unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4).unbind()
    return rotate(q, t.cos, t.sin), rotate(k, t.cos, t.sin), v


@case("rope")
def packed_with_flat_rows(t):
    q, k, v = F.linear(t.x.flatten(0, 1), t.qkv).reshape(16, 3, 4, 8).permute(1, 0, 2, 3).unbind(0)
    cos, sin = (table.flatten(0, 1)[:, None] for table in (t.batch_cos, t.batch_sin))
    return rotate(q, cos, sin), rotate(k, cos, sin), v


@case("rope")
def packed_and_unbound_along_the_heads(t):
    q, k, *others = packed(t.x, t).transpose(1, 2).unbind(3)
    return rotate(q, t.cos, t.sin) + rotate(k, t.cos, t.sin) + others[0] * others[1]


@case(declined="rope:rope-path")
def packed_and_indexed_with_the_values_returned(t):
    qkv = packed(t.x, t).permute(2, 0, 3, 1, 4)
    return rotate(qkv[0], t.cos, t.sin), rotate(qkv[1], t.cos, t.sin), qkv[2]


@case(declined="rope:rope-path")
def packed_with_the_values_overwritten(t):
    qkv = packed(t.x, t).permute(2, 0, 3, 1, 4)
    qkv[2].mul_(2)
    return rotate(qkv[0], t.cos, t.sin), rotate(qkv[1], t.cos, t.sin), qkv[2].cumsum(2)


@case(declined="rope:rope-path")
def some_of_the_heads(t):
    z = heads(F.linear(t.x, t.qkv))
    return rotate(z[:, :-2], t.cos, t.sin), rotate(z[:, [-2]], t.cos, t.sin), z[:, [-1]]


@case(declined="rope:rope-path")
def scaled_first(t):
    return rotate(heads(F.linear(t.x, t.wq) * t.scale), t.cos, t.sin)


@case(declined="rope:intermediate-returned")
def unrotated_queries_returned(t):
    q = queries(t)
    return rotate(q, t.cos, t.sin), q


@case("rope", "rmsnorm:late-operand")
def table_computed_from_the_values(t):
    normed = rms(t.x, t.gain)
    v = F.linear(normed, t.w)
    return rotate(heads(F.linear(normed, t.wq)), v.detach()[0], t.sin), v


@case("rope", "rmsnorm:late-operand")
def table_computed_after_the_values_are_used(t):
    normed = rms(t.x, t.gain)
    v = F.linear(normed, t.w).cumsum(1)
    with torch.no_grad():
        cos = t.cos * 2
    return rotate(heads(F.linear(normed, t.wq)), cos, t.sin), rotate(heads(F.linear(normed, t.wk)), cos, t.sin), v


@case("rmsnorm rope")
def table_computed_after_the_values_are_viewed(t):
    normed = rms(t.x, t.gain)
    q, v = (heads(F.linear(normed, weight)) for weight in (t.wq, t.wv))
    return rotate(q, t.cos[: v.shape[2]] * 2, t.sin), v


@case("rope", "rmsnorm:late-operand")
def table_computed_after_the_values_are_viewed_without_gradient(t):
    normed = rms(t.x, t.gain)
    q, v = heads(F.linear(normed, t.wq)), F.linear(normed, t.wv)
    with torch.no_grad():
        v = v.clone()
    return rotate(q, t.cos * 2, t.sin), v


@case(declined="rope:rope-path")
def behind_layers_that_are_not_plain(t):
    q, k = (heads(F.linear(t.x, weight) * t.wide_gain) for weight in (t.wq, t.wk))
    return rotate(q, t.cos, t.sin), rotate(k, t.cos, t.sin)


@case(declined="rope:rope-path")
def only_the_queries_match(t):
    return rotate(queries(t), t.cos, t.sin), rotate(heads(F.linear(t.x, t.wk)).cumsum(2), t.cos, t.sin)


@case("rope")
def queries_and_keys_from_different_rows(t):
    return rotate(queries(t), t.cos, t.sin), rotate(heads(F.linear(t.y, t.wk)), t.cos, t.sin)


@case(declined="rope:rope-path rope:rope-path")
def two_attentions_on_inputs(t):
    first = rotate(t.x[:, None], t.cos, t.sin) @ rotate(t.y[:, None], t.cos, t.sin)
    return rotate(first, t.cos, t.sin)


@case(declined="rmsnorm:norm-feeds-no-linear")
def norm_of_each_head_and_no_rotation(t):
    return rms(queries(t), t.head_gain).cumsum(2)


def _pairs_then_halves(z, cos, sin):
    even, odd = z[..., 0::2], z[..., 1::2]
    return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)


@case("rope")
def latent_with_its_pairs_moved_apart(t):
    rest, q = F.linear(t.x, t.qkv, t.qkv[:, 0]).view(2, 8, 4, 24).transpose(1, 2).split([16, 8], -1)
    latent, k = (F.linear(t.x, t.packed) + F.linear(F.linear(t.x, t.down), t.packed_up)).split(8, -1)
    q, k = (_pairs_then_halves(z, t.cos[:, :4], t.sin[:, :4]) for z in (q, k.view(2, 1, 8, 8)))
    return torch.cat((rest, q), -1), k.cumsum(2), latent.cumsum(1)


@case(declined="rope:rope-layout")
def pairs_moved_apart_for_a_single_token(t):
    return _pairs_then_halves(heads(F.linear(t.x[:, :1], t.wq)), t.cos[:1, :4], t.sin[:1, :4])


@case(declined="rope:rope-path")
def pairs_moved_apart_behind_a_norm(t):
    return _pairs_then_halves(rms(queries(t), t.head_gain), t.cos[:, :4], t.sin[:, :4])


@case(declined="rope:rope-layout")
def partial_in_the_middle_of_the_head(t):
    q = queries(t)
    return torch.cat((q[..., :2], rotate(q[..., 2:6], t.cos[:, :4], t.sin[:, :4]), q[..., 6:]), -1)


@case("rope")
def normed_beside_a_gate_of_zeros(t):
    weight = t.wq * (torch.arange(64) // 8 % 2 == 0)[:, None]
    q, gate = F.linear(t.x, weight).view(2, 8, 4, 16).chunk(2, -1)
    q = F.rms_norm(q.view(2, 8, 4, 8), (8,), t.head_gain, 0.0).transpose(1, 2)
    return rotate(q, t.cos, t.sin).cumsum(2), gate.reshape(2, 8, 32).sigmoid()


@case("rope")
def many_queries_and_one_key_in_a_weight(t):
    z = F.linear(t.x, t.wq).view(2, 8, 8, 8)
    q, k, v = (part.transpose(1, 2) for part in (z[..., :-2, :], z[..., [-2], :], z[..., [-1], :]))
    return rotate(q, t.cos, t.sin), rotate(k, t.cos, t.sin), v.cumsum(2)


@case("rope")
def along_two_axes(t):
    parts = zip(*(z.split(4, -1) for z in (queries(t), t.cos, t.sin)), strict=True)
    return torch.cat([rotate(*part) for part in parts], -1)


def _written_in_halves(t, first, second):
    z = tokens_first(t)
    (even, odd), (cos, sin) = z.unflatten(-1, (-1, 2)).unbind(-1), (x[:, None, ::2] for x in (t.cos, t.sin))
    out = torch.empty_like(z)
    out[..., first::2] = even * cos - odd * sin
    out[..., second::2] = even * sin + odd * cos
    return out


@case("rope")
def written_into_a_new_tensor(t):
    return _written_in_halves(t, 0, 1)


@case(declined="rope:rope-layout")
def written_the_other_way_round(t):
    return _written_in_halves(t, 1, 0)


@case("rope")
def behind_class_tokens(t):
    q = rms(queries(t), t.head_gain)
    return torch.cat((q[:, :, :3], rotate(q[:, :, 3:], t.cos[:5], t.sin[:5])), 2)


@case(declined="rope:rope-layout")
def with_the_class_tokens_moved_last(t):
    q = queries(t)
    return torch.cat((rotate(q[:, :, 3:], t.cos[:5], t.sin[:5]), q[:, :, :3]), 2)


@case(declined="rope:rope-path")
def of_two_joined_streams(t):
    q = torch.cat([heads(F.linear(x[:, :4], weight)) for x, weight in ((t.x, t.wq), (t.y, t.wk))], 2)
    return rotate(q, t.cos, t.sin)


@case(declined="rmsnorm:norm-feeds-no-linear rope:rope-path")
def of_one_of_several_results_behind_a_norm(t):
    return rotate(heads(rms(F.linear(t.x, t.wq).sort(1)[0], t.wide_gain)), t.cos, t.sin)

import torch
import torch.nn.functional as F
from patterns.cases.base import case, rms


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def head(t):
    return F.linear(t.x, t.vocabulary)


@case("rmsnorm loss")
def with_logits_returned(t):
    logits = F.linear(rms(t.x, t.gain), t.vocabulary)
    return flat_loss(logits, t.labels), logits


@case("rmsnorm", disabled="loss")
def with_loss_disabled(t):
    return with_logits_returned(t)


@case("loss")
def shifted_and_summed(t):
    return flat_loss(head(t)[..., :-1, :].contiguous(), t.labels[:, 1:], reduction="sum", ignore_index=3) / 5


@case("loss")
def smoothed_for_each_token(t):
    return flat_loss(head(t), t.labels, reduction="none", label_smoothing=0.1, ignore_index=2)


@case("loss")
def classes_moved_to_the_second_axis(t):
    return F.cross_entropy(F.linear(t.x, t.w).transpose(1, 2), t.labels, reduction="none")


@case(declined="loss:loss-axis")
def classes_left_on_the_last_axis(t):
    return F.cross_entropy(F.linear(t.x, t.w), t.labels)


@case(declined="loss:loss-path")
def rows_reordered(t):
    return flat_loss(head(t).transpose(0, 1), t.labels)


@case(declined="loss:loss-path")
def every_other_token(t):
    return flat_loss(head(t)[:, ::2], t.labels[:, ::2])


@case(declined="loss:loss-path")
def part_of_the_vocabulary(t):
    return flat_loss(head(t)[..., :9], t.labels)


@case(declined="loss:loss-path")
def masked_vocabulary(t):
    return flat_loss(head(t).masked_fill(torch.arange(11) > 8, -1e4), t.labels)


@case(declined="loss:loss-options")
def class_weights(t):
    return flat_loss(F.linear(t.x, t.w), t.labels, weight=t.cos[0].abs())


@case(declined="loss:loss-options")
def soft_targets(t):
    return F.cross_entropy(F.linear(t.x[0], t.w), t.cos.softmax(-1))


@case("loss")
def soft_cap(t):
    logits = torch.tanh(head(t) / 2.0) * 2.0
    return flat_loss(logits, t.labels), logits


@case("loss")
def temperature_after_the_returned_logits(t):
    logits = head(t)
    return flat_loss(logits / t.scale, t.labels), logits


@case("loss")
def temperature_in_place(t):
    logits = head(t)
    logits /= t.scale
    return flat_loss(logits, t.labels)


@case(declined="loss:in-place-write")
def logits_edited_in_place(t):
    logits = head(t)
    scores = logits.view(-1, 11)
    logits[..., 0] = 0
    return F.cross_entropy(scores, t.labels.view(-1))


@case("loss")
def labels_built_in_place(t):
    logits, labels = head(t), t.labels.clone()
    labels[:, :2] = -100
    return flat_loss(logits, labels)


@case("loss", dtype=torch.bfloat16)
def scores_in_fp32(t):
    logits = head(t)
    return flat_loss(logits.float(), t.labels), logits


@case("loss", dtype=torch.bfloat16)
def fp32_logits_returned(t):
    logits = head(t).float()
    return flat_loss(logits, t.labels), logits


@case(declined="loss:intermediate-returned", dtype=torch.bfloat16)
def logits_capped_in_fp32_and_returned(t):
    logits = torch.tanh(head(t).float() / 2.0) * 2.0
    return flat_loss(logits, t.labels), logits


@case(declined="loss:narrowing-cast")
def scores_rounded(t):
    return flat_loss(head(t).float(), t.labels)


@case(declined="loss:detached")
def scores_detached(t):
    logits = head(t)
    return flat_loss(logits.detach(), t.labels), logits


@case("loss")
def z_loss(t):
    logits = head(t)
    return flat_loss(logits, t.labels) + 0.1 * torch.logsumexp(logits, dim=-1).square().mean()


@case("loss")
def z_loss_at_another_temperature(t):
    logits = head(t)
    return flat_loss(logits, t.labels) + (logits * 2).logsumexp(-1).mean() + logits.logsumexp(1).mean()


@case("loss")
def two_sets_of_labels(t):
    logits = head(t)
    return flat_loss(logits, t.labels) + flat_loss(logits, t.labels.flip(1))


@case("loss")
def negative_log_likelihood(t):
    return F.nll_loss(F.log_softmax(head(t), dim=-1).view(-1, 11), t.labels.view(-1))


@case("loss")
def log_softmax_and_gather(t):
    return (head(t)[:, :-1] / t.scale).log_softmax(-1).gather(2, t.labels[:, 1:, None]).squeeze(-1)


@case("loss")
def gather_minus_logsumexp(t):
    scores = head(t) / t.scale
    return torch.gather(scores, dim=-1, index=t.labels.unsqueeze(-1)) - scores.logsumexp(-1, keepdim=True)


@case(declined="loss:loss-axis")
def log_softmax_over_tokens(t):
    return F.linear(t.x, t.w).log_softmax(1).gather(2, t.labels[..., None])


@case(declined="loss:loss-options")
def gather_from_some_rows(t):
    return head(t).log_softmax(-1).gather(2, t.labels[:, 1:, None])


@case(declined="loss:second-reader")
def log_probabilities_also_give_an_entropy(t):
    normalised = head(t).log_softmax(-1)
    return normalised.gather(2, t.labels[..., None]), normalised.exp().sum()


@case(declined="loss:late-operand")
def labels_from_the_logits(t):
    logits = head(t)
    return flat_loss(logits, logits.argmin(-1))


@case("loss", "rmsnorm:norm-readers-differ")
def beside_a_value_head(t):
    normed = rms(t.x, t.gain)
    return flat_loss(F.linear(normed, t.vocabulary), t.labels), F.linear(normed, t.w)


@case(declined="loss:loss-path")
def rows_sliced_after_their_axis_moved(t):
    return flat_loss(head(t)[0, 1:, None][1:], t.labels[0, 2:])


@case(declined="loss:loss-without-head")
def logits_from_outside(t):
    return flat_loss(t.x[:, 1:], t.labels[:, 1:])


@case("rmsnorm loss")
def temperature_in_place_on_shifted_rows(t):
    scores = F.linear(rms(t.x, t.gain), t.vocabulary)[:, :-1]
    scores.div_(0.7)
    return scores.log_softmax(-1).gather(-1, t.labels[:, 1:, None])


@case("loss", dtype=torch.bfloat16)
def in_place_from_the_head_to_the_scalar(t):
    scores = head(t).mul_(0.5).float()
    scores /= t.scale
    losses = flat_loss(scores, t.labels, reduction="none")
    losses[:2] = 0
    total = losses.mul_(t.cos.flatten()[:16]).sum()
    total /= 14
    return total


@case("loss")
def z_loss_added_in_place(t):
    logits = head(t)
    loss = flat_loss(logits, t.labels)
    loss += logits.logsumexp(-1).square().mean().mul_(0.1)
    return loss


@case("loss", dtype=torch.bfloat16)
def accuracy_from_the_fp32_scores(t):
    scores = head(t).float()
    return flat_loss(scores, t.labels), (scores.argmax(-1) == t.labels).float().mean()


@case("rmsnorm loss", dtype=torch.bfloat16)
def accuracy_before_the_labels_are_shifted(t):
    scores = F.linear(rms(t.x, t.gain), t.vocabulary).float()[:, :-1].reshape(-1, 11)
    with torch.no_grad():
        guesses = scores.argmax(-1)
    return F.cross_entropy(scores, F.pad(t.labels, (0, 1))[:, 2:].flatten()), guesses


@case("loss")
def scaled_scores_also_give_a_penalty(t):
    scores = head(t) / t.scale
    return flat_loss(scores, t.labels) + scores.square().mean()


@case("loss")
def scores_made_before_late_labels_and_read_after(t):
    scores = head(t) / t.scale
    return flat_loss(scores, t.y.argmax(-1)) + scores.square().mean()


@case("loss")
def entropy_as_a_metric(t):
    normalised = head(t).log_softmax(-1)
    picked = normalised.gather(2, t.labels[..., None])
    with torch.no_grad():
        return picked, (normalised.exp() * normalised).sum()


@case("rmsnorm loss")
def head_by_einsum(t):
    return flat_loss(torch.einsum("btd,vd->btv", rms(t.x, t.gain), t.vocabulary), t.labels)


@case("residual", "loss:loss-without-head")
def head_by_a_batched_einsum(t):
    return flat_loss(torch.einsum("btd,bvd->btv", t.x + F.linear(t.x, t.w), t.y), t.labels)


@case("loss")
def temperature_for_each_sequence(t):
    scores = head(t) / t.cos[:2, :1, None]
    return scores.gather(-1, t.labels[..., None]) - scores.logsumexp(-1, keepdim=True), scores.log_softmax(-1)


@case(declined="loss:loss-without-head")
def log_probabilities_of_each_sequence_from_outside(t):
    return tuple(t.x[i].log_softmax(-1).gather(-1, t.labels[i, :, None]) for i in range(2))


def picked(scores, labels):
    return scores.log_softmax(-1).gather(-1, labels[..., None])


@case("loss")
def a_temperature_in_a_tensor(t):
    return picked(F.linear(t.x, t.vocabulary) / (t.cos[0, 0].abs() + 0.5), t.labels)


@case("rmsnorm loss")
def a_learned_temperature_for_each_sequence_of_shifted_rows(t):
    logits = F.linear(rms(t.x, t.gain), t.vocabulary)
    return picked(logits[:, :-1] * t.bias[:2].exp()[:, None, None], t.labels[:, 1:]), logits


@case("loss")
def only_the_temperature_is_learned(t):
    scores = F.linear(t.x.detach(), t.cos) / t.y[..., :1].exp()
    return F.cross_entropy(scores[:, 1:].transpose(1, 2), t.labels[:, 1:], label_smoothing=0.1)


@case(declined="loss:loss-path")
def a_temperature_for_each_class(t):
    return picked(F.linear(t.x, t.w) * t.gain, t.labels)


@case(declined="loss:loss-path")
def a_temperature_from_the_logits(t):
    logits = F.linear(t.x, t.w)
    return picked(logits / logits.std(-1, keepdim=True), t.labels)


@case("rmsnorm loss")
def an_entropy_bonus(t):
    log_p = (F.linear(rms(t.x, t.gain), t.vocabulary) / t.gain[0].exp()).log_softmax(-1)
    return log_p.gather(-1, t.labels[..., None]).sum() - 0.1 * (log_p.exp() * log_p).sum(-1).mean()


@case("loss")
def an_entropy_from_two_softmaxes(t):
    scores = F.linear(t.x, t.vocabulary)[:, :-1]
    return (-scores.softmax(-1) * F.log_softmax(scores, dim=-1)).sum(-1, keepdim=True)


@case("loss")
def an_entropy_from_the_mean_score(t):
    scores = F.linear(t.x, t.vocabulary).flatten(0, 1)
    entropy = scores.logsumexp(-1) - torch.sum(scores.softmax(-1) * scores, dim=-1)
    return F.cross_entropy(scores, t.labels.flatten(), ignore_index=3), entropy


@case(declined="loss:loss-axis")
def an_entropy_along_the_tokens(t):
    scores = F.linear(t.x, t.w)
    return (scores.softmax(1) * scores.log_softmax(1)).sum(1)

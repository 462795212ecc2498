"""Per-token log-probabilities, as DPO and GRPO compute them. Each token gets an upstream gradient of its own."""

import pytest
import torch
from support import check, llama_counts, tiny_llama

TEMPERATURE = 0.7


class Policy(torch.nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.model, self.pick = tiny_llama(num_hidden_layers=1), pick

    def forward(self, ids):
        return self.pick(self.model(input_ids=ids).logits[:, :-1] / TEMPERATURE, ids[:, 1:])


def log_softmax_and_gather(scores, labels):
    return scores.log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)


def gather_minus_logsumexp(scores, labels):
    return scores.gather(-1, labels[..., None]).squeeze(-1) - scores.logsumexp(-1)


@pytest.mark.parametrize("pick", [log_softmax_and_gather, gather_minus_logsumexp])
def test_they_fuse_as_the_loss(pick):
    assert check(Policy(pick), torch.randint(96, (2, 9))).fused == llama_counts(1)


def test_trls_loop_over_sequences_stays_right_and_the_layers_fuse():
    pick = pytest.importorskip("trl.trainer.utils").selective_log_softmax
    assert check(Policy(pick), torch.randint(96, (2, 9))).fused == llama_counts(1, loss=False)

"""Per-token log-probabilities, as DPO and GRPO compute them. Each token gets an upstream gradient of its own."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, fused_in, llama_counts, step, sweep, tiny_llama
from torch import nn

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


@pytest.mark.parametrize("logits", sweep(["stored", "lazy"], quick=["lazy"]))
def test_a_head_on_the_labelled_rows_with_a_temperature_and_an_entropy_bonus(logits, tmp_path):
    model = nn.ParameterDict({"head": torch.randn(600, 16) / 4, "temperature": torch.tensor(0.7)})

    def objective(h, labels):
        labelled = labels != -100
        log_p = (F.linear(h[labelled], model["head"]) / model["temperature"]).log_softmax(-1)
        return log_p.gather(-1, labels[labelled][:, None]).sum() - 0.1 * (log_p.exp() * log_p).sum(-1).sum()

    options = {"coda.dump": tmp_path, "coda.logits": logits}
    compiled = torch.compile(objective, backend="coda", fullgraph=True, options=options)
    for count in (13, 1, 0):
        h, labels = torch.randn(2, 9, 16, requires_grad=True), torch.randint(600, (2, 9))
        labels.view(-1)[count:] = -100
        assert_same(*(step(model, h, labels, call=call) for call in (compiled, objective)), 2e-5)
    assert fused_in(tmp_path) == [{"loss": 1}]

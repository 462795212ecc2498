"""Parameters that are unfrozen or cast after the first step. Dynamo's guards miss that before torch 2.13."""

import copy

import pytest
import torch
from support import assert_same, batch, dumping, fused_in, llama_counts, step, tiny_llama, without_code
from torch import nn
from torch._dynamo import convert_frame, guards

import coda_inductor
from coda_inductor import torch_private

ENTRIES = {
    "whole": lambda model, dump: model.compile(**dumping(dump)),
    "layers": lambda model, dump: coda_inductor.compile(model, dump=dump),
}


@pytest.fixture(autouse=True)
def no_code(monkeypatch):
    monkeypatch.setattr(torch_private, "compile_with_inductor", without_code)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_model_is_unfrozen_part_by_part(entry, tmp_path):
    eager = tiny_llama(num_hidden_layers=1).requires_grad_(False)
    model, inputs = copy.deepcopy(eager), batch(eager)
    ENTRIES[entry](model, tmp_path)
    for part in ("model.embed_tokens", "lm_head", "model.layers.0.mlp"):
        for each in (model, eager):
            each.get_submodule(part).requires_grad_()
        for _ in range(2):  # The guards take their short way from the second call on.
            assert_same(step(model, **inputs), step(eager, **inputs), 3e-5)
    assert fused_in(tmp_path)[-1].keys() >= llama_counts(1, loss=False).keys()
    assert convert_frame.CheckFunctionManager is guards.CheckFunctionManager


def test_a_model_with_no_buffer_is_cast(tmp_path):
    """Its input keeps its dtype, and no module gets another object. A kernel would read new bits as the old type."""
    eager = nn.Sequential(nn.Embedding(8, 16), nn.Linear(16, 16), nn.Tanh())
    model, ids = copy.deepcopy(eager), torch.arange(4)
    compiled = torch.compile(model, **dumping(tmp_path))
    for dtype in (torch.float32, torch.float32, torch.float64):
        assert_same(step(model.to(dtype), ids, call=compiled), step(eager.to(dtype), ids), 3e-5)
    assert fused_in(tmp_path) == [{"activation": 1}] * 2

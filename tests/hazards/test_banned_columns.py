"""A bias of minus infinity bans a column. Its gradient is zero, and the others' stay finite."""

import pytest
import torch
import torch.nn.functional as F
from reparam.blocks import Function
from support import check

READERS = {
    "loss": lambda z: F.cross_entropy(z * 2, torch.arange(4)),
    "activation": F.relu,
    None: lambda z: z.softmax(-1),
}


@pytest.mark.parametrize("kind", READERS)
def test_behind_a_norm(kind):
    model = Function(lambda m, x: READERS[kind](F.linear(F.rms_norm(x, (8,)), m.w, m.bias)), w=(16, 8), bias=16)
    model.bias.data[7] = -torch.inf
    backend = check(model, torch.randn(4, 8, dtype=torch.float64, requires_grad=True))
    assert backend.fused.keys() == {"rmsnorm", kind} - {None}

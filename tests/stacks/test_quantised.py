"""Quantised layers from bitsandbytes stay as they are, and what is around them still fuses."""

import pytest
import torch
from support import Traced, assert_same, batch, step, tiny_llama

bitsandbytes = pytest.importorskip("bitsandbytes")


def in_4_bits(linear):
    layer = bitsandbytes.nn.Linear4bit(linear.in_features, linear.out_features, bias=False, quant_type="nf4")
    layer.load_state_dict(linear.state_dict())
    return layer.to("cpu")


@pytest.mark.parametrize(
    ("names", "fused"),
    [
        (["up_proj"], {"rmsnorm": 2, "residual": 2, "activation": 1, "rope": 1, "loss": 1}),
        (["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], {"rmsnorm": 1, "loss": 1}),
    ],
    ids=["one", "all"],
)
def test_layers_in_4_bits(names, fused):
    model, backend = tiny_llama(num_hidden_layers=1, hidden_size=64, intermediate_size=128, head_dim=32), Traced()
    for path, module in list(model.named_modules()):
        if path.endswith(tuple(names)):
            model.set_submodule(path, in_4_bits(module))
    assert sum(parameter.dtype == torch.uint8 for parameter in model.parameters()) == len(names)
    arguments = batch(model)
    expected = step(model.train(), **arguments)
    assert_same(step(model, call=torch.compile(model, backend=backend), **arguments), expected, 2e-5)
    assert backend.fused == fused

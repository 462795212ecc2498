"""A checkpointed block's result comes from an operation whose other results the backward reads."""

import pytest
import torch
import torch.nn.functional as F
from support import Traced, assert_same, dumping, fused_in, step, sweep
from torch import nn
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH, BLOCKS = 24, 16, 3
ENDS = {
    "layer-scale": lambda h, y, gain: h + y * gain,
    "sort": lambda h, y, gain: (h + y).sort().values,
    "layer-norm": lambda h, y, gain: F.layer_norm(h + y, (WIDTH,), gain),
}


class Blocks(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.layers, self.end = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(BLOCKS)), end
        self.gain = nn.Parameter(torch.randn(WIDTH))

    def forward(self, h):
        for layer in self.layers:
            h = checkpoint(lambda h, layer=layer: self.end(h, layer(h), self.gain), h, use_reentrant=False)
        return h


def assert_saves_only_the_inputs_of_blocks(model, compiled):
    x, saved = torch.randn(ROWS, WIDTH, requires_grad=True), set()
    assert_same(step(model, x, call=compiled), step(model, x), 2e-5)

    def keep(tensor):
        saved.update([tensor.untyped_storage().data_ptr()] if tensor.numel() == ROWS * WIDTH else [])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        compiled(x)
    assert len(saved) == BLOCKS


@pytest.mark.parametrize("end", ENDS)
def test_the_other_results_are_computed_again(end):
    model, backend = Blocks(ENDS[end]), Traced()
    assert_saves_only_the_inputs_of_blocks(model, torch.compile(model, backend=backend, fullgraph=True))
    assert backend.fused == {"residual": BLOCKS}


@pytest.mark.parametrize("end", sweep(ENDS, quick=["layer-scale", "sort"]))
def test_the_same_through_inductor(end, tmp_path):
    model = Blocks(ENDS[end])
    assert_saves_only_the_inputs_of_blocks(model, torch.compile(model, fullgraph=True, **dumping(tmp_path)))
    assert fused_in(tmp_path) == [{"residual": BLOCKS}]

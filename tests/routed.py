"""Layers of experts as people write them by hand."""

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401 (defines the op)
from torch import nn


def grouped_mm(rows, weight, ends):
    """PyTorch traces its own only in bf16."""
    if rows.dtype == torch.bfloat16:
        return torch._grouped_mm(rows, weight, offs=ends)
    return torch.ops.transformers.grouped_mm_fallback(rows, weight, ends)


class Routed(nn.Module):
    """Three stacks of weights, and a scatter. It takes its routing, so that no rounding can change that."""

    def __init__(self, experts=4, width=16, inner=24):
        super().__init__()
        shapes = [(inner, width), (inner, width), (width, inner)]
        self.gate, self.up, self.down = (nn.Parameter(torch.randn(experts, *x) * x[1] ** -0.5) for x in shapes)

    def forward(self, x, chosen, weights):
        order = chosen.flatten().argsort(stable=True)
        index = (order // chosen.shape[1]).reshape(-1, 1).expand(-1, x.shape[1])
        y = self.experts(torch.gather(x, 0, index), self.ends(chosen))
        return self.combined(
            x, index, y.to(torch.promote_types(y.dtype, torch.float32)) * weights.view(-1)[order].reshape(-1, 1)
        )

    def ends(self, chosen):
        count = len(self.down)
        return torch.histc(chosen.float(), bins=count, min=0, max=count - 1).cumsum(0, dtype=torch.int32)

    def experts(self, rows, ends):
        gate, up = (grouped_mm(rows, weight.transpose(-2, -1), ends) for weight in (self.gate, self.up))
        return grouped_mm(self.activation(gate, up), self.down.transpose(-2, -1), ends)

    def activation(self, gate, up):
        return F.silu(gate) * up

    def combined(self, x, index, weighted):
        return torch.zeros_like(x).scatter_add(0, index, weighted.to(x.dtype))


def routing(tokens, experts=4, per_token=2, dtype=torch.float64, device="cpu"):
    """Each token's experts, and their weights."""
    weights, chosen = torch.rand(tokens, experts, device=device).topk(per_token)
    return chosen, weights.to(dtype).requires_grad_()


class Alternating(Routed):
    """As gpt-oss: gate and up take turns in one layer's columns, and both layers have biases."""

    def __init__(self, experts=4, width=16, inner=24):
        nn.Module.__init__(self)
        shapes = [(width, 2 * inner), (inner, width)]
        self.both, self.down = (nn.Parameter(torch.randn(experts, *x) * x[0] ** -0.5) for x in shapes)
        self.both_bias, self.down_bias = (nn.Parameter(torch.randn(experts, x[1])) for x in shapes)

    def forward(self, x, chosen, weights):
        expert, order = chosen.flatten().sort(stable=True)
        ends, token = self.ends(chosen), order // chosen.shape[1]
        both = grouped_mm(x[token], self.both, ends) + self.both_bias[expert]
        y = grouped_mm(self.activation(both[..., ::2], both[..., 1::2]), self.down, ends) + self.down_bias[expert]
        return torch.zeros_like(x).index_add(0, token, y * weights.view(-1)[order][:, None])

"""A Transformer with no casts, so that it is exact in fp64."""

import torch
import torch.nn.functional as F
from support import unsettle
from torch import nn

WIDTH, HEAD, VOCABULARY = 32, 16, 600
COUNTS = {"rmsnorm": 3, "residual": 2, "gated": 1, "rope": 1, "loss": 1}


class Transformer(nn.Module):
    def __init__(self, norm=nn.RMSNorm, head_norm=None, bias=True, scale=1.0, result_norm=None):
        super().__init__()
        self.norms = nn.ModuleList(norm(WIDTH, eps=1e-3) for _ in range(3))
        self.head_norms = nn.ModuleList(head_norm(HEAD, eps=1e-3) if head_norm else nn.Identity() for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(4))
        self.gate, self.up, self.down = (
            nn.Linear(WIDTH, 48, bias),
            nn.Linear(WIDTH, 48, bias),
            nn.Linear(48, WIDTH, bias),
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias)
        self.result_norms = nn.ModuleList(
            result_norm(WIDTH, eps=1e-3) if result_norm else nn.Identity() for _ in "qkod"
        )
        self.scale = scale
        unsettle(self).double()

    def forward(self, h, angles, labels):
        def heads(z):
            return z.view(*z.shape[:2], WIDTH // HEAD, HEAD).transpose(1, 2)

        def rotated(z):
            return z * cos + torch.cat((-z[..., HEAD // 2 :], z[..., : HEAD // 2]), -1) * sin

        cos, sin = angles.cos(), angles.sin()
        n = self.norms[0](h)
        q, k = (
            rotated(self.head_norms[i](heads(self.result_norms[i](layer(n)))))
            for i, layer in enumerate((self.q, self.k))
        )
        mixed = (q @ k.transpose(2, 3)).softmax(-1) @ heads(self.v(n))
        h = h + self.result_norms[2](self.o(mixed.transpose(1, 2).flatten(2))) * self.scale
        n = self.norms[1](h)
        h = h + self.result_norms[3](self.down(F.silu(self.gate(n)) * self.up(n))) * self.scale
        return F.cross_entropy(self.head(self.norms[2](h)).flatten(0, 1), labels.flatten(), reduction="none")


def inputs(rows=2, length=5, dtype=torch.float64, requires_grad=True):
    h = torch.randn(rows, length, WIDTH, dtype=dtype, requires_grad=requires_grad)
    labels = torch.randint(VOCABULARY, (rows, length))
    labels[:, :1] = -100
    return h, torch.randn(length, HEAD, dtype=dtype), labels


class Function(nn.Module):
    """`function(module, *args)`, over parameters of the given shapes."""

    def __init__(self, function, dtype=torch.float64, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape, dtype=dtype) * 0.4))

    def forward(self, *args):
        return self.function(self, *args)

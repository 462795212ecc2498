"""Masks of every kind with the route that should serve each, and a backend that runs the attention rewrite alone."""

import torch
import torch.nn.functional as F
from torch._inductor.compile_fx import compile_fx

from coda_inductor.attention import routes
from coda_inductor.attention.form import Fill, Form
from coda_inductor.attention.inserted import attend, classify
from coda_inductor.attention.rewrite import Settings, rewrite
from coda_inductor.findings import Declined
from coda_inductor.graph.normal import normalise
from coda_inductor.graph.replay import Replays

BATCH = 3


def _causal(n, queries=None):
    queries = queries or n
    return torch.ones(BATCH, 1, queries, n, dtype=torch.bool).tril(n - queries)


def _real(n, shares):
    lengths = torch.tensor([max(1, int(share * n)) for share in shares])
    return (torch.arange(n) < lengths[:, None])[:, None, None]


def _documents(n):
    starts = torch.zeros(BATCH, n, dtype=torch.int64)
    starts[0, [1, n // 2]] = starts[1, [n // 3, n - 1]] = 1
    document = starts.cumsum(-1)
    return (document[:, :, None] == document[:, None, :])[:, None]


def _window(n):
    return _causal(n).triu(1 - n // 3)


def _holes(n):
    return _causal(n) & (torch.arange(n) != n // 2)


MASKS = {
    "causal": (_causal, "causal"),
    "everything": (lambda n: torch.ones(BATCH, 1, n, n, dtype=torch.bool), "full"),
    "right-padded-lightly": (lambda n: _causal(n) & _real(n, (1, 0.9, 0.8)), "causal+padding"),
    "right-padded-heavily": (lambda n: _causal(n) & _real(n, (0.3, 1, 0)), "segments+padding"),
    "left-padded": (lambda n: _causal(n) & _real(n, (0.3, 1, 0.7)).flip(-1), "segments"),
    "padded-on-both-sides": (
        lambda n: _causal(n) & _real(n, (0.8, 1, 0.9)).flip(-1) & _real(n, (0.7, 0.9, 1)),
        "segments+padding",
    ),
    "an-empty-row": (lambda n: _causal(n) & torch.tensor([True, False, True]).view(-1, 1, 1, 1), "segments"),
    "packed": (lambda n: _causal(n) & _documents(n), "segments"),
    "packed-and-padded": (lambda n: _causal(n) & _documents(n) & _real(n, (0.8, 1, 0.6)), "segments+padding"),
    "window": (_window, "segments"),
    "window-packed": (lambda n: _window(n) & _documents(n), "segments"),
    "window-left-padded": (lambda n: _window(n) & _real(n, (0.3, 1, 0.7)).flip(-1), "segments"),
    "window-right-padded": (lambda n: _window(n) & _real(n, (0.5, 0.1, 0.9)), "segments+padding"),
    "bidirectional-padded": (lambda n: _real(n, (0.3, 1, 0.7)).expand(-1, -1, n, -1).clone(), "blocks"),
    "bidirectional-packed": (_documents, "blocks"),
    "holes": (_holes, "dense"),
    "holes-and-keyless-queries": (lambda n: _holes(n) & (torch.arange(n) > 1), "dense"),
    "prefix": (lambda n: _causal(n) | (torch.arange(n) < n // 2), "dense"),
    "anti-causal": (lambda n: _causal(n).mT.contiguous(), "segments+padding"),
    "nothing": (lambda n: torch.zeros(BATCH, 1, n, n, dtype=torch.bool), "dense"),
}

OTHER_SHAPES = {
    "after-a-cache": (lambda n: _causal(n, n // 2), "segments"),
    "into-an-empty-static-cache": (lambda n: _causal(n)[:, :, : n // 2], "segments"),
    "more-queries-than-keys": (lambda n: _causal(n)[..., : n // 2], "segments+padding"),
    "one-for-the-batch": (lambda n: _window(n)[:1], "segments"),
    "two-dimensional": (lambda n: _holes(n)[0, 0], "dense"),
    "one-for-all-queries": (lambda n: _real(n, (0.3, 1, 0.7)), "blocks"),
    "holes-for-all-queries": (lambda n: _holes(n)[:, :, -1:], "dense"),
}


def repeat(x, groups):
    batch, heads, length, size = x.shape
    return x[:, :, None, :, :].expand(batch, heads, groups, length, size).reshape(batch, heads * groups, length, size)


def attention(q, k, v, mask, **options):
    """As a Transformer layer calls it, on [batch, length, heads, head size]."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    groups = q.shape[1] // k.shape[1]
    out = F.scaled_dot_product_attention(q, repeat(k, groups), repeat(v, groups), attn_mask=mask, **options)
    return out.transpose(1, 2)


def classified(q, mask):
    term = (mask, (tuple(range(mask.dim() - 4, mask.dim())), ()), 1.0, torch.bool)
    return classify([([term], [], Fill(), True)], q.shape[:2], "", [], False)


def routed(q, k, v, mask, parts=None):
    """`attention`, through the ops alone."""
    form, parts = Form(q.shape[3] ** -0.5).dumps(), parts or classified(q, mask)
    return attend(*(x.transpose(1, 2) for x in (q, k, v)), parts, "", [], 0, form=form, dtype=q.dtype).transpose(1, 2)


def operands(queries, keys=None, *, batch=BATCH, size=8, key_heads=2, dtype=torch.float64, device="cpu"):
    shapes = (queries, 4), (keys or queries, key_heads), (keys or queries, key_heads)
    return [torch.randn(batch, *shape, size, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def with_gradients(function, qkv, *rest, grad=None):
    out = function(*qkv, *rest)
    if grad is None:
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return out, *torch.autograd.grad(out, qkv, grad.to(out))


class Rewriter:
    """A backend that rewrites attention, keeps what it found, and hands the graph to `then`."""

    def __init__(self, then="eager", cudagraphs=False):
        self.then, self.cudagraphs = then, cudagraphs
        self.graphs, self.findings = [], []
        routes.served.clear()

    def __call__(self, graph_module, inputs):
        normalise(graph_module.graph, Replays())
        graph_module.recompile()
        findings = rewrite(graph_module, Settings(self.cudagraphs))
        if self.then == "inductor":
            options = {"triton.cudagraphs": self.cudagraphs}
            compiled = compile_fx(graph_module, inputs, config_patches=options)
        else:
            compiled = torch._dynamo.lookup_backend(self.then)(graph_module, inputs)
        self.graphs.append(graph_module)
        self.findings += findings
        return compiled

    def outcomes(self):
        return [each.code.name if isinstance(each, Declined) else "fused" for each in self.findings]

    def served(self):
        """The routes that ran since the last time this was asked."""
        served = dict(routes.served)
        routes.served.clear()
        return served

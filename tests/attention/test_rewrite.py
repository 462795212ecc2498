"""What the rewrite does to a graph: which calls it takes, where it classifies, and what the backward keeps."""

import functools

import extension
import pytest
import torch
import torch.nn.functional as F
from mask_cases import BATCH, MASKS, OTHER_SHAPES, Rewriter, attention, operands, repeat, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from coda_inductor.attention import ops
from coda_inductor.attention.inserted import attend, attend_one_query, attend_unmasked, classify
from coda_inductor.attention.kernels import cuda
from coda_inductor.graph.nodes import example

EXACT = {"rtol": 1e-11, "atol": 1e-11}
N = 12


def mask_of(kind, n=N):
    return MASKS[kind][0](n)


@pytest.fixture
def syncs(monkeypatch):
    """One entry for each time that spans are brought to the host."""
    calls, fetch = [], ops._fetch
    monkeypatch.setattr(ops, "_fetch", lambda spans: calls.append(len(spans)) or fetch(spans))
    monkeypatch.setattr(ops, "_remembered", {})
    return calls


def agrees(function, qkv, *rest, then="eager", **options):
    backend = Rewriter(then)
    compiled = torch.compile(function, backend=backend, fullgraph=True, **options)
    assert_close(with_gradients(compiled, qkv, *rest), with_gradients(function, qkv, *rest), **EXACT)
    return backend


def inserted(backend):
    return [
        node
        for node in backend.graphs[-1].graph.nodes
        if node.target in (classify, attend, attend_unmasked, attend_one_query)
    ]


def band(n, width):
    behind = torch.arange(n)[:, None] - torch.arange(n)
    return (behind >= 0) & (behind < width)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", OTHER_SHAPES)
def test_broadcast_and_rectangular_masks(kind, dynamic):
    make, route = OTHER_SHAPES[kind]
    mask = make(N)
    backend = agrees(
        attention, operands(N if mask.shape[-2] == 1 else mask.shape[-2], mask.shape[-1]), mask, dynamic=dynamic
    )
    assert backend.served() == {route: 1}


def test_a_static_causal_mask_becomes_is_causal(syncs):
    backend = agrees(lambda q, k, v: attention(q, k, v, band(q.shape[1], 99)), operands(N))
    (node,) = inserted(backend)
    assert (node.target, node.args[3], syncs) == (attend_unmasked, True, [])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_of_shapes_alone_is_classified_once_for_each_shape(syncs, dynamic):
    def layer(q, k, v):
        return attention(q, k, v, band(q.shape[1], 10))

    backend = Rewriter("aot_eager")
    compiled = torch.compile(layer, backend=backend, dynamic=dynamic)
    lengths = (N, N, 9, N, 9) if dynamic else (N, N)
    for n in lengths:
        qkv = operands(n)
        assert_close(with_gradients(compiled, qkv), with_gradients(layer, qkv), **EXACT)
        assert backend.served() == {"segments" if n > 10 else "causal": 1}
    assert (len(syncs), len(backend.graphs)) == (len(set(lengths)), 1)


def test_masks_of_one_shape_are_not_taken_for_each_other():
    for width in (3, 4):
        torch.compiler.reset()
        assert agrees(lambda q, k, v, w=width: attention(q, k, v, band(N, w)), operands(N)).served() == {"segments": 1}


def test_a_random_mask_is_classified_every_time(syncs):
    compiled = torch.compile(lambda *qkv: attention(*qkv, torch.rand(N, N) < 0.5), backend=Rewriter())
    qkv = operands(N)
    assert not torch.equal(compiled(*qkv), compiled(*qkv))
    assert len(syncs) == 2


def test_a_mask_written_between_two_calls():
    def layers(q, k, v):
        mask = torch.ones(N, N, dtype=torch.bool).tril()
        q = attention(q, k, v, mask)
        mask[6:, :6] = False
        return attention(q, k, v, mask)

    assert agrees(layers, operands(N), then="aot_eager").served() == {"causal": 1, "segments": 1}


def test_a_mask_written_through_its_data():
    def layer(q, k, v):
        mask = torch.ones(N, N, dtype=torch.bool).tril()
        mask.data[6:, :6] = False
        return attention(q, k, v, mask)

    assert agrees(layer, operands(N)).served() == {"segments": 1}


def test_a_mask_given_other_data_between_two_calls():
    def layers(q, k, v, mask, other):
        q = attention(q, k, v, mask)
        mask.data = other
        return attention(q, k, v, mask)

    backend, qkv = Rewriter(), operands(N)
    compiled = torch.compile(layers, backend=backend, fullgraph=True)
    assert_close(*(call(*qkv, band(N, N), band(N, 3)) for call in (compiled, layers)), **EXACT)
    assert backend.served() == {"causal": 1, "segments": 1}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_all_layers_and_masks_share_one_sync(syncs, checkpointed, dynamic):
    def layers(q, k, v, mask):
        masks = mask, mask & band(q.shape[1], 3)
        for layer in range(4):
            arguments = q, k, v, masks[layer % 2]
            q = checkpoint(attention, *arguments, use_reentrant=False) if checkpointed else attention(*arguments)
        return q

    backend = agrees(layers, operands(N), mask_of("packed"), then="aot_eager_decomp_partition", dynamic=dynamic)
    assert (syncs, backend.outcomes()) == ([2], ["fused"] * 4)
    assert backend.served() == {"segments": 8 if checkpointed else 4}
    assert all(example(node) is not None for node in inserted(backend))


def test_a_dynamic_mask_of_shapes_alone_reaches_a_checkpointed_body(syncs):
    def layers(q, k, v):
        mask = band(q.shape[1], 3)
        for _ in range(2):
            q = checkpoint(attention, q, k, v, mask, use_reentrant=False)
        return q

    assert agrees(layers, operands(N), then="aot_eager", dynamic=True).served() == {"segments": 4}
    assert syncs == [1]


def test_the_backward_keeps_neither_the_mask_nor_repeated_heads():
    qkv, mask, saved = operands(64), mask_of("packed", 64), []
    compiled = torch.compile(attention, backend=Rewriter("aot_eager_decomp_partition"))
    compiled(*qkv, mask)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = compiled(*qkv, mask)
    large = sorted(x.numel() for x in saved if x.numel() >= qkv[1].numel() and x.dtype != torch.int32)
    assert large == sorted(x.numel() for x in (*qkv, out))


@pytest.mark.parametrize("spelling", extension.WRITES)
def test_a_constant_mask_written_in_any_spelling(spelling):
    def layer(q, k, v):
        mask = torch.ones(N, N, dtype=torch.bool)
        mask[0, -1] = False
        extension.WRITES[spelling](mask)
        return attention(q, k, v, mask | torch.eye(N, dtype=torch.bool))

    assert agrees(layer, operands(N)).served().keys() & {"causal", "segments", "blocks"}


@pytest.mark.parametrize("where", ["in the graph", "by the caller", "through a result"])
def test_keys_that_are_written_after_the_call(where):
    """Eager's backward reads their repeat, which is a copy."""

    def layer(q, k, v, mask):
        k, v = (k, v) if where == "by the caller" else (k * 2, v * 2)
        out = attention(q, k, v, mask)
        if where == "in the graph":
            k.view(-1)[::2] = 0
            return out + k.sum()
        return out, k

    def caller(function, q, k, v):
        k = k * 1
        result = function(q, k, v, mask_of("packed"))
        if where != "in the graph":
            result[1].mul_(2)
        return result if where == "in the graph" else result[0]

    backend, qkv = Rewriter("inductor"), operands(N)
    calls = torch.compile(layer, backend=backend, fullgraph=True), layer
    assert_close(*(with_gradients(functools.partial(caller, call), qkv) for call in calls), **EXACT)
    assert example(inserted(backend)[-1].args[1]).shape[1] == 2


REPEATS = {
    "index": lambda x: repeat(x.transpose(1, 2), 2),
    "unsqueeze": lambda x: x.transpose(1, 2).unsqueeze(2).expand(-1, -1, 2, -1, -1).flatten(1, 2),
    "interleave": lambda x: torch.repeat_interleave(x.transpose(1, 2), 2, dim=1),
    "interleave-then-transpose": lambda x: x.repeat_interleave(2, 2).transpose(1, 2).contiguous(),
    "index-then-transpose": lambda x: (
        x[:, :, :, None].expand(-1, -1, -1, 2, -1).reshape(BATCH, N, 4, 8).transpose(1, 2)
    ),
}
LOOK_ALIKES = {
    "tiled": lambda x: x.transpose(1, 2).repeat(1, 2, 1, 1),
    "groups-first": lambda x: x.transpose(1, 2)[:, None].expand(-1, 2, -1, -1, -1).reshape(BATCH, 4, N, 8),
    "groups-last": lambda x: x.transpose(1, 2)[:, :, :, None].expand(-1, -1, -1, 2, -1).reshape(BATCH, 4, N, 8),
    "written-after": lambda x: repeat(x.transpose(1, 2), 2).mul_(2),
    "uneven": lambda x: x.transpose(1, 2).repeat_interleave(torch.tensor([1, 3]), dim=1, output_size=4),
}


@pytest.mark.parametrize("spelling", [*REPEATS, *LOOK_ALIKES])
def test_a_repeat_is_dropped_and_a_look_alike_is_kept(spelling):
    widen = (REPEATS | LOOK_ALIKES)[spelling]

    def layer(q, k, v, mask):
        return F.scaled_dot_product_attention(q.transpose(1, 2), widen(k), widen(v), mask)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        node = inserted(agrees(layer, operands(N), mask_of("packed")))[-1]
    assert [example(x).shape[1] for x in node.args[1:3]] == [2 if spelling in REPEATS else 4] * 2


def test_keys_written_after_their_repeat_stay_repeated():
    def layer(q, k, v, mask):
        k = k.transpose(1, 2).clone()
        first, keys, values = k[:, 0], repeat(k, 2), repeat(v.transpose(1, 2), 2)
        first.fill_(1)
        return F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, mask) + k.sum()

    assert example(inserted(agrees(layer, operands(N), mask_of("packed")))[-1].args[1]).shape[1] == 4


@pytest.mark.parametrize("causal", [False, True])
def test_the_repeat_is_dropped_without_a_mask(causal):
    backend = agrees(lambda *qkv: attention(*qkv, None, is_causal=causal, scale=0.7), operands(N))
    (node,) = inserted(backend)
    assert example(node.args[1]).shape[1] == 2
    assert "expand" not in backend.graphs[0].code


@pytest.mark.parametrize("mask_heads", [1, 4])
def test_decoding_needs_no_sync_and_no_repeat(syncs, mask_heads):
    backend = agrees(attention, operands(1, N), mask_of("holes")[:, :, -1:].expand(-1, mask_heads, -1, -1))
    (node,) = inserted(backend)
    assert (node.target, example(node.args[1]).shape[1], syncs) == (attend_one_query, 2, [])


def test_a_view_of_the_output_still_works():
    def layer(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask).view(BATCH * 4, N, 8)

    qkv = [torch.randn(BATCH, 4, N, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert agrees(layer, qkv, mask_of("packed"), then="aot_eager").served() == {"segments": 1}


def test_a_batch_of_one_and_no_grad():
    backend, qkv, mask = Rewriter("aot_eager"), operands(N, batch=1), mask_of("right-padded-heavily")[:1]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(torch.compile(attention, backend=backend)(*qkv, mask), attention(*qkv, mask), **EXACT)
        assert backend.served() == {"segments+padding": 1}


def test_autocast_computes_in_bf16_and_gives_fp32_gradients():
    backend, mask = Rewriter("aot_eager"), mask_of("packed")
    qkv = operands(N, dtype=torch.float32)
    exact = with_gradients(attention, qkv, mask)
    with torch.autocast("cpu", torch.bfloat16):
        eager = with_gradients(attention, qkv, mask)
        got = with_gradients(torch.compile(attention, backend=backend), qkv, mask)
    assert backend.served() == {"segments": 1}
    for ours, theirs, truth in zip(got, eager, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm()


@pytest.mark.long
def test_a_symbolic_scale_and_dropout_are_guarded():
    def layer(q, k, v, mask, scale, dropout):
        return attention(q, k, v, mask, scale=scale, dropout_p=dropout)

    backend, qkv, mask = Rewriter("aot_eager"), operands(N), mask_of("packed")
    compiled = torch.compile(layer, backend=backend, dynamic=True)
    for scale in (0.3, 0.6):
        assert_close(compiled(*qkv, mask, scale, 0.0), layer(*qkv, mask, scale, 0.0), **EXACT)
    assert backend.served() == {"segments": 2}
    assert not torch.allclose(compiled(*qkv, mask, 0.6, 0.5), layer(*qkv, mask, 0.6, 0.0))
    assert (backend.outcomes(), backend.served()) == (["fused"] * 3, {"segments": 1})


def _pinned(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return attention(q, k, v, mask)


DECLINED = {
    "mask-shape": lambda q, k, v, mask: attention(q, k, v, torch.cat((mask, mask.mT, mask, mask), 1)),
    "mask-irregular": lambda q, k, v, mask: attention(q, k, v, band(N, 99) & (torch.arange(N) != 3)),
    "mask-kernel-pinned": _pinned,
}


@pytest.mark.parametrize("code", DECLINED)
def test_a_declined_call_is_left_alone_and_says_why(code):
    backend = agrees(DECLINED[code], operands(N), mask_of("packed"))
    assert (backend.outcomes(), inserted(backend)) == ([code], [])
    assert backend.findings[0].source.path.endswith("mask_cases.py")


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_is_not_positive_is_declined(scale):
    backend = agrees(lambda *operands: attention(*operands, scale=scale), operands(N), mask_of("causal"))
    assert backend.outcomes() == ["mask-kernel"]


def test_one_query_head_that_is_broadcast_to_repeated_keys_is_declined():
    def layer(*operands):
        q, k, v = (x.transpose(1, 2)[:, :1] for x in operands)
        return F.scaled_dot_product_attention(q, repeat(k, 4), repeat(v, 4))

    assert agrees(layer, operands(N)).outcomes() == ["mask-shape"]


def test_a_call_under_vmap_is_declined():
    def layer(q, k, v, mask):
        return torch.vmap(attention, (0, 0, 0, None))(q[None], k[None], v[None], mask)

    assert agrees(layer, operands(N), mask_of("packed")).outcomes() == ["mask-kernel"]


def test_keys_repeated_without_a_gradient_get_none():
    def function(q, k, v, mask):
        with torch.no_grad():
            k = k.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, v.repeat_interleave(2, 1), mask)

    q, k, v = (x.transpose(1, 2).detach().requires_grad_() for x in operands(N, N))
    backend = Rewriter()
    torch.compile(function, backend=backend, fullgraph=True)(q, k, v, mask_of("causal")).sum().backward()
    assert (backend.outcomes(), k.grad is None, v.grad is None) == (["fused"], True, False)


@pytest.mark.parametrize("joined", [False, True])
def test_cudnn_gets_no_gradient_that_is_a_slice(joined, monkeypatch):
    def block(q, k, v):
        out = F.scaled_dot_product_attention(*(q.transpose(1, 2),) * 3).transpose(1, 2).flatten(2)
        return torch.cat((out if joined else out.sin(), k.flatten(2), v.flatten(2)), 2)

    monkeypatch.setattr(cuda, "prefers_cudnn", lambda device: True)
    assert [node.target for node in inserted(agrees(block, operands(N)))] == [attend] * joined

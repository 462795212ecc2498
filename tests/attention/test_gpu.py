"""Every route on PyTorch's CUDA kernels. The error against fp64 is bounded by that of the dense call."""

import contextlib

import pytest
import torch
from mask_cases import MASKS, OTHER_SHAPES, Rewriter, attention, classified, operands, routed, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel

from coda_inductor.attention.routes import served

pytestmark = pytest.mark.gpu
N = 300


def dense(q, k, v, mask):
    """A query with no key gives zero here on every kernel."""
    keyless = ~mask.any(-1, keepdim=True)
    keep = (~keyless).expand(q.shape[0], 1, q.shape[1], 1).transpose(1, 2)
    return attention(q, k, v, mask | keyless) * keep


def cuda_operands(mask, **options):
    queries = N if mask.shape[-2] == 1 else mask.shape[-2]
    return operands(queries, mask.shape[-1], **{"size": 64, "dtype": torch.bfloat16, "device": "cuda", **options})


def poison_free_memory():
    """The allocator hands these blocks to the next kernels, so what they leave unwritten is NaN."""
    blocks = [torch.full((size,), torch.nan, dtype=torch.bfloat16, device="cuda") for size in [1 << 18, 1 << 22] * 32]
    del blocks


def check(function, qkv, mask, grad=None, kernels=contextlib.nullcontext):
    exact = with_gradients(dense, [x.detach().double().requires_grad_() for x in qkv], mask, grad=grad)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        eager = with_gradients(dense, qkv, mask, grad=grad)
    poison_free_memory()
    with kernels():
        got = with_gradients(function, qkv, mask, grad=grad)
    for name, ours, theirs, truth in zip(("out", "dq", "dk", "dv"), got, eager, exact, strict=True):
        assert ours.is_contiguous(), name
        assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm(), name


@contextlib.contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", [*MASKS, *OTHER_SHAPES])
def test_route_equals_dense(kind):
    make, route = (MASKS | OTHER_SHAPES)[kind]
    mask = make(N).cuda()
    served.clear()
    check(routed, cuda_operands(mask), mask)
    assert served == {route: 1}


@pytest.mark.parametrize("kind", ["causal", "everything", "right-padded-lightly", "holes-and-keyless-queries"])
def test_without_cudnn(kind):
    mask = MASKS[kind][0](N).cuda()
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    check(routed, cuda_operands(mask), mask, kernels=lambda: sdpa_kernel(others))


@pytest.mark.parametrize("options", [{"size": 128, "dtype": torch.float16}, {"size": 256}, {"key_heads": 4}], ids=str)
@pytest.mark.parametrize("kind", ["right-padded-lightly", "window-packed"])
def test_other_head_sizes_and_dtypes(kind, options):
    mask = MASKS[kind][0](N).cuda()
    check(routed, cuda_operands(mask, **options), mask)


@pytest.mark.parametrize(
    "kind", ["right-padded-lightly", "right-padded-heavily", "window-right-padded", "bidirectional-padded"]
)
def test_padded_queries_without_a_gradient(kind):
    mask = MASKS[kind][0](N).cuda()
    qkv = cuda_operands(mask)
    check(routed, qkv, mask, grad=torch.randn_like(qkv[0]) * mask[:, 0].any(1)[:, :, None, None])


def test_one_padded_query_in_a_batch_of_one():
    mask = (torch.ones(N, N, dtype=torch.bool).tril() & (torch.arange(N) < N - 1)).cuda()
    check(routed, cuda_operands(mask, batch=1), mask)


@pytest.mark.parametrize(
    "kind", ["causal", "right-padded-lightly", "right-padded-heavily", "holes-and-keyless-queries"]
)
def test_only_the_classification_syncs(kind):
    mask = MASKS[kind][0](N).cuda()
    qkv = cuda_operands(mask)
    expected, parts = routed(*qkv, mask), classified(qkv[0], mask)
    with no_syncs():
        out = routed(*qkv, mask, parts)
        out.backward(torch.ones_like(out))
    assert torch.equal(out, expected)


def test_a_causal_mask_runs_the_kernels_of_is_causal():
    def attention_kernels(function):
        function()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            function()
        return {
            event.name for event in profile.events() if event.name.startswith("aten::_") and "attention" in event.name
        }

    mask = MASKS["causal"][0](N).cuda()
    qkv = cuda_operands(mask)
    ours = attention_kernels(lambda: with_gradients(routed, qkv, mask))
    theirs = attention_kernels(lambda: with_gradients(lambda *x: attention(*x, None, is_causal=True), qkv))
    assert ours <= theirs
    assert any("backward" in name for name in ours)


def test_through_inductor():
    backend = Rewriter("inductor")
    compiled = torch.compile(attention, backend=backend, fullgraph=True)
    for kind in ("causal", "right-padded-lightly", "right-padded-heavily", "packed", "holes"):
        make, route = MASKS[kind]
        mask = make(N).cuda()
        check(compiled, cuda_operands(mask), mask)
        assert backend.served() == {route: 1}
    assert backend.outcomes() == ["fused"]


def test_cuda_graphs_replay_a_window():
    def layer(q, k, v, _):
        behind = torch.arange(N, device="cuda")[:, None] - torch.arange(N, device="cuda")
        return attention(q, k, v, (behind >= 0) & (behind < N // 3))

    backend, mask = Rewriter("inductor", cudagraphs=True), MASKS["window"][0](N).cuda()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        backend.served()
        check(compiled, cuda_operands(mask), mask)
    assert (backend.outcomes(), backend.served()) == (["fused"], {})


def test_what_cuda_declines():
    mask = MASKS["causal"][0](N).cuda()
    for options, cudagraphs, code in (
        ({"dtype": torch.float32}, False, "mask-kernel"),
        ({"size": 20}, False, "mask-kernel"),
        ({}, True, "mask-cuda-graphs"),
    ):
        torch.compiler.reset()
        backend, qkv = Rewriter(cudagraphs=cudagraphs), cuda_operands(mask, **options)
        assert torch.equal(torch.compile(attention, backend=backend)(*qkv, mask), attention(*qkv, mask))
        assert backend.outcomes() == [code]


def test_decoding():
    mask = MASKS["holes"][0](N)[:, :, -1:].cuda()
    backend, qkv = Rewriter(), operands(1, N, size=64, dtype=torch.bfloat16, device="cuda")
    with torch.no_grad():
        exact = attention(*(x.double() for x in qkv), mask)
        ours, theirs = torch.compile(attention, backend=backend)(*qkv, mask), attention(*qkv, mask)
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
    assert backend.outcomes() == ["fused"]


def far_below_zero(keys):
    """Operands on which the backward of cuDNN before 9.26 gives NaN, if the keys number 64 modulo 128."""
    q, k, v = (x.detach() * 0.1 for x in operands(keys, keys, size=64, dtype=torch.bfloat16, device="cuda"))
    q[..., 0], k[..., 0] = 1.0, -960.0
    return [x.requires_grad_() for x in (q, k, v)]


@pytest.mark.parametrize("kind", ["causal", "everything", "right-padded-lightly", "holes"])
def test_cudnn_is_kept_from_its_known_fault(kind):
    found = with_gradients(routed, far_below_zero(192), MASKS[kind][0](192).cuda())
    assert all(x.isfinite().all() for x in found)


def test_the_backward_keeps_out_of_a_kernel_that_the_forward_was_denied():
    mask = MASKS["causal"][0](N).cuda()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        out = routed(*cuda_operands(mask), mask)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out.sum().backward()
    names = {event.name for event in profile.events()}
    assert "aten::_flash_attention_backward" in names and not any("cudnn" in name for name in names)


@torch.no_grad()
def test_a_captured_graph_is_right_for_a_later_mask():
    mask, later = (MASKS[kind][0](N).cuda() for kind in ("right-padded-lightly", "packed"))
    qkv, compiled, graph = cuda_operands(mask), torch.compile(attention, backend="coda"), torch.cuda.CUDAGraph()
    compiled(*qkv, mask)
    with torch.cuda.graph(graph):
        out = compiled(*qkv, mask)
    mask.copy_(later)
    graph.replay()
    exact = dense(*(x.double() for x in qkv), mask)
    assert (out - exact).norm() <= 1.5 * (dense(*qkv, mask) - exact).norm()


@torch.no_grad()
def test_more_sequences_than_a_grid_holds_are_declined():
    backend, mask = Rewriter(), torch.ones(8, 8, dtype=torch.bool, device="cuda").tril()
    qkv = operands(8, 8, batch=70_000, size=32, dtype=torch.bfloat16, device="cuda")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert torch.equal(torch.compile(attention, backend=backend)(*qkv, mask), attention(*qkv, mask))
    assert backend.outcomes() == ["mask-kernel"]


def test_the_default_device_may_be_the_gpu():
    backend, mask = Rewriter(), MASKS["packed"][0](N).cuda()
    qkv = cuda_operands(mask)
    with torch.device("cuda"):
        out = torch.compile(attention, backend=backend)(*qkv, mask)
    assert backend.served() == {"segments": 1}
    assert torch.equal(out, routed(*qkv, mask))

"""Each kind of mask takes its route and gives the dense result, at padded positions too."""

import pytest
import torch
from mask_cases import BATCH, MASKS, OTHER_SHAPES, Rewriter, attention, operands, routed, with_gradients
from torch.testing import assert_close

from coda_inductor.attention.form import Form
from coda_inductor.attention.kernels import cpu, dense, tokens
from coda_inductor.attention.routes import served
from coda_inductor.attention.structure import Route, recover, spans

EXACT = {"rtol": 1e-11, "atol": 1e-11}


@pytest.fixture
def poisoned_buffers():
    """Deterministic mode fills what `torch.empty` gives with NaN or the largest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("kind", [*MASKS, *OTHER_SHAPES])
def test_route_equals_dense(kind, poisoned_buffers):
    make, route = (MASKS | OTHER_SHAPES)[kind]
    mask = make(21)
    qkv = operands(21 if mask.shape[-2] == 1 else mask.shape[-2], mask.shape[-1])
    served.clear()
    got = with_gradients(routed, qkv, mask)
    assert served == {route: 1}
    assert_close(got, with_gradients(attention, qkv, mask), **EXACT)
    assert all(x.is_contiguous() for x in got)


@pytest.mark.parametrize("kind", ["right-padded-lightly", "right-padded-heavily"])
@pytest.mark.parametrize("one_padded_gradient", [False, True])
def test_padded_queries_are_skipped_only_when_their_gradient_is_zero(kind, one_padded_gradient):
    mask, qkv = MASKS[kind][0](21), operands(21)
    grad = torch.randn_like(qkv[0]) * mask[:, 0, -1, :, None, None]
    grad[2, -1, 3, 7] = float(one_padded_gradient)
    assert_close(with_gradients(routed, qkv, mask, grad=grad), with_gradients(attention, qkv, mask, grad=grad), **EXACT)


@pytest.mark.parametrize("one_padded_gradient", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_an_encoders_backward_omits_padded_queries_without_a_gradient(packed, one_padded_gradient, monkeypatch):
    mask, qkv, sizes = MASKS["bidirectional-padded"][0](21), operands(21), []
    if packed:
        mask[:, :, :3, 3:] = mask[:, :, 3:, :3] = False
    real, backward = mask[:, 0].any(1), cpu._one_backward
    monkeypatch.setattr(cpu, "_one_backward", lambda one, *rest: sizes.append(one.q.shape[1]) or backward(one, *rest))
    grad = torch.randn_like(qkv[0]) * real[:, :, None, None]
    grad[2, -1, 3, 7] = float(one_padded_gradient)
    assert_close(with_gradients(routed, qkv, mask, grad=grad), with_gradients(attention, qkv, mask, grad=grad), **EXACT)
    assert sum(sizes) == (real.numel() if one_padded_gradient else real.sum())


def test_a_padded_key_with_a_huge_score_reaches_no_gradient():
    mask, qkv = MASKS["right-padded-lightly"][0](21), operands(21)
    with torch.no_grad():
        qkv[1][2, -2] *= 1e4
    assert_close(with_gradients(routed, qkv, mask), with_gradients(attention, qkv, mask), **EXACT)


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_one_bit_away_is_served_right(kind):
    qkv = operands(7)
    for flipped in range(7 * 7):
        mask = MASKS[kind][0](7)
        mask.view(BATCH, -1)[flipped % BATCH, flipped] ^= True
        with torch.no_grad():
            assert_close(routed(*qkv, mask), attention(*qkv, mask), **EXACT)


def test_every_three_by_three_mask_is_served_right():
    qkv = operands(3, batch=1)
    for number in range(512):
        mask = (number >> torch.arange(9) & 1).bool().view(3, 3)
        assert_close(with_gradients(routed, qkv, mask), with_gradients(attention, qkv, mask), **EXACT)


def test_very_many_short_segments_stay_dense():
    pair = torch.arange(1024) // 2
    mask = (pair[:, None] == pair).tril()[None]
    assert recover(spans(mask), 1, 1024, 1024).header.route is Route.DENSE


@pytest.mark.parametrize("keys", [1, 8, 13])
def test_bits_round_trip(keys):
    mask = torch.rand(2, 5, keys) < 0.5
    packed = torch.empty(10 * dense.row_bytes(keys), dtype=torch.uint8)
    dense.pack(mask, packed)
    assert torch.equal(dense.Dense(None, packed.view(2, 5, -1), (), None).keep(keys)[:, 0], mask)


@pytest.mark.parametrize("kind", ["causal", "right-padded-lightly", "packed", "holes"])
def test_ops_match_their_fake_kernels(kind):
    mask, (q, k, v) = MASKS[kind][0](9)[:, 0], (x.detach() for x in operands(9))
    checks = ("test_schema", "test_faketensor")
    measured = ([mask], [spans(mask)], [BATCH, 9, 9], "", [], False, "", [], [])
    rest = ([*torch.ops.coda.classify(*measured), spans(mask)], [], "", [], 0, Form(0.3, trains=True).dumps())
    results = torch.ops.coda.attention(q, k, v, *rest)
    for op, args in (
        (torch.ops.coda.classify, measured),
        (torch.ops.coda.attention, (q, k, v, *rest)),
        (torch.ops.coda.attention_backward, (torch.randn_like(q), q, k, v, *results, *rest)),
    ):
        assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("then", ["aot_eager", "inductor"])
def test_one_graph_serves_every_mask(then):
    backend, qkv = Rewriter(then), operands(21)
    compiled = torch.compile(attention, backend=backend, fullgraph=True)
    for make, route in MASKS.values():
        mask = make(21)
        assert_close(with_gradients(compiled, qkv, mask), with_gradients(attention, qkv, mask), **EXACT)
        assert backend.served() == {route: 1}
    assert backend.outcomes() == ["fused"]


@pytest.mark.parametrize("window", range(2, 8))
def test_right_padding_under_every_window(window):
    qkv, position = operands(8, batch=2), torch.arange(8)
    band = torch.ones(8, 8, dtype=torch.bool).tril().triu(1 - window)
    for lengths in torch.combinations(torch.arange(1, 9)):
        mask = band & (position < lengths[:, None, None, None])
        served.clear()
        assert_close(with_gradients(routed, qkv, mask), with_gradients(attention, qkv, mask), **EXACT)
        assert served == {"segments+padding": 1}


@pytest.mark.parametrize("kind", ["right-padded-heavily", "window-right-padded"])
@pytest.mark.parametrize("reached", [False, True])
def test_the_kernels_that_copy_padded_queries(kind, reached, monkeypatch, poisoned_buffers):
    if torch.cuda.is_available():
        pytest.skip("the GPU's tests run them, and these operands need the interpreter")
    monkeypatch.setattr(tokens, "_by_kernel", lambda x: True)
    monkeypatch.setattr(tokens, "_BLOCKS", 3)
    monkeypatch.setattr(tokens, "_LANES", 32)
    mask, qkv = MASKS[kind][0](21), operands(21)
    grad = torch.randn_like(qkv[0]) * mask[:, 0].diagonal(0, 1, 2)[:, :, None, None]
    grad[:, :, 3, 7] += reached
    assert_close(with_gradients(routed, qkv, mask, grad=grad), with_gradients(attention, qkv, mask, grad=grad), **EXACT)

"""Attention that is spelled out, or has additive masks, biases or dropout, against eager at every position."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from mask_cases import BATCH, MASKS, OTHER_SHAPES, Rewriter, attention, operands
from spelled_cases import (
    SPELLINGS,
    WITH_A_LEARNED_BIAS,
    WITH_SINKS,
    additive,
    around,
    capped,
    differentiated,
    heads,
    lowest,
)
from support import Rewritten, dumping, sweep
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from coda_inductor.attention import ops
from coda_inductor.attention.kernels import blockwise

EXACT = {"rtol": 1e-10, "atol": 1e-10}
N = 12
KINDS = ["causal", "right-padded-lightly", "right-padded-heavily", "left-padded", "window-right-padded", "packed"]
KINDS += ["bidirectional-padded", "holes-and-keyless-queries"]


def mask_of(kind, n=N):
    return MASKS[kind][0](n)


def compiled(function, then="eager", **options):
    backend = Rewriter(then)
    return torch.compile(function, backend=backend, fullgraph=True, **options), backend


def assert_agrees(fused, function, tensors, mask, grad=None):
    found, expected = (differentiated(each, tensors, mask=mask, grad=grad) for each in (fused, function))
    assert_close(found, expected, equal_nan=True, **EXACT)


def agrees_on_every_mask(function, *more, **options):
    """One graph serves all. Gives the route of each."""
    (fused, backend), tensors, routes = compiled(function, **options), [*operands(N), *more], {}
    for kind in KINDS:
        assert_agrees(fused, function, tensors, mask_of(kind))
        (routes[kind],) = backend.served()
    assert [(site.kind, site.provider) for site in backend.findings] == [("attention", "pytorch")]
    assert "softmax" not in backend.graphs[0].code
    return routes


def parameter(*shape, size=1.0):
    return (torch.randn(shape, dtype=torch.float64) * size).requires_grad_()


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    routes = agrees_on_every_mask(SPELLINGS[name])
    if "alibi" in name or name == "baddbmm":
        assert set(routes.values()) == {"bias"}
    elif name != "filled-twice":
        assert routes == {kind: MASKS[kind][1] for kind in KINDS}


@pytest.mark.parametrize("name", sweep(["added", "bmm", "baddbmm", "einsum-by-groups"], quick=["added", "bmm"]))
def test_one_graph_serves_every_size(name):
    fused, backend = compiled(SPELLINGS[name], "aot_eager", dynamic=True)
    for n in (N, 17):
        assert_agrees(fused, SPELLINGS[name], operands(n), mask_of("padded-on-both-sides", n))
    assert backend.outcomes() == ["fused"]


@pytest.mark.parametrize("name", WITH_SINKS)
def test_sinks(name):
    routes = agrees_on_every_mask(WITH_SINKS[name], parameter(4, size=3.0))
    assert routes["window-right-padded"] == ("bias" if name == "alibi" else "segments+padding")


@pytest.mark.parametrize("shape", [(1, 4, N, N), (BATCH, 1, 1, N), (N, N)])
@pytest.mark.parametrize("name", WITH_A_LEARNED_BIAS)
def test_a_learned_bias(name, shape):
    assert set(agrees_on_every_mask(WITH_A_LEARNED_BIAS[name], parameter(*shape)).values()) == {"bias"}


@pytest.mark.parametrize("kind", ["causal", "right-padded-heavily", "left-padded"])
def test_minus_infinity_gives_nan_only_where_eager_does(kind):
    function = around(lambda s, m: s.masked_fill(~m, -math.inf).softmax(-1))
    assert_agrees(compiled(function)[0], function, operands(N), mask_of(kind))


def test_fp16s_minimum_does_not_absorb_the_scores():
    function, mask = SPELLINGS["added"], mask_of("left-padded")
    q, k, v = (x.detach().requires_grad_() for x in operands(N, dtype=torch.float16))
    with torch.no_grad():
        q.copy_(q.sign() * 2), k.copy_(k.sign() * 2)
    found, expected = (each(q, k, v, mask) for each in (compiled(function)[0], function))
    assert (expected[0, 0] - v[0].mean(0).repeat_interleave(2, 0)).abs().max() > 0.05
    assert_close(found, expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("reached", [0, 1])
def test_queries_with_no_key_cost_nothing_unless_a_gradient_reaches_them(reached, monkeypatch):
    blocks, real = [], blockwise._blocks
    monkeypatch.setattr(
        blockwise, "_blocks", lambda problem, rows, random: blocks.append(rows) or real(problem, rows, random)
    )
    mask, tensors, function = mask_of("left-padded"), operands(N), SPELLINGS["added"]
    grad = torch.randn_like(tensors[0]) * mask[:, 0].any(-1)[..., None, None]
    grad[0, 2] = reached
    assert_agrees(compiled(function)[0], function, tensors, mask, grad)
    assert [[(batch, rows.tolist()) for batch, rows in each] for each in blocks] == [[(0, [2])]] * reached


@pytest.mark.parametrize("spelled", [False, True])
def test_an_additive_mask_is_told_from_a_bias_by_its_values(spelled):
    function = around(lambda s, m: (s + m).softmax(-1)) if spelled else attention
    (fused, backend), tensors, packed = compiled(function), operands(N), mask_of("packed")
    noise = torch.randn(BATCH, 1, N, N, dtype=torch.float64)
    for route, mask in (
        ("segments", additive(packed, noise)),
        ("segments", additive(packed, noise, -math.inf)),
        ("segments+padding", additive(mask_of("right-padded-heavily"), noise, -1e4)),
        ("full", noise * 0),
        ("bias", additive(packed, noise, -30.0)),
        ("bias", additive(packed, noise) + noise),
        ("bias", additive(packed, noise, -8200.0) - 8190.0 * packed),
        ("segments" if spelled else "dense", additive(mask_of("left-padded"), noise)),
        ("segments", additive(mask_of("left-padded"), noise, -math.inf)),
        ("bias", noise.where(packed, math.nan)),
    ):
        assert_agrees(fused, function, tensors, mask)
        assert backend.served() == {route: 1}
    assert backend.outcomes() == ["fused"]


def test_a_row_that_a_bias_hides_in_one_head():
    function, bias = around(lambda s, m: (s + m).softmax(-1)), torch.zeros(1, 4, N, N, dtype=torch.float64)
    bias[0, 1, 3] = lowest(bias)
    assert_agrees(compiled(function)[0], function, operands(N), bias)


def test_a_learned_bias_in_pytorchs_call():
    def function(q, k, v, mask, bias):
        return attention(q, k, v, torch.where(mask, bias, lowest(bias)))

    fused, backend = compiled(function)
    for kind in KINDS:
        assert_agrees(fused, function, [*operands(N), parameter(1, 4, N, N)], mask_of(kind))
    assert (backend.outcomes(), backend.served()) == (["fused"], {"bias": len(KINDS)})


@pytest.mark.parametrize("size", [4, 16])
@pytest.mark.parametrize("function", [attention, SPELLINGS["added"]], ids=["called", "spelled"])
def test_values_of_another_head_size(function, size):
    (fused, backend), tensors = compiled(function), [*operands(N)[:2], operands(N, size=size)[2]]
    for kind in KINDS:
        assert_agrees(fused, function, tensors, mask_of(kind))
        assert backend.served() == {MASKS[kind][1]: 1}


@pytest.mark.parametrize("kind", OTHER_SHAPES)
def test_broadcast_and_rectangular_masks(kind):
    (make, route), function = OTHER_SHAPES[kind], SPELLINGS["capped"]
    mask, (fused, backend) = make(N), compiled(function)
    assert_agrees(fused, function, operands(N if mask.shape[-2] == 1 else mask.shape[-2], mask.shape[-1]), mask)
    assert backend.served() == {route: 1}


@pytest.mark.parametrize("name", ["added", "filled", "capped", "sinks", "none"])
def test_a_constant_mask_needs_no_classification(name, monkeypatch):
    def function(q, k, v, _, *more):
        spelling = (SPELLINGS | {"sinks": WITH_SINKS["last"], "none": around(lambda s, m: s.softmax(-1))})[name]
        return spelling(q, k, v, torch.ones(N, N, dtype=torch.bool).tril(), *more)

    monkeypatch.setattr(ops, "_fetch", None)
    fused, backend = compiled(function)
    assert_agrees(fused, function, [*operands(N), *[parameter(4)] * (name == "sinks")], None)
    assert backend.outcomes() == ["fused"]


@pytest.mark.parametrize("name", ["added", "filled", "capped", "alibi", "einsum-by-groups", "sinks"])
def test_decoding_needs_no_sync(name, monkeypatch):
    monkeypatch.setattr(ops, "_fetch", None)
    function, mask = (SPELLINGS | {"sinks": WITH_SINKS["capped"]})[name], mask_of("an-empty-row")[:, :, -1:]
    fused, backend = compiled(function)
    assert_agrees(fused, function, [*operands(1, N), *[parameter(4)] * (name == "sinks")], mask)
    assert backend.outcomes() == ["fused"]


@pytest.mark.parametrize("rank", [2, 3])
def test_attention_without_heads(rank):
    def function(q, k, v, mask):
        q, k, v = (x[:, :, 0] if rank == 3 else x[0, :, 0] for x in (q, k, v))
        return (q @ k.mT).masked_fill(~mask[:, 0] if rank == 3 else ~mask[0, 0], -1e9).softmax(-1) @ v

    fused, backend = compiled(function)
    assert_agrees(fused, function, operands(N), mask_of("left-padded"))
    assert backend.served() == {"segments": 1}


def test_checkpointed_layers_share_one_mask_that_is_never_built(monkeypatch):
    layer = around(lambda s, m, bias: (s + bias + m).softmax(-1))

    def layers(q, k, v, mask, bias):
        added = additive(mask, q)
        for _ in range(3):
            q = checkpoint(layer, q, k, v, added, bias, use_reentrant=False)
        return q

    syncs, fetch, saved = [], ops._fetch, []
    monkeypatch.setattr(ops, "_fetch", lambda spans: syncs.append(len(spans)) or fetch(spans))
    (fused, backend), tensors = compiled(layers, "aot_eager_decomp_partition"), [*operands(N), parameter(1, 4, 1, N)]
    assert_agrees(fused, layers, tensors, mask_of("left-padded"))
    assert (syncs, backend.outcomes()) == ([1], ["fused"] * 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        fused(*tensors[:3], mask_of("packed"), tensors[3])
    assert (BATCH, 1, N, N) not in saved


DROPPING = {
    "called": lambda q, k, v, mask: attention(q, k, v, mask, dropout_p=0.3),
    "spelled": around(lambda s, m: F.dropout((capped(s) + additive(m, s)).softmax(-1), 0.3)),
}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("kind", ["right-padded-lightly", "padded-on-both-sides", "holes"])
@pytest.mark.parametrize("name", DROPPING)
def test_dropout_drops_the_same_weights_in_the_backward(name, kind, checkpointed):
    """With the identity for values, the result is the weights, which shows what was dropped."""

    def function(*arguments):
        return (
            checkpoint(DROPPING[name], *arguments, use_reentrant=False) if checkpointed else DROPPING[name](*arguments)
        )

    (fused, backend), (q, k, _), mask = compiled(function, "aot_eager"), operands(N), mask_of(kind)
    v = torch.eye(N, dtype=q.dtype)[None, :, None].repeat(BATCH, 1, 2, 1).requires_grad_()
    found = differentiated(fused, [q, k, v], mask=mask)
    kept = (found[0] != 0).transpose(1, 2)

    def same(s, m):
        weights = (
            (capped(s) + additive(m, s)).softmax(-1) if name == "spelled" else (s / 8**0.5 + additive(m, s)).softmax(-1)
        )
        return weights * kept / 0.7

    assert_close(found, differentiated(around(same), [q, k, v], mask=mask), **EXACT)
    assert 0.6 < kept[mask.expand_as(kept)].double().mean() < 0.8
    assert not torch.equal(fused(q, k, v, mask), found[0]) and backend.outcomes() == ["fused"]


def test_two_calls_on_the_same_operands_drop_different_weights(tmp_path):
    twice = torch.compile(lambda *x: (DROPPING["called"](*x), DROPPING["called"](*x)), **dumping(tmp_path))
    assert not torch.equal(*twice(*operands(N), mask_of("packed")))


def report(directory, key):
    (graph,) = json.loads((directory / "report.json").read_text())["graphs"]
    return [(site["kind"], site.get("provider") or site["code"]) for site in graph[key]]


def test_dropout_is_left_alone_for_whoever_wants_eagers_random_numbers(tmp_path):
    options = {"coda.dump": tmp_path, "fallback_random": True}
    results, arguments = [], (*operands(N), mask_of("packed"))
    for call in (torch.compile(DROPPING["spelled"], backend="coda", options=options), DROPPING["spelled"]):
        torch.manual_seed(1)
        results.append(call(*arguments))
    assert_close(*results, **EXACT)
    assert report(tmp_path, "declined") == [("attention", "mask-dropout")]


def test_through_the_backend(tmp_path):
    def function(q, k, v, mask, sinks, bias):
        return WITH_A_LEARNED_BIAS["after-a-cap"](WITH_SINKS["capped"](q, k, v, mask, sinks), k, v, mask, bias)

    fused, tensors = torch.compile(function, **dumping(tmp_path)), [*operands(N), parameter(4), parameter(1, 4, N, N)]
    for kind in KINDS:
        assert_agrees(fused, function, tensors, mask_of(kind))
    assert report(tmp_path, "fused") == [("attention", "pytorch")] * 2


@pytest.mark.parametrize(("disabled", "left"), [("attention", ["mask"]), ("mask", []), ("rope", ["attention", "mask"])])
def test_disabling(disabled, left):
    def function(q, k, v, mask):
        return attention(SPELLINGS["added"](q, k, v, mask), k, v, mask)

    backend = Rewritten(disable=disabled)
    torch.compile(function, backend=backend)(*operands(N), mask_of("packed"))
    assert [site.kind for site in backend.results[0].fused] == left


def returning_weights(q, k, v, mask):
    weights = (q.transpose(1, 2) @ q.permute(0, 2, 3, 1)).softmax(-1)
    return weights @ q.transpose(1, 2) + k.sum() + v.sum(), weights


def hooked(scores, mask):
    scores.register_hook(lambda gradient: gradient * 2)
    return scores.softmax(-1)


def also_summed(q, k, v, mask):
    q, k, v = heads(q, k, v)
    scores = q @ k.mT
    return scores.softmax(-1) @ v + scores.logsumexp(-1, keepdim=True)


DECLINED = {
    "scores read again": (also_summed, "second-reader"),
    "softmax over the heads": (around(lambda s, m: s.softmax(1)), "attention-form"),
    "softmax over the queries": (around(lambda s, m: s.softmax(-2)), "attention-form"),
    "a fill that hides nothing": (around(lambda s, m: s.masked_fill(~m, -3.0).softmax(-1)), "attention-form"),
    "a mask before the cap": (around(lambda s, m: capped(s + additive(m, s)).softmax(-1)), "attention-form"),
    "a negative scale": (around(lambda s, m: (s * -0.5).softmax(-1)), "attention-form"),
    "a mask after the softmax": (around(lambda s, m: s.softmax(-1) * m), "attention-form"),
    "scaled weights": (around(lambda s, m: s.softmax(-1) * 2), "attention-form"),
    "another maximum": (around(lambda s, m: (s - s.amax(-2, keepdim=True)).softmax(-1)), "attention-form"),
    "the wrong column dropped": (around(lambda s, m: F.pad(s, (0, 1)).softmax(-1)[..., 1:]), "attention-form"),
    "sinks kept as a key": (
        around(lambda s, m: torch.cat([s, m[..., :1].expand(-1, 4, -1, -1) * 1.0], -1).softmax(-1)[..., 1:]),
        "attention-form",
    ),
    "rounded scores": (around(lambda s, m: s.float().softmax(-1)), "narrowing-cast"),
    "detached scores": (around(lambda s, m: s.detach().softmax(-1)), "detached"),
    "a mask for each head": (around(lambda s, m: s.masked_fill(~m.repeat(1, 4, 1, 1), -1e9).softmax(-1)), "mask-shape"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_a_near_miss_is_left_alone_and_says_why(name):
    (function, code), arguments = DECLINED[name], (*operands(N), mask_of("packed"))
    fused, backend = compiled(function)
    assert_close(fused(*arguments), function(*arguments), **EXACT)
    assert backend.outcomes() == [code]


def test_returned_weights_are_left_alone():
    fused, backend = compiled(returning_weights)
    fused(*operands(N), None)
    assert backend.outcomes() == ["intermediate-returned"]


def test_a_hook_on_the_scores_still_runs():
    fused, backend = compiled(around(hooked), "aot_eager")
    assert_agrees(fused, around(hooked), operands(N), None)
    assert "fused" not in backend.outcomes()


def test_a_softmax_of_something_else_is_no_site():
    router, experts = torch.nn.Parameter(torch.randn(8, 4)), torch.nn.Parameter(torch.randn(4, 8))
    fused, backend = compiled(
        lambda x, y: (
            (x @ router).softmax(-1) @ experts,
            (y @ router).softmax(-1)[:, None] @ y[..., None].expand(-1, -1, 2)[:, :4],
        )
    )
    fused(torch.randn(2, 5, 8), torch.randn(5, 8))
    assert backend.outcomes() == []

"""Every variant on each GPU kernel that serves it. Its error against fp64 is at most 1.25 times eager's."""

import json

import pytest
import torch
import torch.nn.functional as F
from mask_cases import BATCH, MASKS, Rewriter, attention, operands
from spelled_cases import SPELLINGS, WITH_A_LEARNED_BIAS, WITH_SINKS, additive, around, differentiated
from support import dumping

from coda_inductor.attention.form import Form
from coda_inductor.attention.kernels import blockwise, choice, cuda, dense, flash4, flex
from coda_inductor.attention.kernels.problem import Problem
from coda_inductor.attention.structure import recover, spans

pytestmark = pytest.mark.gpu
N = 300
KINDS = ["causal", "right-padded-lightly", "right-padded-heavily", "left-padded", "window-right-padded", "packed"]
KINDS += ["bidirectional-padded", "holes-and-keyless-queries"]
FLASH4, FLEX = "flash-attn-4", "flex-attention"


@pytest.fixture(autouse=True)
def nothing_is_broken(monkeypatch, caplog):
    monkeypatch.setattr(choice, "broken", set())
    caplog.set_level("DEBUG", choice.log.name)


@pytest.fixture(params=["flash", "pytorch"])
def extra(request, monkeypatch):
    """With FlashAttention-4 at any size, and without it."""
    if request.param == "pytorch":
        monkeypatch.setattr(flash4, "runs_on", lambda device: False)
    elif not flash4.runs_on(torch.device("cuda")):
        pytest.skip("needs the extra `flash`, and a Hopper GPU")
    for name in ("_WORTH_WHOLE", "_WORTH_SEGMENTS", "_SHORTEST_SEGMENTS"):
        monkeypatch.setattr(flash4, name, 0)
    monkeypatch.setattr(flash4, "_SHORTEST_ROWS", {True: 0, False: 0})
    return request.param == "flash"


def on_gpu(size=64, value_size=None, n=N):
    q, k, _ = operands(n, size=size, dtype=torch.bfloat16, device="cuda")
    return [q, k, operands(n, size=value_size or size, dtype=torch.bfloat16, device="cuda")[2]]


def parameter(*shape, size=1.0):
    return (torch.randn(shape, device="cuda") * size).bfloat16().requires_grad_()


def ran_as_exactly_as_eager(function, tensors, kinds=KINDS, then="aot_eager", n=N):
    """Gives the kernels that ran."""
    backend = Rewriter(then)
    fused = torch.compile(function, backend=backend, fullgraph=True)
    choice.ran.clear()
    for kind in kinds:
        mask = MASKS[kind][0](n).cuda()
        exact = differentiated(function, [x.detach().double().requires_grad_() for x in tensors], mask=mask)
        eager = differentiated(function, tensors, mask=mask)
        [torch.full((size,), torch.nan, dtype=torch.bfloat16, device="cuda") for size in [1 << 18, 1 << 22] * 32]
        for i, (ours, theirs, truth) in enumerate(
            zip(differentiated(fused, tensors, mask=mask), eager, exact, strict=True)
        ):
            assert (ours - truth).norm() <= 1.25 * (theirs - truth).norm(), (kind, i)
    assert backend.outcomes() == ["fused"] and not choice.broken
    return set(choice.ran)


def test_spelled_out(extra):
    assert (FLASH4 in ran_as_exactly_as_eager(SPELLINGS["added"], on_gpu())) == extra


def test_pytorchs_call(extra):
    kinds = [kind for kind in KINDS if kind not in ("left-padded", "window-right-padded", "holes-and-keyless-queries")]
    assert (FLASH4 in ran_as_exactly_as_eager(attention, on_gpu(), kinds)) == extra


@pytest.mark.hopper
def test_the_widest_heads_run_on_cudnn(extra):
    assert ran_as_exactly_as_eager(SPELLINGS["added"], on_gpu(256), ["causal"]) == {"cudnn"}


@pytest.mark.parametrize("size", [64, 256])
def test_a_soft_cap(extra, size):
    kinds = KINDS if size == 64 else ["causal", "right-padded-heavily"]
    ran = ran_as_exactly_as_eager(SPELLINGS["capped"], on_gpu(size), kinds)
    assert ran == ({FLASH4} if extra else set()) | ({FLEX} if size == 64 or not extra else set())


def test_sinks(extra):
    tensors = [*on_gpu(), parameter(4, size=8.0)]
    assert (FLASH4 in ran_as_exactly_as_eager(WITH_SINKS["last"], tensors, then="inductor")) == extra


def test_sinks_beside_a_cap(extra):
    ran = ran_as_exactly_as_eager(WITH_SINKS["capped"], [*on_gpu(), parameter(4, size=4.0)], ["window-right-padded"])
    assert ran == {FLASH4 if extra else FLEX}


@pytest.mark.parametrize("grouped", [False, True])
def test_values_of_another_head_size(extra, grouped):
    (q, k, v), kinds = on_gpu(192, 128), ["causal", "right-padded-heavily", "holes"]
    tensors = [q if grouped else q[:, :, :2].detach().requires_grad_(), k, v]
    assert (FLASH4 in ran_as_exactly_as_eager(SPELLINGS["added"], tensors, kinds)) == (extra and not grouped)


def test_flex_attention_at_changing_lengths(monkeypatch):
    monkeypatch.setattr(flash4, "runs_on", lambda device: False)
    monkeypatch.setattr(choice, "_LARGEST_MASK", 0)
    for name in ("capped", "alibi"):
        for n in (300, 512, 70):
            assert ran_as_exactly_as_eager(SPELLINGS[name], on_gpu(n=n), ["left-padded"], n=n) == {FLEX}


@pytest.mark.parametrize("kind", ["learned", "holes", "expanded"])
def test_flex_attention_pads_queries_and_keys_apart(kind):
    """A learned bias has its heads last in memory, as T5's. The second problem makes the lengths symbolic."""
    for queries, keys in ((70, 300), (300, 129), (256, 384)):
        q, k, v, grad = (parameter(2, n, 4, 64).detach() for n in (queries, keys, keys, queries))
        bias = parameter(1, 1 if kind == "expanded" else queries, keys, 4).detach().permute(0, 3, 1, 2)
        mask = dense.band(queries, keys, False, 0, q.device)._replace(biases=[bias.expand(-1, -1, queries, -1)])
        if kind == "holes":
            bits = torch.randint(256, (2, queries, dense.row_bytes(keys)), dtype=torch.uint8, device="cuda")
            mask = mask._replace(bits=bits)
        form = Form(0.125, trains=True, learned=() if kind == "expanded" else (0,))
        problem = Problem(q, k, v, form, q.new_zeros(2, dtype=torch.int64), queries * keys, dense=mask)
        wide = mask._replace(biases=[mask.biases[0].double()])
        exact = problem._replace(q=q.double(), k=k.double(), v=v.double(), dense=wide)
        results = []
        for kernel, own in ((flex.KERNEL, problem), (cuda.EFFICIENT, problem), (blockwise.KERNEL, exact)):
            out, lse = kernel.forward(own)
            results.append([out, *kernel.backward(own, grad.to(out.dtype), out, lse)])
        for i, (ours, theirs, truth) in enumerate(zip(*results, strict=True)):
            assert (ours - truth).norm() <= 1.25 * (theirs - truth).norm(), (queries, keys, i)


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("name", ["alibi", "before-the-mask", "inside-the-mask"])
def test_a_bias(name, long, monkeypatch):
    monkeypatch.setattr(choice, "_LARGEST_MASK", 0 if long else 2**40)
    function, learned = (SPELLINGS | WITH_A_LEARNED_BIAS)[name], [parameter(1, 4, N, N)] * (name != "alibi")
    ran = ran_as_exactly_as_eager(function, [*on_gpu(), *learned], ["causal", "left-padded", "holes"])
    assert ran == {FLEX} if long else ran <= {"cudnn", "efficient"}


def test_an_additive_mask(extra):
    function = around(lambda s, m: (s * 0.1 + (1.0 - m.to(s.dtype)) * torch.finfo(torch.bfloat16).min).softmax(-1))
    assert (FLASH4 in ran_as_exactly_as_eager(function, on_gpu(), then="inductor")) == extra


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("kind", ["right-padded-lightly", "padded-on-both-sides", "bidirectional-padded", "holes"])
def test_dropout_drops_the_same_weights_in_the_backward(kind, checkpointed):
    """With the identity for values, the result is the weights, which shows what was dropped."""
    layer = around(lambda s, m: F.dropout((s * 0.1 + additive(m, s)).softmax(-1), 0.3))

    def function(*arguments):
        return (
            torch.utils.checkpoint.checkpoint(layer, *arguments, use_reentrant=False)
            if checkpointed
            else layer(*arguments)
        )

    (q, k, _), mask = on_gpu(n=64), MASKS[kind][0](64).cuda()
    v = torch.eye(64, dtype=q.dtype, device="cuda")[None, :, None].repeat(BATCH, 1, 2, 1).requires_grad_()
    choice.ran.clear()
    found = differentiated(torch.compile(function, backend="coda", fullgraph=True), [q, k, v], mask=mask)
    kept = (found[0] != 0).transpose(1, 2)
    same = around(lambda s, m: (s * 0.1 + additive(m, s)).softmax(-1) * kept / 0.7)
    exact = differentiated(same, [x.detach().double().requires_grad_() for x in (q, k, v)], mask=mask)
    assert all((ours - truth).norm() < 0.01 * truth.norm() for ours, truth in zip(found, exact, strict=True))
    assert 0.67 < kept[mask.expand_as(kept)].double().mean() < 0.73
    assert set(choice.ran) == {"efficient" if kind == "holes" else "flash-attn-2"}


def test_dropout_is_the_same_where_the_backward_omits_padded_queries():
    layer = around(lambda s, m: F.dropout((s * 0.1 + additive(m, s)).softmax(-1), 0.3))
    operands, mask = on_gpu(n=400), MASKS["bidirectional-padded"][0](400).cuda()
    assert recover(spans(mask[:, 0].cpu()), BATCH, 400, 400).header.trailing
    choice.ran.clear()
    out = torch.compile(layer, backend="coda", fullgraph=True)(*operands, mask=mask)
    grad = torch.randn_like(out) * mask[:, 0].any(1)[:, :, None, None]
    trimmed = torch.autograd.grad(out, operands, grad, retain_graph=True)
    grad[0, -1, 0, 0] = 1e-30
    torch.testing.assert_close(trimmed, torch.autograd.grad(out, operands, grad), rtol=0.01, atol=1e-4)
    assert set(choice.ran) == {"flash-attn-2"}


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_report_names_the_provider_and_cuda_graphs_replay_it(extra, mode, tmp_path):
    def function(q, k, v, _):
        behind = torch.arange(N, device="cuda")[:, None] - torch.arange(N, device="cuda")
        return SPELLINGS["capped"](q, k, v, (behind >= 0) & (behind < 100))

    options = dumping(tmp_path)
    options["options"]["triton.cudagraphs"] = bool(mode)
    fused = torch.compile(function, **options)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        tensors = on_gpu()
        exact = differentiated(function, [x.detach().double().requires_grad_() for x in tensors], mask=None)
        found = differentiated(fused, tensors, mask=None)
        assert all((ours - truth).norm() < 0.02 * truth.norm() for ours, truth in zip(found, exact, strict=True))
    (graph,) = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert [site["provider"] for site in graph["fused"]] == [FLASH4 if extra else FLEX] and not choice.broken

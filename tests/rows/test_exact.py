"""By default the backward skips the rows that no gradient reaches, and every result stays eager's."""

import math

import pytest
import torch
import torch.nn.functional as F
from rows.chats import chat, counting, sites
from support import Rewritten, Traced, assert_same, check, error_ratios, fused_in, step, sweep, tiny_llama, traced_only
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from coda_inductor import torch_private as private
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam.algebra import chunks

FP64 = torch.float64
LENGTHS, LENGTH = (384, 120, 0), 384
"""Of nine blocks, four have a real token with a label after it."""


def backward_work(compiled, inputs, loss=lambda result: result.loss):
    value = loss(compiled(**inputs))
    with counting() as work, FlopCounterMode(display=False) as flops:
        value.backward()
    ops = {str(op) for op in flops.get_flop_counts()["Global"]}
    return work, ops


def test_every_gemm_and_pass_of_the_backward_skips_and_one_graph_serves_every_pattern():
    model = tiny_llama(num_hidden_layers=1)
    compiled = torch.compile(model, backend="coda", fullgraph=True)
    batches = [
        chat(LENGTHS, prompt=0),
        chat((LENGTH,) * 3, prompt=0),
        chat(LENGTHS, left=True),
        chat((0, 0, 5), LENGTH),
    ]
    step(model, call=compiled, **batches[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in batches:
            assert_same(step(model, call=compiled, **inputs), step(model, **inputs), 2e-5)
        (padded, ops), (whole, _) = (backward_work(compiled, inputs) for inputs in batches[:2])
    assert ops == {"coda.evaluate", "coda.attention_backward"}
    assert (padded.gemms * 9, padded.passes * 9) == (whole.gemms * 4, whole.passes * 4)
    assert whole.gemms == 2 * 3 * LENGTH * sum(
        p.numel() for name, p in model.named_parameters() if "proj" in name or "head" in name
    )


def test_disabling_the_kind_leaves_weight_gradients_to_pytorch():
    backend = check(
        model := tiny_llama(FP64), backend=Rewritten(disable="rows"), tolerance=1e-6, **(inputs := chat(LENGTHS))
    )
    assert sites(backend) == []
    assert "aten.mm" in backward_work(torch.compile(model, backend=Rewritten(disable="rows")), inputs)[1]


def test_a_backward_whose_only_gemms_are_narrow_is_a_site_too():
    operands = [torch.randn(shape, dtype=FP64, requires_grad=True) for shape in ((300, 16), (8, 16), (300, 8))]
    backend = Rewritten()
    torch.compile(lambda x, weight, h: h + F.linear(x, weight), backend=backend)(*operands).sum().backward()
    assert len(sites(backend)) == 1


def test_inference_has_no_site():
    backend = Rewritten()
    with torch.no_grad():
        torch.compile(tiny_llama(), backend=backend)(**chat((9, 4)))
    assert sites(backend) == []


def outside(model):
    """As TRL has it: the compiled part ends before the head."""
    return lambda body: (
        lambda labels, **inputs: F.cross_entropy(
            model.lm_head(body(**inputs).last_hidden_state)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        )
    )


@pytest.mark.parametrize("setup", ["loss-outside", "by-layer", "checkpointed", "lora", "dynamic"])
def test_setups(setup):
    model, backend, inputs = tiny_llama(num_hidden_layers=1), Traced(), chat(LENGTHS)
    if setup == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    if setup == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    eager = outside(model)(model.model) if setup == "loss-outside" else lambda **given: model(**given).loss
    expected = step(model, call=eager, **inputs)
    if setup == "by-layer":
        model.model.layers[0].compile(backend=backend)
        call = eager
    elif setup == "loss-outside":
        call = outside(model)(torch.compile(model.model, backend=backend))
    else:
        call = torch.compile(eager, backend=backend, dynamic=setup == "dynamic")
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_same(step(model, call=call, **inputs), expected, 2e-5)
        works = [
            backward_work(call, given, lambda loss: loss)[0].gemms for given in (inputs, chat((LENGTH,) * 3, prompt=0))
        ]
    assert set(sites(backend)) == {"reference"}
    assert works[0] < (0.65 if setup == "checkpointed" else 0.45) * works[1]


def test_autocast_is_as_exact_as_eager():
    model, backend = tiny_llama(), Rewritten()
    context = lambda: torch.autocast("cpu", torch.bfloat16)  # noqa: E731
    ratios = error_ratios(model, torch.compile(model, backend=backend), context=context, **chat(LENGTHS))
    assert sites(backend) == ["reference"]
    assert max(ratios.values()) < 1.25


@pytest.mark.parametrize("through", ["labels", "logits"])
def test_a_loss_that_reaches_the_padding_gets_its_gradient(through):
    model, inputs = tiny_llama(), chat(LENGTHS)
    if through == "labels":
        inputs["labels"][1, 300] = 5

    def loss(call):
        return lambda **given: (
            (result := call(**given)).loss + (through == "logits") * result.logits[1, 300].square().sum()
        )

    compiled = torch.compile(model, backend=Rewritten())
    assert_same(step(model, call=loss(compiled), **inputs), step(model, call=loss(model), **inputs), 2e-5)


def test_a_bidirectional_model():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, backend = BertForMaskedLM(BertConfig(vocab_size=96, **sizes)).eval(), Rewritten()
    for layer in model.bert.encoder.layer:  # It has no effect, so its gradient is only noise.
        layer.attention.self.key.bias.requires_grad_(False)
    check(model, backend=backend, tolerance=1e-4, **(inputs := chat(LENGTHS)))
    compiled = torch.compile(model, backend=backend)
    padded, whole = (backward_work(compiled, given)[0].gemms for given in (inputs, chat((LENGTH,) * 3, prompt=0)))
    assert padded < 0.45 * whole


class Block(nn.Module):
    """With a norm before the sum too, whose backward is all passes."""

    def __init__(self):
        super().__init__()
        self.before, self.after = nn.LayerNorm(32), nn.RMSNorm(32)
        self.up, self.down = nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        return x + 0.5 * self.after(self.down(F.gelu(self.up(self.before(x)))))


@pytest.mark.parametrize("kernels", ["auto", "triton"])
@pytest.mark.parametrize("rows", [[], [129], [0, 300]], ids=["none", "one", "two"])
def test_nan_and_inf_in_dead_blocks_do_not_spread(rows, kernels):
    device = "cuda" if torch.cuda.is_available() and kernels == "triton" else "cpu"
    model, x, weight = Block().to(device), torch.randn(301, 32, device=device), torch.zeros(301, 1, device=device)
    weight[rows] = 1
    dead = torch.tensor([all(row // 128 != live // 128 for live in rows) for row in range(301)], device=device)
    poisoned = torch.where(dead[:, None], torch.tensor([math.nan, math.inf] * 16, device=device), x)
    found = []
    for call, given in ((model, x), (torch.compile(model, backend=Rewritten(kernels=kernels)), poisoned)):
        given = given.clone().requires_grad_()
        found.append(torch.autograd.grad(call(given), [given, *model.parameters()], weight * x))
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kernels", sweep(["reference", "triton"], quick=["triton"]))
def test_scattered_labels_cost_the_heads_backward_only_their_own_blocks(kernels, monkeypatch, tmp_path):
    class Head(nn.Sequential):
        def forward(self, x, labels):
            return F.cross_entropy(super().forward(x), labels)

    monkeypatch.setattr(chunks, "NARROWEST", 256)
    device = "cuda" if kernels == "triton" and torch.cuda.is_available() else "cpu"
    model = Head(nn.LayerNorm(32), nn.Linear(32, 515)).to(device)
    x, labels = torch.randn(640, 32, device=device, requires_grad=True), torch.randint(508, 515, (640,), device=device)
    labels[torch.arange(640) % 7 > 0] = -100
    compiled = torch.compile(model, backend="coda", options={"coda.kernels": kernels, "coda.dump": tmp_path})
    assert_same(step(model, x, labels, call=compiled), step(model, x, labels), 2e-5)
    assert fused_in(tmp_path) == [{"layernorm": 1, "loss": 1}]
    loss = compiled(x, labels)
    with FlopCounterMode(display=False) as flops:
        loss.backward()
    assert flops.get_total_flops() == 2 * 2 * 128 * 32 * 515


@pytest.mark.parametrize(
    ("kernels", "rows", "options", "skips"),
    [
        ("auto", 2**13, {}, True),
        ("auto", 2**12, {}, False),
        ("cute", 256, {}, True),
        ("auto", 256, {"logits": "lazy"}, True),
    ],
)
def test_auto_searches_only_where_that_can_repay_its_launches(kernels, rows, options, skips):
    with private.without_data():
        operands = [torch.empty(size, 1024, dtype=torch.bfloat16, requires_grad=True) for size in (rows, 1024)]
        backend = traced_only(lambda x, w: x + F.linear(x, w), Target(kernels, 90), *operands, options=options)
    assert [site.code.name for site in backend.results[0].declined] == ([] if skips else ["rows-few"])
    assert any(launch.program.skips for launch in backend.results[0].launches) == skips


def test_a_gradient_of_an_odd_width_is_aligned_once_for_both_its_gemms():
    def head(x, weight):
        return F.linear(F.rms_norm(x, (64,)), weight)

    operands = [torch.randn(size, 64).bfloat16().requires_grad_() for size in (256, 1001)]
    (graph,) = traced_only(head, Target("cute", 90), *operands).backwards
    launches = graph.graph.find_nodes(op="call_function", target=torch.ops.coda.launch.default)
    read = [node.args[0][0].meta["val"] for node in launches if "'a'" in node.args[1]]
    assert [max(x.stride()) for x in read] == [1008, 1008]
    assert len(graph.graph.find_nodes(op="call_function", target=torch.ops.aten.constant_pad_nd.default)) == 1

"""Hand-written layers of experts, against eager in fp64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from routed import Alternating, Routed, grouped_mm, routing
from support import Rewritten, Traced, assert_same, check, error_ratios, step
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from coda_inductor import tree
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam.rewrite.call import coda_region
from tests.rows.chats import counting


def inputs(tokens=40, dtype=torch.float64):
    return torch.randn(tokens, 16, dtype=dtype, requires_grad=True), *routing(tokens, dtype=dtype)


def extent(backend):
    """Whether the region starts from the tokens, or from rows that the model has sorted."""
    (call,) = backend.graphs[0].graph.find_nodes(op="call_function", target=coda_region)
    return "sorted" if tree.decode(call.args[0]).routing.chosen is None else "tokens"


@pytest.mark.parametrize("routes", ["even", "one expert", "an idle expert", "whole blocks", "one token"])
def test_any_routing(routes):
    model, (x, chosen, weights) = Routed().double(), inputs({"one token": 1, "whole blocks": 128}.get(routes, 150))
    if routes != "even":
        chosen = chosen.masked_fill(chosen == 1, 3) if routes == "an idle expert" else torch.full_like(chosen, 2)
    backend = check(model, x, chosen, weights, backend=Rewritten())
    assert (backend.fused, extent(backend)) == ({"experts": 1}, "tokens")
    assert [bool(own.any()) for own in model.down.grad] == [i in chosen for i in range(4)]


def test_a_weight_of_zero_gets_its_gradient():
    x, chosen, weights = inputs()
    assert check(Routed().double(), x, chosen, (weights * 0).detach().requires_grad_(), backend=Rewritten()).fused


def test_the_copies_that_fill_a_block_are_harmless_where_zeros_would_not_be():
    model = Routed().double()
    model.activation = lambda gate, up: gate.square().log() * up
    assert check(model, *inputs(), backend=Rewritten()).fused == {"experts": 1}


def test_a_nan_stays_with_its_token_and_its_experts():
    model, (x, chosen, weights) = Routed().double(), inputs()
    x.data[-1] = torch.nan
    expected, backend = step(model, x, chosen, weights), Rewritten()
    found = step(model, x, chosen, weights, call=torch.compile(model, backend=backend))
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert backend.fused == {"experts": 1}


LOOK_ALIKES = {
    "other tokens": lambda index, y, x: torch.zeros_like(x).scatter_add(0, index.flip(0), y),
    "onto the input": lambda index, y, x: x.scatter_add(0, index, y),
    "onto ones": lambda index, y, x: torch.ones_like(x).scatter_add(0, index, y),
    "some columns": lambda index, y, x: torch.zeros_like(x).scatter_add(0, index[:, :3], y[:, :3]),
    "not unsorted": lambda index, y, x: y.view(-1, 2, 16).sum(1),
    "read twice": lambda index, y, x: torch.zeros_like(x).scatter_add(0, index, y) * y.sum(),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_any_other_way_back_stays_as_written(name):
    model = Routed().double()
    model.combined = lambda x, index, weighted: LOOK_ALIKES[name](index, weighted, x)
    backend = check(model, *inputs(), backend=Rewritten())
    assert (backend.fused["experts"], extent(backend)) == (1, "sorted")


@pytest.mark.parametrize("ends", [[0, 0, 50, 80], [10, 20, 30, 45]])
def test_offsets_that_count_something_else_are_followed(ends):
    model, given = Routed().double(), torch.tensor(ends, dtype=torch.int32)
    model.ends = lambda chosen: given
    backend = check(model, *inputs(), backend=Rewritten())
    assert (backend.fused, extent(backend)) == ({"experts": 1}, "sorted")


def test_a_choice_that_is_overwritten_between_its_sort_and_its_count():
    class Late(Routed):
        def ends(self, chosen):
            return super().ends(chosen.clamp_(max=2))

    model, (x, chosen, weights), backend = Late().double(), inputs(), Rewritten()
    expected = step(model, x, chosen.clone(), weights)
    assert_same(step(model, x, chosen, weights, call=torch.compile(model, backend=backend)), expected, 1e-12)
    assert backend.declined == [("experts", "in-place-write")]


@pytest.mark.parametrize(
    ("activation", "code"),
    [
        (lambda gate, up: gate.softmax(-1) * up, "experts-path"),
        (lambda gate, up: F.silu(gate) * up.detach(), "detached"),
        (lambda gate, up: (F.silu(gate) * up).float().double(), "narrowing-cast"),
    ],
)
def test_what_is_no_gate_is_declined(activation, code):
    model = Routed().double()
    model.activation = activation
    backend = check(model, *inputs(), backend=Rewritten())
    assert (backend.fused, backend.declined) == ({}, [("experts", code)])


def test_a_second_reader_of_the_gate_declines_it():
    class Watched(Routed):
        def activation(self, gate, up):
            self.seen = super().activation(gate, up).clone()
            return self.seen

    assert check(Watched().double(), *inputs(), backend=Rewritten()).declined == [("experts", "intermediate-returned")]


def test_overwriting_the_tokens_before_the_backward_is_an_error():
    model, (x, chosen, weights) = Routed().double(), inputs()
    tokens = x.view(2, 20, 16) * 2
    y = torch.compile(lambda x: model(x.flatten(0, 1), chosen, weights), backend=Traced())(tokens)
    tokens.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("some", [False, True])
def test_rows_whose_number_depends_on_data_fuse_if_there_are_some(some):
    class Received(Routed):
        def forward(self, x, keep):
            rows = x[keep]
            torch._check(rows.shape[0] >= int(some))
            return self.experts(rows, (torch.arange(1, 5) * keep.sum() // 4).int())

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        backend = check(Received().double(), inputs()[0], torch.arange(40) < 25 * some, backend=Rewritten())
    assert (backend.fused, backend.declined) == (({"experts": 1}, []) if some else ({}, [("experts", "unknown-size")]))


def test_a_lone_grouped_product_is_declined():
    model = Routed().double()
    model.experts = lambda rows, ends: grouped_mm(rows, model.gate[:, :16], ends)
    assert check(model, *inputs(), backend=Rewritten()).declined == [("experts", "experts-path")]


@pytest.mark.parametrize(("disable", "fused"), [("experts", 0), ("gated,activation", 0), ("gated", 1)])
def test_disabled(disable, fused):
    backend = check(Routed().double(), *inputs(), backend=Rewritten(disable=disable))
    assert (backend.fused.get("experts", 0), backend.declined) == (fused, [])


@pytest.mark.parametrize(
    ("frozen", "products"),
    [("", 9), ("gate up down", 6), ("x gate up down", 4), ("x weights gate up", 4), ("x weights up down", 5)],
)
def test_what_is_frozen_costs_no_gemm(frozen, products):
    model, (x, chosen, weights) = Routed().double(), inputs()
    for name in frozen.split():
        ({"x": x, "weights": weights} | dict(model.named_parameters()))[name].requires_grad_(False)
    with counting() as work:
        check(model, x, chosen, weights, backend=Rewritten())
    assert work.gemms == products * 4 * 128 * 16 * 24


def test_blocks_that_no_gradient_reaches_are_skipped():
    model, (x, chosen, weights), gemms = Routed().double(), inputs(1024), {}

    def run(call):
        return step(model, x, chosen, weights, call=lambda *given: call(*given)[:100])

    for disable in ("", "rows"):
        with counting() as work:
            assert_same(run(torch.compile(model, backend=Rewritten(disable=disable))), run(model), 1e-12)
        gemms[disable] = work.gemms
    forward = gemms["rows"] // 3
    assert gemms[""] - forward == 6 * 4 * 128 * 16 * 24


def saved_widths(backend, rows):
    values = [node.meta.get("val") for node in backend.backwards[0].graph.find_nodes(op="placeholder")]
    return sorted(x.shape[1] for x in values if isinstance(x, torch.Tensor) and x.dim() == 2 and x.shape[0] >= rows)


def test_only_the_first_products_are_saved_of_the_rows():
    backend = check(Routed().double(), *inputs(300))
    assert saved_widths(backend, 600) == [24, 24]


@pytest.mark.parametrize("keeps_products", [False, True])
def test_a_checkpoint_follows_its_policy(keeps_products):
    def policy(context, op, *args, **kwargs):
        keep = keeps_products and "grouped_mm" in str(op)
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    class Checkpointed(Routed):
        def forward(self, *given):
            contexts = functools.partial(create_selective_checkpoint_contexts, policy)
            return checkpoint(super().forward, *given, use_reentrant=False, context_fn=contexts)

    backend = check(Checkpointed().double(), *inputs(300))
    assert (backend.fused, saved_widths(backend, 600)) == ({"experts": 1}, [24, 24] * keeps_products)


@pytest.mark.parametrize("layer", [Routed, Alternating])
def test_one_graph_serves_every_length(layer):
    model, backend = layer().double(), Traced()
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    for tokens in (40, 3, 333):
        given = inputs(tokens)
        assert_same(step(model, *given, call=compiled), step(model, *given), 1e-12)
    assert backend.fused == {"experts": 1}


@pytest.mark.parametrize("kernels", ["reference", "triton"])
@pytest.mark.parametrize("layer", [Routed, Alternating])
def test_bf16_is_as_exact_as_eager(layer, kernels):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, backend = layer().to(device, torch.bfloat16), Rewritten(kernels=kernels)
    given = [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs(150, torch.bfloat16)]
    ratios = error_ratios(model, torch.compile(model, backend=backend), *given)
    assert max(ratios.values()) <= 1.25, ratios
    assert [site.kernel for site in backend.results[0].fused if site.kind == "experts"] == [kernels]


def test_alternate_columns_in_16_bits_are_never_copied_apart():
    model, backend = Alternating().bfloat16(), Traced()
    step(model, *inputs(150, torch.bfloat16), call=torch.compile(model, backend=backend))
    names = [str(node.target) for node in backend.backwards[0].graph.nodes]
    assert backend.fused == {"experts": 1}
    assert names.count("aten.view.dtype") >= 1
    assert not [node for node in backend.backwards[0].graph.nodes if "slice" in node.name and node.args[4:] == (2,)]


@pytest.mark.parametrize("trained", ["both_bias", "down_bias", "down"])
def test_one_parameter_alone_is_trained(trained):
    model, (x, chosen, weights) = Alternating().double().requires_grad_(False), inputs(150)
    getattr(model, trained).requires_grad_()
    assert check(model, x.detach(), chosen, weights.detach(), backend=Rewritten()).fused == {"experts": 1}


def test_auto_declines_fp32_on_a_gpu():
    backend = Rewritten(Target("auto", 90))
    torch.compile(Routed().float(), backend=backend)(*inputs(dtype=torch.float32))
    assert backend.declined == [("experts", "kernel-dtype")]

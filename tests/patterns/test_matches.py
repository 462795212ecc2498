"""What the matches say, beyond their kinds."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from patterns.capture import capture, kinds, reasons
from patterns.cases import CASES
from patterns.cases.base import rms, swiglu
from patterns.cases.maps import ACTIVATIONS

from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.derivative import gradients
from coda_inductor.epilogue.language import apply, lift, store, tile
from coda_inductor.epilogue.program import Pairing
from coda_inductor.epilogue.reference import evaluate
from coda_inductor.findings import Code
from coda_inductor.graph import codes as graph_codes
from coda_inductor.graph.memory import Memory
from coda_inductor.graph.nodes import example
from coda_inductor.patterns import codes
from coda_inductor.patterns.find import find
from coda_inductor.patterns.matches import Plain, Rope


def matches_of(name, **options):
    case = CASES[name]
    return capture(case.function, case.tensors(), disabled=case.disabled, **options)


def branches_of(name):
    (projection,) = matches_of(name).projections
    return projection.branches


@pytest.fixture
def t():
    return CASES["maps.block"].tensors()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_formula_has_pytorchs_values_and_gradients(name, t):
    activation = ACTIVATIONS[name]
    (projection,) = capture(lambda x, w: activation(F.linear(x, w)), t.x, t.w).projections
    kinks_and_extremes = torch.tensor([-800, -30, -3, -1, 0, 1, 1.5, 3, 6, 20, 30, 800], dtype=torch.float64)
    z = torch.cat([kinks_and_extremes, torch.randn(20, dtype=torch.float64) * 3])[None].requires_grad_()
    expected = activation(z)

    argument = tile(z.detach())
    value = apply(projection.branches[0].formula, [argument])
    (slope,) = gradients(value, lift(1.0), [argument])
    values, slopes = evaluate(*build([store(value, z.dtype), store(slope, z.dtype)]))
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(slopes, torch.autograd.grad(expected.sum(), z)[0])


def test_a_block_links_its_tail_residual_and_next_norm(t):
    def two_blocks(t):
        h = t.x + F.linear(swiglu(rms(t.x, t.gain), t), t.v)
        return F.linear(rms(h, t.head_gain), t.w)

    matches = capture(two_blocks, t)
    first, second = matches.projections
    (residual,) = matches.residuals
    assert residual.layer.output is first.tail.output
    assert residual.residual is first.norm.input
    assert residual.next_norm is second.norm


def test_a_gain_that_comes_later_is_not_read_early():
    assert matches_of("residuals.before_a_norm_whose_gain_comes_later").residuals[0].next_norm is None


def test_a_hooked_result_is_not_hidden_in_a_tail(t):
    def hooked(t):
        hidden = swiglu(t.x, t)
        hidden.register_hook(lambda gradient: gradient * 2)
        return F.linear(hidden, t.v)

    matches = capture(hooked, t)
    # Older versions trace the hook as a reader of the result, and newer ones hook the result itself.
    tails = [projection.branches[0].tail for projection in matches.projections]
    assert (tails, reasons(matches)) in (([None], []), ([], ["gated:tensor-hook"]))


def test_disabling_gated_leaves_plain_branches():
    assert [type(branch) for branch in branches_of("maps.block_with_gated_disabled")] == [Plain, Plain]


def test_values_join_a_rotation_without_a_norm():
    assert [type(branch) for branch in branches_of("ropes.halves_with_rmsnorm_disabled")] == [Rope, Rope, Plain]


def test_constants_come_from_the_graph():
    assert matches_of("norms.called").projections[0].norm.operands.eps == 1e-2
    assert isinstance(
        example(matches_of("norms.product_and_division", dynamic=True).projections[0].norm.operands.eps), torch.SymFloat
    )
    assert matches_of("residuals.with_alpha_and_a_divisor").residuals[0].scale == -0.75
    norm = matches_of("norms.offset_gain_in_fp32").projections[0].norm
    assert (norm.operands.gain_offset, norm.operands.gain.op, norm.input.op) == (1.0, "placeholder", "placeholder")


@pytest.mark.parametrize(
    ("name", "pairing", "columns", "signs", "row_axes", "axes"),
    [
        ("halves", (4, 8, 8), range(8), "----++++", (0, 1), (0, 2, 1, 3)),
        ("halves_from_narrow_tables", (4, 8, 8), [0, 1, 2, 3] * 2, "++++----", (None, 0), (0, 1, 2, 3)),
        ("interleaved", (1, 8, 8), range(8), "-+-+-+-+", (None, 0), (0, 2, 1, 3)),
        ("complex_numbers", (1, 8, 8), [1, 1, 3, 3, 5, 5, 7, 7], "-+-+-+-+", (None, 0), (0, 1, 2, 3)),
        ("partial", (2, 4, 8), range(4), "--++", (None, 0), (0, 2, 1, 3)),
    ],
)
def test_a_rotation_is_described_by_its_result(name, pairing, columns, signs, row_axes, axes):
    rope = branches_of(f"ropes.{name}")[0]
    assert (rope.pairing, rope.results[0].axes) == (Pairing(*pairing), axes)
    assert (rope.cross.columns, rope.cross.row_axes) == (tuple(columns), row_axes)
    assert rope.cross.signs == tuple(int(f"{sign}1") for sign in signs)


def test_pieces_of_one_weight_cover_it():
    branches = branches_of("linears.queries_keys_and_values_in_one_weight")
    assert [branch.layer.linear.features for branch in branches] == [(0, 64), (64, 80), (80, 96)]


def test_a_loss_takes_only_the_readers_that_mean_the_same_scores():
    assert len(branches_of("losses.z_loss")[0].terms) == 2
    assert len(branches_of("losses.z_loss_at_another_temperature")[0].terms) == 1
    assert len(branches_of("losses.two_sets_of_labels")[0].terms) == 1


def test_the_logits_are_what_the_user_sees():
    (capped,) = branches_of("losses.soft_cap")
    assert capped.logits_formula and not capped.scores_formula
    (cooled,) = branches_of("losses.temperature_after_the_returned_logits")
    assert cooled.scores_formula and cooled.logits is cooled.layer.output
    assert branches_of("losses.shifted_and_summed")[0].selection == ((1, 0, -1),)


def test_a_decline_names_the_users_line_and_the_fact(t):
    def model(t):
        normed = F.layer_norm(t.x, (8,))
        return F.linear(normed.flip(0), t.w), normed.amax()

    (declined,) = capture(model, t).declined
    assert (declined.source.path, declined.source.text) == (__file__, "normed = F.layer_norm(t.x, (8,))")
    assert f"`flip` at test_matches.py:{declined.source.line + 1}" in declined.reason


def test_a_changing_multiplier_adds_no_guard(t):
    def model(x, scale):
        return x + F.linear(x, t.w) * scale, F.linear(x, t.u) / scale

    graphs = []

    def backend(module, _):
        graphs.append(find(module.graph, Memory(module.graph)))
        return module

    compiled = torch.compile(model, backend=backend, dynamic=True)
    compiled(t.x, 0.5)
    compiled(t.x, 0.25)
    assert [kinds(matches) for matches in graphs] == [["residual"]]


def test_a_tensor_subclass_is_declined(t):
    from torch.testing._internal.two_tensor import TwoTensor

    t.w = TwoTensor(t.cos, t.sin)
    matches = capture(lambda t: swiglu(t.x, t), t)
    assert (kinds(matches), reasons(matches)) == ([], ["gated:tensor-subclass"])


def test_the_work_grows_linearly_with_depth(t):
    def calls_made(depth):
        def model(x):
            for _ in range(depth):
                x = x + F.linear(swiglu(rms(x, t.gain), t), t.v)
            return x

        counts = []

        def backend(module, _):
            events = []
            sys.setprofile(lambda *_: events.append(None))
            try:
                matches = find(module.graph, Memory(module.graph))
            finally:
                sys.setprofile(None)
            assert len(matches.residuals) == depth
            counts.append(len(events))
            return module

        torch.compiler.reset()
        torch.compile(model, backend=backend, dynamic=False)(t.x)
        return counts[0]

    assert calls_made(32) < 8.5 * calls_made(4)


def test_every_code_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "patterns.md").read_text()
    names = [code.name for room in (graph_codes, codes) for code in vars(room).values() if isinstance(code, Code)]
    assert [name for name in names if f"`{name}`" not in page and name != "unknown-size"] == []
    assert len(set(names)) == len(names)

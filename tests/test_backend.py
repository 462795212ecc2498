"""``backend="coda"`` itself, with Inductor behind it."""

import itertools
import logging
import re

import pytest
import torch
import torch.nn.functional as F
from support import Traced, assert_same, batch, fused_in, llama_counts, step, tiny_llama
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from coda_inductor import cache_key, torch_private
from coda_inductor.epilogue.reference import rounded
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam.algebra import chunks


def activation(x, w):
    return F.silu(F.linear(x, w))


def operands():
    return torch.randn(4, 16), torch.randn(16, 16, requires_grad=True)


@pytest.fixture
def settings(monkeypatch):
    """What each graph is handed to Inductor with. The graph then runs as it is."""
    seen = []
    monkeypatch.setattr(
        torch_private, "compile_with_inductor", lambda m, _, given, name: seen.append(given) or m.forward
    )
    return seen


def test_a_llama_trains_and_comes_from_a_warm_cache(tmp_path):
    model = tiny_llama(num_hidden_layers=1)
    arguments, before = batch(model), config.get_config_copy()
    expected = step(model, **arguments)
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(model, backend="coda", fullgraph=True, options={"coda.dump": tmp_path})
        assert_same(step(model, call=compiled, **arguments), expected, 2e-5)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert fused_in(tmp_path) == [llama_counts(1)] * 2
    assert config.get_config_copy() == before


def test_another_installation_misses_the_cache(monkeypatch, tmp_path):
    def hits():
        torch.compiler.reset()
        counters.clear()
        torch.compile(activation, backend="coda")(*operands()).sum().backward()
        return counters["aot_autograd"]["autograd_cache_hit"]

    hits()
    assert hits() == 1
    monkeypatch.setattr(cache_key, "installation", lambda: str(tmp_path.stat()))
    assert hits() == 0


def test_options_are_in_the_cache_key(settings):
    for options in ({}, {"coda.disable": "rope"}, {"coda.kernels": "reference"}, {}):
        torch.compiler.reset()
        torch.compile(activation, backend="coda", options=options)(*operands())
    keys = [
        given["unsafe_marked_cacheable_functions"]["coda_inductor.reparam.rewrite.call.coda_region"]
        for given in settings
    ]
    assert len(set(keys)) == 3 and keys[0] == keys[3]


def test_modes_and_options_reach_inductor(settings):
    torch.compile(activation, backend="coda", mode="max-autotune-no-cudagraphs")(*operands())
    own = {"unsafe_marked_cacheable_functions": {"user.function": "1"}, "epilogue-fusion": False}
    torch.compile(activation, backend="coda", options=own | {"coda.kernels": "auto"})(*operands())
    assert settings[0]["max_autotune"] is True
    assert settings[1]["epilogue_fusion"] is False
    assert settings[1]["unsafe_marked_cacheable_functions"]["user.function"] == "1"
    with pytest.raises(BackendCompilerFailed, match="Unexpected optimization option"):
        torch.compile(activation, backend="coda", options={"no_such_option": 1})(*operands())


def test_a_forced_family_that_cannot_run_is_an_error():
    with pytest.raises(BackendCompilerFailed, match=r"KernelUnavailable: coda.kernels='cute' cannot run.*Hopper"):
        torch.compile(activation, backend="coda", options={"coda.kernels": "cute"})(*operands())


def unfusable(x, w):
    return F.linear(F.rms_norm(x, (4, 16)), w)


def warnings_of(caplog, *functions, kernels="reference"):
    for function in functions:
        torch.compile(function, backend="coda", options={"coda.kernels": kernels})(*operands())
    return [record.message for record in caplog.records if record.name.startswith("coda")]


def test_a_factory_follows_the_default_device(settings):
    compiled = torch.compile(lambda x: x + torch.arange(3), backend="coda", fullgraph=True)
    with torch.device("meta"):
        assert compiled(torch.ones(3)).is_meta


def test_a_model_on_the_meta_device_is_left_to_inductor(settings, caplog):
    with torch.device("meta"):
        assert torch.compile(activation, backend="coda")(*operands()).is_meta
    assert "no kernels for meta" in caplog.text


def test_one_warning_when_linear_layers_fuse_nothing(settings, caplog):
    (message,) = warnings_of(caplog, lambda x, w: x.sin() + w.sum(), unfusable, lambda x, w: F.linear(x, w))
    assert "coda fused nothing" in message and "norm-axis" in message


@pytest.mark.parametrize("order", [1, -1])
def test_no_warning_where_the_layers_fuse_in_another_graph(settings, caplog, order):
    first, second = (activation, F.linear)[::order]

    def model(x, w):
        x = first(x, w)
        torch._dynamo.graph_break()
        return second(x, w)

    assert warnings_of(caplog, model) == []
    assert len(settings) == 2


def test_another_model_that_is_refused_still_warns(settings, caplog):
    (message,) = warnings_of(caplog, activation, unfusable)
    assert "norm-axis" in message and "coda fused nothing" not in message


def test_the_cpu_is_said_once_to_be_for_checking(settings, caplog):
    (message,) = warnings_of(caplog, activation, lambda x, w: F.gelu(F.linear(x, w)), kernels="auto")
    assert "not for speed" in message


@pytest.mark.parametrize(
    ("device", "hip", "name"), [("cuda", "7.0", "ROCm"), ("xpu", None, "xpu"), ("mps", None, "mps")]
)
def test_other_devices_are_left_to_inductor(settings, caplog, monkeypatch, tmp_path, device, hip, name):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", hip)
        target = Target.on(torch.device(device), "auto")
    monkeypatch.setattr(Target, "on", lambda *_: target)
    monkeypatch.setenv("CODA_DUMP", str(tmp_path))
    (message,) = warnings_of(caplog, activation, lambda x, w: F.gelu(F.linear(x, w)), kernels="auto")
    assert name in message and "Inductor" in message
    assert (fused_in(tmp_path), settings) == ([{}, {}], [{}, {}])
    assert (tmp_path / "report.json").read_text().count('"kernel-device"') == 2


def test_a_checkpoint_that_dynamo_cannot_trace_is_reported(settings, caplog):
    calls = []

    def block(x, w):
        calls.append(None)
        return activation(x, w)

    def model(x, w):
        return checkpoint(block, activation(x, w), w, use_reentrant=False)

    with caplog.at_level(logging.WARNING, "coda_inductor"):
        torch.compile(model, backend="coda")(*operands())
    assert caplog.text.count("skip_fwd_side_effects_in_bwd_under_checkpoint = True") == 1


def test_inductor_keeps_the_references_rounding():
    x = 1 + torch.rand(64) / 64
    assert torch.equal(torch.compile(lambda x: rounded(x * 2, torch.bfloat16) - 2)(x), (x * 2).bfloat16().float() - 2)


class Counting(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        Counting.calls += 1

    def uuid(self):
        return None


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs the Triton kernels in the interpreter")
def test_inductor_runs_a_checkpointed_block_once_more_and_keeps_the_users_pass():
    def blocks(x, w):
        for _ in range(3):
            x = checkpoint(lambda x: x + F.linear(activation(x, w), w), x, use_reentrant=False)
        return x

    x, w = operands()
    compiled = torch.compile(
        blocks, backend="coda", options={"coda.kernels": "triton", "joint_custom_post_pass": Counting()}
    )
    found, (_, backward) = run_and_get_code(lambda: torch.autograd.grad(compiled(x[None], w).sum(), w)[0])
    assert_same({"w": found}, {"w": torch.autograd.grad(blocks(x[None], w).sum(), w)[0]}, 1e-5)
    assert Counting.calls
    assert len(re.findall(r"= coda_launch\(", backward)) == 3 * 5 - 1  # no gradient for the first input


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs the Triton kernels in the interpreter")
@pytest.mark.parametrize("disable", ["", "rows"])
def test_inductor_holds_one_chunk_at_a_time_and_copies_no_slice(monkeypatch, disable):
    def loss(x, gain, w, labels):
        return F.cross_entropy(F.linear(F.rms_norm(x, (16,), gain), w), labels)

    monkeypatch.setattr(chunks, "NARROWEST", 256)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((8, 16), (16,), (1000, 16))]
    labels = torch.randint(1000, (8,))
    options = {"coda.kernels": "triton", "coda.disable": disable, "fx_graph_cache": False}
    compiled = torch.compile(loss, backend="coda", options=options)
    found, (forward, backward) = run_and_get_code(lambda: torch.autograd.grad(compiled(*inputs, labels), inputs))
    assert_same(dict(enumerate(found)), dict(enumerate(torch.autograd.grad(loss(*inputs, labels), inputs))), 1e-5)

    plain = r"^ *coda_matmul_into\((\w+), \d+, reinterpret_tensor\((\w+),.* (\w+)\)$"
    skipping = r"^ *coda_launch_at\((\w+), -2, \d+, \[reinterpret_tensor\((\w+),.* reinterpret_tensor\((\w+),"
    writes = re.findall(plain if disable else skipping, backward, re.M)
    outs, pieces, rows = zip(*writes, strict=True)
    assert (len(writes), len(set(outs)), len(set(rows))) == (4, 1, 1)
    assert len(re.findall(r"empty_strided_cpu\(\(1000, 16\)", backward)) == 1
    assert not re.findall(r"empty_strided_cpu\(\(8, (?:256|1000)\)", forward + backward)
    for chunk, following in itertools.pairwise(pieces):
        assert backward.index(f"del {chunk}\n") < backward.index(f"{following} = ")


def test_the_pass_leaves_an_outer_checkpoint_undisturbed():
    x, w = operands()
    backend = Traced()
    found = torch.autograd.grad(
        checkpoint(torch.compile(activation, backend=backend), x, w, use_reentrant=False).sum(), w
    )
    assert backend.fused == {"activation": 1}
    assert_same({"w": found[0]}, {"w": torch.autograd.grad(activation(x, w).sum(), w)[0]}, 1e-5)

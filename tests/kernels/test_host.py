"""What spares the host time around a launch."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import Traced, assert_same, batch, dumping, fused_in, step, tiny_llama
from torch._inductor.utils import run_and_get_code

from coda_inductor import torch_private
from coda_inductor.lowering import op
from coda_inductor.lowering.choice import family
from tests.kernels import cases


def test_only_a_launch_with_known_layouts_and_aligned_addresses_is_repeated(monkeypatch):
    program, operands = cases.Case("residual", lambda d: cases.residual(d, 32, 16), 8).build("cpu")
    kernel, calls = op.Kernel(program, family("triton").plan(program, 8, 80)), []

    def launch(operands, outputs):
        calls.append(None)
        return calls.append

    def is_repeated(first):
        given = [first, *(x.clone() for x in operands[1:])]
        outputs = kernel(given)
        assert [x.shape for x in outputs] == [x.shape for x in kernel.allocate(given)]
        assert calls[-1] in (None, [x.data_ptr() for x in (*given, *outputs)])
        return calls[-1] is not None

    monkeypatch.setattr(op, "family", lambda name: SimpleNamespace(launcher=lambda program, plan: launch))
    a = operands[0]
    shifted, wider = a.new_empty(1 + a.numel())[1:].view(a.shape), a.new_empty(8, 24)[:, :16]
    order = [shifted, a, a.clone(), shifted, wider, wider, a[:4], a[:4], a]
    assert list(map(is_repeated, order)) == [False, False, True, False, False, True, False, True, True]
    assert kernel.launches == len(calls) == len(order)


def test_each_leg_is_launched_and_then_repeated_at_new_addresses(monkeypatch):
    pytest.importorskip("cutlass")
    program, operands = cases.Case("residual", lambda d: cases.residual(d, 32, 16), 8).build("cpu")
    cute, calls = family("cute"), []
    monkeypatch.setattr(cute.cache, "load", lambda placement: lambda *call: calls.append(call))
    monkeypatch.setattr(cute, "legs", lambda *sizes: {(8, 32, 16): 3}[sizes])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    monkeypatch.setattr(torch_private, "current_raw_stream", lambda _: 0)
    kernel = op.Kernel(program, cute.plan(program, 8, 90))
    for given in (operands, [x.clone() for x in operands]):
        calls.clear()
        addresses = [x.data_ptr() for x in (*given, *kernel(given))]
        assert [(sizes[:2], buffers[::2]) for sizes, buffers, _ in calls] == [((leg, 3), addresses) for leg in range(3)]
    assert [again is not None for _, again in kernel._seen.values()] == [True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="reads the code for the CPU")
def test_a_forward_copies_no_rotary_table_and_asserts_nothing_of_its_launches():
    model = tiny_llama(num_hidden_layers=2)
    inputs, compiled = batch(model, 2, 8), torch.compile(model, backend="coda", options={"coda.kernels": "triton"})
    found, (forward, _) = run_and_get_code(lambda: step(model, call=compiled, **inputs))
    assert_same(found, step(model, **inputs), 2e-5)
    launches = re.findall(r"= coda_launch\(\[(.*?)\], ", forward)
    tables = [set(re.findall(r"buf\d+", launches[i])) for i in (0, 4)]
    assert len(launches) == 9 and len(tables[0] & tables[1]) == 2
    assert "coda_after(" not in forward and "'torch.ops.coda.launch.default')" not in forward


def test_a_table_that_is_an_input_is_still_saved_as_a_copy(tmp_path):
    def rotated(x, weight, cos, sin):
        q = F.linear(x, weight).view(8, 2, 16)
        return q * cos[:, None] + torch.cat((-q[..., 8:], q[..., :8]), -1) * sin[:, None]

    x, weight = torch.randn(8, 16, requires_grad=True), torch.randn(32, 16, requires_grad=True)
    tables, upstream = [torch.randn(8, 16), torch.randn(8, 16)], torch.randn(8, 2, 16)
    expected = torch.autograd.grad(rotated(x, weight, *tables), (x, weight), upstream)
    found = torch.compile(rotated, **dumping(tmp_path))(x, weight, *tables)
    for table in tables:
        table.fill_(7)
    torch.testing.assert_close(torch.autograd.grad(found, (x, weight), upstream), expected)
    assert fused_in(tmp_path) == [{"rope": 1}] and all((table == 7).all() for table in tables)


@pytest.mark.parametrize(("vocabulary", "passes"), [(20000, 1), (20003, 2)])
def test_a_few_rows_take_a_large_vocabulary_whole_but_for_its_odd_columns(vocabulary, passes, monkeypatch):
    monkeypatch.undo()
    model, backend = tiny_llama(num_hidden_layers=1, vocab_size=vocabulary), Traced()
    inputs = batch(model, 2, 8)
    inputs["labels"][0, 1] = vocabulary - 1
    assert_same(step(model, call=torch.compile(model, backend=backend), **inputs), step(model, **inputs), 2e-5)
    (head,) = (record for record in backend.results[0].regions[""] if record.region == "LossHead")
    slopes = [x for x in head.backward if any(each.name == "exp" for each in x.program.parts[0].ops)]
    assert len(slopes) == passes

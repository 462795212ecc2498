"""Each peephole beside its near misses, on the ATen graph that Inductor would hand it."""

import os

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx.experimental.proxy_tensor import make_fx

from coda_inductor.epilogue import reference
from coda_inductor.epilogue.language import column, gemm, per_sample, row, row_sum, store
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.choice import Target
from coda_inductor.lowering.peepholes import partials
from coda_inductor.lowering.peepholes.apply import apply
from coda_inductor.lowering.run import run
from coda_inductor.options import Options
from coda_inductor.transform import transform

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
F, TRITON = torch.nn.functional, Target("triton", None)


def editing(graphs, options=Options("triton"), decomposed=True):  # noqa: B008 (it is frozen)
    """A backend that puts each edited graph into `graphs`."""

    def compiler(module, _):
        remove_noop_ops(module.graph)
        apply(module.graph)
        module.graph.lint()
        module.recompile()
        graphs.append(module.graph)
        return make_boxed_func(module.forward)

    def backend(module, examples):
        transform(module, options)
        settings = {
            "decompositions": select_decomp_table() if decomposed else {},
            "keep_inference_input_mutations": True,
        }
        return aot_autograd(fw_compiler=compiler, **settings)(module, examples)

    return backend


def edited(function, *inputs):
    """The launches that remain, once the results and every write have been found equal to eager's."""
    graphs, copies = [], [x.clone() for x in inputs]
    with torch.no_grad():
        found = torch.compile(function, backend=editing(graphs), fullgraph=True)(*inputs)
        torch.testing.assert_close((found, inputs), (function(*copies), tuple(copies)), rtol=1e-4, atol=1e-4)
    returned = found if isinstance(found, tuple) else (found,)
    assert not any(x.untyped_storage() is y.untyped_storage() for x in returned for y in inputs)
    return [node for node in graphs[0].nodes if getattr(node.target, "namespace", "") == "coda"]


def test_a_gradient_that_is_some_columns_of_another_is_read_in_place():
    def joined(x, gain, first, second):
        normed = F.rms_norm(x, (32,), gain)
        return torch.cat([F.gelu(F.linear(normed, first)), x + F.linear(x.sin(), second)], 1)

    operands = [torch.randn(shape, requires_grad=True) for shape in ((300, 32), (32,), (48, 32), (32, 32))]
    graphs, upstream = [], torch.randn(300, 80)
    upstream[:128, :48], upstream[128:256, 48:] = 0, 0
    found = torch.compile(joined, backend=editing(graphs), fullgraph=True)(*operands)
    gradients = (torch.autograd.grad(y, operands, upstream) for y in (found, joined(*operands)))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)
    searches = graphs[1].find_nodes(op="call_function", target=torch.ops.coda.nonzero_blocks.default)
    assert [node.args[0][0].meta["val"].stride() for node in searches] == [(80, 1)] * 2


def write(y, cache, at):
    return cache.index_copy_(2, at, y.view(2, 1, 2, 16).transpose(1, 2))


WRITES = {
    "heads first": (True, lambda y, c, at: write(y, c, at).sum(2)),
    "slots first": (True, lambda y, c, at: c.index_copy_(1, at, y.view(2, 1, 2, 16)).sum(1)),
    "from the end": (True, lambda y, c, at: c.__setitem__((slice(None), at), y.view(2, 1, 2, 16)) or c.sum(1)),
    "rows and heads swapped": (False, lambda y, c, at: write(y.view(2, 2, 16).transpose(0, 1).contiguous(), c, at) + 0),
    "heads and rows swapped": (False, lambda y, c, at: c.index_copy_(2, at, y.view(2, 2, 1, 16).transpose(0, 1)) + 0),
    "along the batch": (False, lambda y, c, at: c.index_copy_(0, at, y.view(1, 2, 2, 16)).sum(0)),
    "added": (False, lambda y, c, at: c.index_add_(1, at, y.view(2, 1, 2, 16)).sum(1)),
    "old value read": (False, lambda y, c, at: c.sum(2) + write(y, c, at).sum(2)),
    "second reader": (False, lambda y, c, at: (write(y, c, at).sum(2), y * 2)),
    "written twice": (False, lambda y, c, at: write(y, c, at).mul_(2).sum(2)),
    "copy returned": (False, lambda y, c, at: write(y, c, at).clone()),
    "not in place": (False, lambda y, c, at: c.index_copy(1, at, y.view(2, 1, 2, 16)).sum(1)),
}


def decode_step(tail):
    return lambda x, weight, cache, at: tail(F.linear(F.rms_norm(x, (32,)), weight), cache, at)


def operands(position=1):
    return torch.randn(2, 1, 32), torch.randn(32, 32), torch.randn(2, 2, 2, 16), torch.tensor([position])


@pytest.mark.parametrize("name", WRITES)
def test_only_a_plain_write_to_one_slot_moves_into_the_launch(name):
    moves, tail = WRITES[name]
    (launch,) = edited(decode_step(tail), *operands(-2 if name == "from the end" else 1))
    assert (launch.target is torch.ops.coda.launch_into.default) == moves


def test_a_position_past_the_last_slot_is_an_error():
    with pytest.raises(Exception, match="index out of bounds"):
        edited(decode_step(WRITES["heads first"][1]), *operands(2))


def test_a_norms_statistic_is_finished_by_the_launch_that_reads_it():
    def block(x, h, first, second):
        return F.linear(F.rms_norm(h + F.linear(x, first), (96,), eps=0.3), second)

    _, launch = edited(block, torch.randn(3, 32), torch.randn(3, 96), torch.randn(96, 32), torch.randn(40, 96))
    program = Program.loads(launch.args[1])
    assert [(x.role, x.width) for x in program.operands] == [("a", 96), ("b", 96), ("partials", 3)]
    a, b, partials = tensors = [torch.randn(3, 96), torch.randn(40, 96), torch.rand(3, 3)]
    expected = a @ b.T * torch.rsqrt(partials.sum(0) / 96 + 0.3)[:, None]
    torch.testing.assert_close(reference.evaluate(program, tensors), [expected])


@pytest.mark.parametrize("shifted", [False, True])
def test_a_gradient_that_a_launch_has_stored_is_not_searched_again(shifted):
    def blocks(h, *weights):
        for first, second in zip(weights[::2], weights[1::2], strict=True):
            h = h + F.linear(F.gelu(F.linear(F.rms_norm(h, (16,)), first)), second)
            h = h.roll(128, 0) if shifted else h
        return h[:100].square().sum()

    inputs = [torch.randn(size, 16).div_(4).requires_grad_() for size in (384, 16, 16, 16, 16)]
    graphs = []
    found = torch.autograd.grad(torch.compile(blocks, backend=editing(graphs), fullgraph=True)(*inputs), inputs)
    torch.testing.assert_close(found, torch.autograd.grad(blocks(*inputs), inputs), rtol=1e-4, atol=1e-4)
    assert len(graphs[1].find_nodes(op="call_function", target=torch.ops.coda.nonzero_blocks.default)) == 1 + shifted


def test_a_biass_gradient_is_summed_by_the_pass_that_applies_the_dropout():
    def block(x, weight, bias):
        return x + F.dropout(F.linear(x, weight, bias), 0.25)

    inputs, graphs = [torch.randn(shape, requires_grad=True) for shape in ((150, 32), (32, 32), (32,))], []
    compiled = torch.compile(block, backend=editing(graphs, decomposed=False), fullgraph=True)
    found, expected = (
        torch.manual_seed(1) and torch.autograd.grad(call(*inputs).square().sum(), inputs) for call in (compiled, block)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
    launches = graphs[1].find_nodes(op="call_function", target=torch.ops.coda.launch.default)
    passes = [program for node in launches if not (program := Program.loads(node.args[1])).a]
    assert [[output.sink for output in program.outputs] for program in passes] == [["store", "column_sum"]]


def test_returned_sums_are_finished_together():
    def blocks(h, *parameters):
        for gain, shift, first, bias, second in zip(*[iter(parameters)] * 5, strict=True):
            h = h + F.linear(F.gelu(F.linear(F.layer_norm(h, (16,), gain, shift), first, bias)), second.t())
        return (h * parameters[0]).square().sum()

    shapes = [(1100, 16), *[(16,), (16,), (48, 16), (48,), (48, 16)] * 2]
    inputs, graphs = [torch.randn(shape).div_(4).requires_grad_() for shape in shapes], []
    found = torch.autograd.grad(torch.compile(blocks, backend=editing(graphs), fullgraph=True)(*inputs), inputs)
    torch.testing.assert_close(found, torch.autograd.grad(blocks(*inputs), inputs), rtol=1e-4, atol=1e-3)
    (call,) = graphs[1].find_nodes(op="call_function", target=torch.ops.coda.sums.default)
    # The first gain has another reader, so its sum is only an addend.
    assert sorted(x.meta["val"].dim() for x in call.args[0]) == [2] * 5 + [3] * 4


def test_a_lookup_behind_an_absorbed_vector_keeps_its_matrix():
    def function(x, weight, gates, bias):
        [(y, squares)] = run(TRITON, [store(z := gemm((x, weight)), x.dtype), row_sum(z * z)])
        scaled = gemm((y, weight)) * row(squares.rsqrt()) * per_sample(gates) + column(bias)
        return run(TRITON, [store(scaled, x.dtype)])[0][0]

    operands = [torch.randn(shape) for shape in ((4, 16), (16, 16), (2, 16), (16,))]
    module = make_fx(function, tracing_mode="fake")(*operands)
    assert partials.absorb_all(module.graph) == 1
    module.recompile()
    torch.testing.assert_close(module(*operands), function(*operands))

"""An embedding's gradient is summed in a buffer as tall as the batch."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from support import assert_same, batch, step, tiny_llama
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code

from coda_inductor.lowering.peepholes import scatters

HEIGHT = 64


@pytest.fixture(autouse=True)
def small_tables_count(monkeypatch):
    monkeypatch.setattr(scatters, "SMALLEST", HEIGHT * 8)


def gradient(function, ids, dtype=torch.bfloat16, dynamic=False):
    """Checks the table's gradient against fp64, and gives the height of the buffer in which its rows were summed."""
    heights = []

    def compiler(module, _):
        scatters.compact(module.graph)
        module.graph.lint()
        module.recompile()
        sums = (node for node in module.graph.nodes if "index_put" in str(node.target) and len(node.args) == 4)
        heights.extend(int(node.meta["val"].shape[0]) for node in sums)
        return make_boxed_func(module.forward)

    table = torch.randn(HEIGHT, 8).to(dtype).requires_grad_()
    backend = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    found = torch.compile(function, backend=backend, dynamic=dynamic)(table, ids)
    upstream, exact = torch.randn_like(found), table.detach().double().requires_grad_()
    (got,) = torch.autograd.grad(found, table, upstream)
    (want,) = torch.autograd.grad(function(exact, ids), exact, upstream.double())
    assert (got.dtype, got.stride()) == (dtype, table.stride())
    assert (got - want).norm() <= torch.finfo(dtype).eps * want.norm()
    assert torch.equal(got == 0, want == 0)
    return heights


def untied(table, ids):
    return F.embedding(ids, table, padding_idx=1)


def tied(table, ids):
    return torch.cat([F.embedding(ids, table).flatten(0, -2), table * 2])


def repeating(*shape, dtype=torch.int64):
    return torch.randint(5, shape, dtype=dtype)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "dtype"), [(untied, torch.bfloat16), (tied, torch.bfloat16), (tied, torch.float32)]
)
def test_repeated_tokens_add_up(function, dtype, dynamic):
    assert gradient(function, repeating(3, 7), dtype, dynamic) == [21]


def test_ids_may_be_narrow_and_strided():
    assert gradient(tied, repeating(7, 3, dtype=torch.int32).t()) == [21]


def test_two_lookups_in_one_table():
    assert gradient(lambda table, ids: untied(table, ids) + untied(table, 6 - ids), repeating(3, 7)) == [21, 21]


def test_what_would_gain_nothing_is_left(monkeypatch):
    assert gradient(untied, repeating(3, 11)) == [HEIGHT]
    assert gradient(untied, repeating(3, 7), torch.float32) == [HEIGHT]
    monkeypatch.setattr(scatters, "SMALLEST", HEIGHT * 8 + 1)
    assert gradient(untied, repeating(3, 7)) == [HEIGHT]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_adds_into_the_heads_gradient_in_place(device, caplog):
    caplog.set_level("INFO", "coda_inductor")
    model = tiny_llama(num_hidden_layers=0, vocab_size=9000, tie_word_embeddings=True).to(device)
    inputs = batch(model, 4, 100)
    inputs["input_ids"] %= 7
    compiled = torch.compile(model, backend="coda", options={"coda.kernels": "reference", "fx_graph_cache": False})
    found, (*_, backward) = run_and_get_code(lambda: step(model, call=compiled, **inputs))
    assert_same(found, step(model, **inputs), 2e-5)
    assert backward.count("((9000, 32), (32, 1), torch.float32)") == 1
    assert "'table gradients summed in a small buffer': 1" in caplog.text


def test_a_narrow_lookup_does_not_round_a_wide_addend():
    def function(table, ids):
        return torch.cat([table.bfloat16()[ids].float() * 0, table * 2])

    assert gradient(function, torch.arange(21), torch.float32) == [21]

"""A constant mask's structure is found without making the mask."""

import pytest
import torch
from mask_cases import Rewriter
from support import Traced, batch, tiny_llama
from torch.profiler import ProfilerActivity, profile

from coda_inductor.attention import constants, origin
from coda_inductor.attention.inserted import attend_unmasked
from coda_inductor.attention.structure import spans
from coda_inductor.graph.memory import Memory

N = 40


def queries():
    return torch.arange(N)[:, None]


def documents():
    return torch.arange(N)[None] // torch.arange(1, 3)[:, None] // 7


FOUND = {
    "compared": lambda: queries() >= torch.arange(N),
    "mirrored": lambda: (torch.arange(N) < queries() + 3)[None, None].expand(2, 1, N, N),
    "window": lambda: (queries() - torch.arange(N) >= 0) & (queries() - torch.arange(N) < 9),
    "triangle": lambda: torch.ones(N, N).tril().bool().view(1, 1, N, N),
    "band": lambda: torch.triu(torch.ones(N, N, dtype=torch.bool).tril(2), diagonal=-5),
    "inverted": lambda: ~torch.ones(N, N, dtype=torch.bool).triu(1),
    "inverted from the left": lambda: ~(queries() > torch.arange(N) + 4),
    "documents": lambda: (documents()[:, :, None] == documents()[:, None]).unsqueeze(1),
    "causal, in a batch": lambda: FOUND["compared"]() & FOUND["documents"](),
    "some keys and queries": lambda: (queries() >= torch.arange(N)) & (torch.arange(N) < 30) & (queries() > 2),
    "everything": lambda: torch.ones(2, 1, N, N, dtype=torch.bool).contiguous(),
}
NOT_FOUND = {
    "holes": lambda: (queries() >= torch.arange(N)) & (torch.arange(N) != 3),
    "holes, in a batch": lambda: NOT_FOUND["holes"]() & FOUND["documents"](),
    "unsorted": lambda: queries() >= torch.arange(N) % 7,
    "inverted window": lambda: ~torch.ones(N, N, dtype=torch.bool).tril().triu(-3),
    "transposed": lambda: (queries() >= torch.arange(N)).transpose(0, 1),
    "flattened": lambda: torch.ones(N, N, dtype=torch.bool).view(-1).view(N, N).tril(),
}


@pytest.mark.parametrize("name", FOUND | NOT_FOUND)
def test_spans_are_the_masks_own_or_are_not_found(name, monkeypatch):
    monkeypatch.setattr(constants, "LARGEST", N * N if name.endswith("in a batch") else 4 * N)
    recipes = []

    def backend(module, _):
        recipes.append(origin.recipe([module.graph.output_node().all_input_nodes[0]], Memory(module.graph)))
        return module

    mask = torch.compile((FOUND | NOT_FOUND)[name], backend=backend, fullgraph=True)()
    if name in FOUND:
        assert torch.equal(constants.spans_of(*recipes), spans(constants._as_rows(mask)))
    else:
        assert constants.route(*recipes, N, N) is None


def test_a_mask_that_is_not_found_is_classified_when_it_runs(monkeypatch):
    def layer(q):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, (queries() <= torch.arange(N)).transpose(0, 1))

    monkeypatch.setattr(constants, "LARGEST", 4 * N)
    backend, q = Rewriter(), torch.randn(1, 2, N, 8)
    torch.testing.assert_close(torch.compile(layer, backend=backend)(q), layer(q))
    assert backend.served() == {"causal": 1}


@pytest.mark.parametrize("length", [2048, 2**18])
def test_a_llamas_mask_is_settled_in_little_memory(length):
    class Halt(Exception):
        pass

    class Stopping(Traced):
        def _compile(self, module, inputs):
            self.targets = [node.target for node in module.graph.nodes]
            return halt

    def halt(*_):
        raise Halt

    model, backend = tiny_llama(num_hidden_layers=1), Stopping()
    arguments = batch(model, 4, length)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as found, pytest.raises(Halt):
        torch.compile(model, backend=backend, fullgraph=True)(**arguments)
    assert attend_unmasked in backend.targets
    assert 4 * length < max(event.self_cpu_memory_usage for event in found.events()) < 2**26

"""Whatever `patterns` matches is rewritten. Fused or declined, a case gives eager's outputs and gradients."""

from collections import Counter

import pytest
import torch
from patterns.cases import CASES
from support import Rewritten, Traced, assert_same, step, sweep

MATCHED = [name for name, case in CASES.items() if case.matched]


class Holder(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.tensors = case.tensors()
        self.function = case.function

    def forward(self):
        return self.function(self.tensors)

    def named_parameters(self, *_, **__):
        return [(name, x) for name, x in vars(self.tensors).items() if getattr(x, "requires_grad", False)]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", sweep([Rewritten, Traced], quick=[Rewritten]))
def test_spelling(name, kind):
    assert_equals_eager(CASES[name], kind, dynamic=False)


@pytest.mark.parametrize("name", MATCHED[::6])
def test_spelling_at_any_size(name):
    assert_equals_eager(CASES[name], Traced, dynamic=True)


def assert_equals_eager(case, kind, dynamic):
    model, backend = Holder(case), kind(disable=case.disabled)
    compiled = torch.compile(case.function, backend=backend, dynamic=dynamic, fullgraph=True)
    found, expected = step(model, call=lambda: compiled(model.tensors)), step(model)
    assert backend.fused == Counter(case.matched), backend.declined
    assert sorted(map(":".join, backend.declined)) == case.declined
    assert_same(found, expected, 1e-12 if case.dtype == torch.float64 else 3e-2)


def test_a_piece_of_a_symbolic_width_is_viewed_as_heads():
    """Only a guard knows that the piece and its view have as many elements."""

    def rotated(x, weight, cos, sin):
        q, k, v = (z.unflatten(-1, (2, 8)) for z in (x @ weight).chunk(3, -1))
        return *(z * cos + torch.cat((-z[..., 4:], z[..., :4]), -1) * sin for z in (q, k)), v.cumsum(1)

    operands = [torch.randn(shape).double() for shape in ((3, 5, 7), (7, 48), (5, 1, 8), (5, 1, 8))]
    found = torch.compile(rotated, backend=(backend := Traced()), dynamic=True, fullgraph=True)(*operands)
    assert (backend.fused, backend.declined) == ({"rope": 1}, [])
    torch.testing.assert_close(found, rotated(*operands), rtol=0, atol=1e-12)


def test_a_gain_of_a_symbolic_width_stays_with_its_norm():
    """Only a guard knows that it is as wide as half a head."""

    def rotated(x, weight, cos, sin, gain):
        found = []
        for q, gate in [z.unflatten(-1, (8, 16)).chunk(2, -1) for z in (x @ weight.t()).chunk(2, -1)]:
            q = (gain * (q * torch.rsqrt(q.pow(2).mean(-1, keepdim=True) + 0.01))).transpose(1, 2)
            found += [q * cos + torch.cat((-q[..., 4:], q[..., :4]), -1) * sin, gate.cumsum(-1)]
        return found

    operands = [torch.randn(shape).double() for shape in ((2, 5, 7), (256, 7), (5, 8), (5, 8), (8,))]
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        found = torch.compile(rotated, backend=(backend := Traced()), dynamic=True, fullgraph=True)(*operands)
    assert (backend.fused, backend.declined) == ({"rope": 1}, [])
    torch.testing.assert_close(found, rotated(*operands), rtol=0, atol=1e-12)

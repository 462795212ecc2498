"""Functions that a careless spelling makes inexact near zero."""

import pytest
import torch
import torch.nn.functional as F
from support import Traced


@pytest.mark.parametrize("kernels", ["reference", "triton"])
@pytest.mark.parametrize("function", [F.elu, F.selu, torch.expm1])
def test_an_exponential_less_one_keeps_its_digits(function, kernels):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, w = -torch.logspace(-12, 1, 256, device=device).view(16, 16), torch.eye(16, device=device)
    backend = Traced(kernels=kernels)
    found = torch.compile(lambda x, w: function(F.linear(x, w)), backend=backend)(x, w)
    torch.testing.assert_close(found, function(x), rtol=1e-6, atol=0)
    assert backend.fused == {"activation": 1}

"""The kernel that finishes several sums."""

import pytest
import torch

from coda_inductor.lowering import op
from coda_inductor.lowering.plan import MOST_SUMS

SHAPES = [(17, 48), (2, 48, 80), (0, 16), (1, 16), (300, 80), (16, 2064), (128, 32), (5, 16)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "count"), [("bfloat16", MOST_SUMS), ("float32", 5), ("float16", 2)])
def test_each_sum_is_rounded_once(device, dtype, count):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    partials = [torch.randint(-99, 99, shape, device=device) / 8 for shape in (SHAPES * 2)[:count]]
    partials[0][3, 5] = torch.nan
    expected = [x.sum(0).to(getattr(torch, dtype)) for x in partials]
    torch.testing.assert_close(op.sums(partials, dtype), expected, rtol=0, atol=0, equal_nan=True)

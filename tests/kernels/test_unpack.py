"""The kernel that unpacks 4-bit weights."""

import pytest
import torch

from coda_inductor.lowering import plain_ops
from tests.kernels.test_skipping import DEVICE, ON_DEVICE

functional = pytest.importorskip("bitsandbytes.functional")
pytestmark = ON_DEVICE


@pytest.mark.parametrize(
    ("kind", "double", "block", "dtype", "storage"),
    [
        ("nf4", True, 64, torch.bfloat16, torch.uint8),
        ("fp4", True, 128, torch.float32, torch.bfloat16),
        ("nf4", False, 64, torch.float16, torch.uint8),
    ],
)
def test_it_gives_the_bits_of_bitsandbytes(kind, double, block, dtype, storage):
    weight = (torch.randn(261, 136, device=DEVICE) * torch.rand(261, 1, device=DEVICE)).to(dtype)
    settings = {"blocksize": block, "compress_statistics": double, "quant_type": kind, "quant_storage": storage}
    packed, state = functional.quantize_4bit(weight, **settings)
    nested = [state.absmax, state.state2.code, state.offset] if double else []
    scales = state.state2.absmax if double else state.absmax
    found = plain_ops.unpack(packed, weight.shape, scales, block, kind, nested, dtype)
    assert torch.equal(found, functional.dequantize_4bit(packed, state))
    assert (found - weight).norm() < 0.2 * weight.norm()

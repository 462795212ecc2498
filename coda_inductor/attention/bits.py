"""A dense mask as one bit for each score, which is all that the backward keeps of it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def row_bytes(keys: int) -> int:
    return (keys + 7) // 8


def _weights(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def pack(mask: Tensor, into: Tensor) -> None:
    """Write the boolean [batch, queries, keys] `mask` into the flat uint8 tensor `into`."""
    octets = F.pad(mask, (0, -mask.shape[-1] % 8)).reshape(-1, 8)
    torch.sum(octets * _weights(mask.device), -1, dtype=torch.uint8, out=into)


def bias(bits: Tensor, keys: int, dtype: torch.dtype, hidden: float) -> Tensor:
    """The additive [batch, 1, queries, keys] mask for [batch, queries, bytes] `bits`. Its rows are 16-byte aligned."""
    octet = torch.arange(256, device=bits.device)[:, None]
    table = torch.zeros(256, 8, dtype=dtype, device=bits.device)
    table.masked_fill_((octet & _weights(bits.device)) == 0, hidden)
    return table[bits.long()].flatten(2)[:, None, :, :keys]

"""Lists of live blocks, in PyTorch.

A list is an int32 vector: how many blocks are live, those in rising order, and then the dead ones in falling order. It
stays on the device, so a launch that skips needs no sync.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_inductor.epilogue.program import BLOCK


def count(size: int) -> int:
    """The blocks that cover `size` positions."""
    return (size + BLOCK - 1) // BLOCK


def nonzero(tensors: Sequence[Tensor]) -> Tensor:
    """The list of the blocks of rows in which any of `tensors` holds anything but zero."""
    rows = torch.stack([x.any(1) if x.dim() == 2 else x.bool() for x in tensors]).any(0)
    live = F.pad(rows, (0, -len(rows) % BLOCK)).view(-1, BLOCK).any(1)
    return torch.cat((live.sum()[None], live.nonzero()[:, 0], (~live).nonzero()[:, 0].flip(0))).int()


def positions(blocks: Tensor, size: int) -> Tensor:
    """Those in the live blocks, among `size`."""
    live = blocks[1 : 1 + int(blocks[0])].long()
    found = (live[:, None] * BLOCK + torch.arange(BLOCK, device=blocks.device)).flatten()
    return found[found < size]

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
    return listed(F.pad(rows, (0, -len(rows) % BLOCK)).view(-1, BLOCK).any(1))


def listed(live: Tensor) -> Tensor:
    """The list for a truth value of each block."""
    block, before = torch.arange(live.shape[0], device=live.device), live.cumsum(0) - live.long()
    place = torch.where(live, before, live.shape[0] - 1 - (block - before))
    return torch.cat((live.sum()[None], torch.zeros_like(block).scatter(0, place, block))).int()


def everything(size: int, device: torch.device) -> Tensor:
    """All blocks, as a list. Through `listed`, a graph would compile again where one block turns into two."""
    places = torch.arange(-1, count(size), device=device, dtype=torch.int32)
    return places.where(places >= 0, count(size))


def positions(blocks: Tensor, size: int) -> Tensor:
    """Those in the live blocks, among `size`."""
    live = blocks[1 : 1 + int(blocks[0])].long()
    found = (live[:, None] * BLOCK + torch.arange(BLOCK, device=blocks.device)).flatten()
    return found[found < size]

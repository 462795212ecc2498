"""Which positions a batch needs, by its masks of self-attention, and those masks over these alone. All on the host."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_inductor.attention.structure import Route, Structure, recover

FEWEST = 2
"""PyTorch treats a size of zero or one apart, so fewer live rows than this are computed with all the others."""
_WORTH_SHARE, _WORTH_ROWS = 0.25, 128

log = logging.getLogger(__name__)
advised: list[bool] = []


class Compacted(NamedTuple):
    structure: Structure
    spans: Tensor
    """[3, 1, live positions]"""


def real(measured: Tensor, batch: int, length: int) -> Tensor | None:
    """The positions that see themselves, if no query sees any other. None too if the mask has holes or a real bias."""
    if len(measured) > 3 and (measured[3].any() or measured[5:].any()):
        return None
    first, last, count = measured[:3].expand(3, batch, length).long()
    position = torch.arange(length, device=first.device)
    own = (first <= position) & (position <= last)
    before = F.pad(own.cumsum(1), (1, 0))
    seen = before.gather(1, last + 1) - before.gather(1, first)
    return own if ((count == 0) | ((seen == count) & (last - first + 1 == count))).all() else None


def needed(masks: Sequence[Tensor], read: Tensor, keyless_read: Sequence[bool]) -> Tensor | None:
    """The real positions, each one before a real one, and those that are `read`. None where all may matter.

    Under a mask that is `keyless_read`, a query with no key reads all of its row's values.
    """
    batch, length = read.shape
    live = read.clone()
    for measured in masks:
        if (own := real(measured, batch, length)) is None:
            return None
        live |= own
        live[:, :-1] |= own[:, 1:]
    reads_all = (flag and ((x[2] == 0) & live).any() for x, flag in zip(masks, keyless_read, strict=True))
    return None if any(reads_all) else live


def compacted(masks: Sequence[Tensor], live: Tensor) -> list[Compacted] | None:
    """Each mask over the `live` positions as one row. None if that gains nothing, or leaves one with no structure."""
    (batch, length), index = live.shape, live.flatten().nonzero()[:, 0]
    if not FEWEST <= len(index) < batch * length:
        return None
    place, start, found = live.flatten().cumsum(0) - 1, index // length * length, []
    for measured in masks:
        first, _, count = measured[:3].expand(3, batch, length).flatten(1)[:, index]
        first = place[start + first.clamp_max(length - 1)].where(count > 0, len(index))
        spans = torch.stack((first, (first + count - 1).where(count > 0, -1), count)).int()[:, None]
        found.append(Compacted(recover(spans, 1, len(index), len(index)), spans))
    return None if any(each.structure.header.route is Route.DENSE for each in found) else found


def advise(measured: Tensor, batch: int, length: int) -> None:
    """Says once what skipping the padding would save."""
    position = torch.arange(length, device=measured.device)
    padded = int(((position < measured[0]) | (position > measured[1])).expand(batch, length).sum())
    if padded >= max(_WORTH_ROWS, _WORTH_SHARE * batch * length):
        advised.append(True)
        log.warning(
            "%.0f%% of this batch is padding. If nothing reads the outputs at padded positions, coda.padding='skip' "
            "(or CODA_PADDING=skip) saves up to that share of the forward's time and of the saved activations.",
            100 * padded / (batch * length),
        )

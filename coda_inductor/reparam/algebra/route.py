"""Where each token's choices lie among the experts' rows. It is made on the device, with no sync and no atomic sum.

Each expert's rows are whole blocks, and so a segment. A last block is filled up with copies of the expert's last row,
whose weight is zero: they are finite wherever that row is, so nothing needs a mask.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_inductor.epilogue import blocks
from coda_inductor.epilogue.language import Expr, Result, sample_sum
from coda_inductor.epilogue.program import BLOCK
from coda_inductor.operands import Routing, precise, total
from coda_inductor.reparam.runtime.runner import Runner, Segments


class Route(NamedTuple):
    choice: Tensor
    """For each row: its position among the tokens' choices."""
    real: Tensor
    """For each row: whether it is no copy."""
    place: Tensor
    """``[tokens, choices]``: the row, or -1 for none."""
    expert: Tensor
    live: Tensor
    """Both for each block."""
    edges: Tensor
    """Each expert's first block, and the end of the last one's."""

    @staticmethod
    def of(routing: Routing, tokens: int, experts: int) -> Route:
        count = tokens * routing.per_token
        device = (routing.ends if routing.chosen is None else routing.chosen).device
        rank = order = torch.arange(count, device=device)
        if routing.chosen is None:
            chosen = ordered = torch.searchsorted(routing.ends.long().contiguous(), order, right=True).int()
        else:
            chosen = routing.chosen.reshape(-1).clamp(-1, experts).int()
            ordered, order = chosen.sort(stable=True)
            rank = torch.zeros_like(order).scatter(0, order, rank)
        starts = torch.searchsorted(ordered, torch.arange(experts + 1, device=device, dtype=torch.int32))
        sizes = starts[1:] - starts[:-1]
        stops = ((sizes + BLOCK - 1) // BLOCK).cumsum(0)
        edges = F.pad(stops, (1, 0))

        most = (count + (BLOCK - 1) * experts) // BLOCK
        block = torch.arange(min(most, count) if isinstance(count, int) else most, device=device)
        expert = torch.searchsorted(stops, block, right=True).clamp_max(experts - 1)
        within = ((block - edges[expert]) * BLOCK)[:, None] + torch.arange(BLOCK, device=device)
        size = sizes[expert][:, None]
        position = (starts[expert][:, None] + within.minimum(size - 1)).clamp_min(0)

        own = chosen.clamp(0, experts - 1).long()
        place = torch.where(own == chosen, edges[own] * BLOCK + rank - starts[own], -1).view(tokens, routing.per_token)
        return Route(order[position.flatten()], (within < size).flatten(), place, expert, block < edges[-1], edges)

    @property
    def token(self) -> Tensor:
        return self.choice // self.place.shape[1]

    def only(self, tokens: Tensor) -> Route:
        """Without the blocks that hold none of these `tokens`."""
        live = self.live & tokens[self.token].view(-1, BLOCK).any(1)
        return self._replace(place=self.place.where(tokens[:, None], -1), live=live)

    def runner(self, runner: Runner) -> Runner:
        listed = blocks.listed(self.live)
        edges = F.pad(self.live.cumsum(0), (1, 0))[self.edges]
        # Inductor cannot slice a vector whose length depends on data.
        in_order = listed[torch.arange(self.live.shape[0], device=listed.device) + 1]
        return Runner(runner.target, listed, Segments(self.expert[in_order].int(), edges.int()))

    def row_weights(self, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        """As an epilogue on matrices of `dtype` reads them."""
        dtype = torch.promote_types(dtype, torch.float32)
        return self.real.to(dtype) if weights is None else weights.flatten()[self.choice].to(dtype).where(self.real, 0)

    def of_choices(self, vector: Tensor) -> Tensor:
        """From a value for each row."""
        return vector[self.place.clamp_min(0)].where(self.place >= 0, 0)

    def of_tokens(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """The sum of each token's rows, in the order of its choices. Spelled out, it is one pass with what reads it."""
        shares = []
        for i, place in enumerate(self.place.unbind(1)):
            share = precise(rows[place.clamp_min(0)])
            share = share if weights is None else share * weights[:, i, None]
            shares.append(share.where(place[:, None] >= 0, 0))
        return total(shares)

    def block_sums(self, value: Expr, dtype: torch.dtype) -> Result:
        """For `of_experts`. Eager would have the addends in `dtype`."""
        return sample_sum(value, self.live.shape[0], dtype)

    def of_experts(self, sums: Tensor) -> Tensor:
        """The sum of each expert's blocks, in their order. A dead block's sums are zero."""
        return torch.segment_reduce(sums, "sum", offsets=self.edges, unsafe=True)

"""A rotation's tables, from the model's layout to the one that an epilogue loads."""

from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.reparam import ops as ops  # Importing it defines the ops.


class Table(NamedTuple):
    """A factor of a rotation, as the model holds it. Columns past the rotated span are `fill`."""

    source: Tensor
    columns: tuple[int, ...]
    signs: tuple[int, ...]
    row_axes: tuple[int | None, ...]
    rows: tuple[int, ...]
    head_size: int
    fill: float

    def build(self) -> Tensor:
        """The factor for each row and each column of a head."""
        source = self.source.detach()
        if source.is_complex():
            source = torch.view_as_real(source.resolve_conj()).flatten(-2)
        if self.columns != tuple(range(source.shape[-1])):
            source = source[..., torch.tensor(self.columns, device=source.device)]
        if any(sign != 1 for sign in self.signs):
            source = source * torch.tensor(self.signs, dtype=source.dtype, device=source.device)
        if len(self.columns) < self.head_size:
            source = torch.nn.functional.pad(source, (0, self.head_size - len(self.columns)), value=self.fill)
        running = [axis for axis in self.row_axes if axis is not None]
        sizes = [1 if axis is None else source.shape[axis] for axis in self.row_axes]
        source = source.movedim(running, list(range(len(running)))).reshape(*sizes, self.head_size)
        # Behind an op of its own, or Inductor would compute it again for each launch that reads it.
        return torch.ops.coda.after(source.expand(*self.rows, self.head_size).reshape(-1, self.head_size), ())

"""The chunks in which a backward goes through a vocabulary."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from coda_inductor import tree
from coda_inductor.operands import Linear
from coda_inductor.reparam.algebra import linears
from coda_inductor.reparam.algebra import norm as norms
from coda_inductor.reparam.algebra.backward import Backward, Slope
from coda_inductor.reparam.algebra.branches import Shares
from coda_inductor.reparam.algebra.linears import Linears
from coda_inductor.reparam.runtime.differentiable import Gradients

MULTIPLE = 256
"""Chunks are whole tiles, but for the last."""
NARROWEST = 8192
"""Below this, reading and writing the fp32 sum between chunks no longer hides behind the chunk's GEMM."""
SMALLEST = 2**25
"""Of a chunk's elements. To halve fewer would save little memory, and cost a step that waits for the host launches."""
MOST = 8
_ALIGNED = 8
_WAVES = 33 * MULTIPLE
"""The tiles of such a slice of the weight's gradient keep all 132 multiprocessors of an H100 busy to the end."""


def chunks(size: int, rows: Any, fewest: int = 1) -> list[slice]:
    """Equal slices that cover `size`, and a last one that may be shorter.

    A kernel would copy a slice whose rows are not aligned, so the few columns that spoil that come first, alone.
    """
    odd = size % _ALIGNED if size > NARROWEST else 0
    size -= odd
    most = min(MOST, -(-rows * size // SMALLEST)) if isinstance(rows, int) else MOST
    count = max(fewest, min(most, -(-size // NARROWEST)))
    step = -(-size // (count * MULTIPLE)) * MULTIPLE
    if -step % _WAVES <= step // 16:
        step += -step % _WAVES
    return [slice(size, size + odd)] * (odd > 0) + [
        slice(start, min(start + step, size)) for start in range(0, size, step)
    ]


class Chunked:
    """Puts a layer's gradients together from those of its chunks. Each slice of the weight's is one whole GEMM."""

    def __init__(self, backward: Backward, linear: Linear, fewest: int) -> None:
        self.backward, self.linear = backward, linear
        self.spans = chunks(linear.width, backward.input.x.shape[0], fewest)
        trained = linears.trained(linear, backward.gradients)
        self._x = norms.normalised(backward.input, linear.dtype) if trained else None
        self._d_weight = linear.weight.new_empty(linear.weight.shape) if trained and len(self.spans) > 1 else None
        self._pieces: dict[int, dict[int, Tensor]] = defaultdict(dict)

    def through(self, span: slice, slope: Callable[[Linear], tuple[Slope, Shares]]) -> list[Any]:
        """Gives the tensors that are computed from this chunk's slope. The shares of other operands add up."""
        backward, gradients, piece = self.backward, self.backward.gradients, linears.chunk(self.linear, span)
        leaves = zip(tree.leaves(self.linear), tree.leaves(piece), strict=True)
        pairs = [(whole, part) for whole, part in leaves if gradients.wants(whole)]
        own = Gradients(part for _, part in pairs)
        dz, shares = slope(piece)
        shares = [(operand, share) for operand, share in shares if gradients.wants(operand)]
        (computed,) = backward.through([[dz]], [{i: share for i, (_, share) in enumerate(shares)}], own)
        for i, (operand, _) in enumerate(shares):
            gradients.add(operand, computed[i])
        if self._d_weight is not None and self._x is not None:
            backward.runner.sum_over_rows(backward.dzs[0], self._x, into=(self._d_weight, span.start))
        elif backward.dzs:
            Linears(backward.runner, self.linear).weight_gradients(backward.dzs, self._x, gradients)
        made = [self._d_weight]
        for whole, part in reversed(pairs):
            if (gradient := own.take(part)) is not None:
                made += [] if whole is self.linear.bias else [gradient]
                if part is whole:
                    gradients.add(whole, gradient)
                else:
                    self._pieces[id(whole)][span.start] = gradient
        return made

    def finish(self) -> None:
        self.backward.gradients.add(self.linear.weight, self._d_weight)
        for whole in tree.tensors(self.linear):
            if pieces := self._pieces.get(id(whole)):
                self.backward.gradients.add(whole, torch.cat([pieces[start] for start in sorted(pieces)]))

"""Vectors along the columns: one for all rows, or a matrix that has one for each sample."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_inductor.epilogue.language import Expr, Result, column, column_sum, per_sample, sample_sum
from coda_inductor.operands import precise


def by_sample(stored: Tensor) -> Tensor:
    """From the shape in which a model broadcasts it. One sample's is a plain vector."""
    matrix = precise(stored).flatten(0, -2) if stored.dim() > 1 else precise(stored)[None]
    return matrix[0] if statically_known_true(matrix.shape[0] == 1) else matrix.contiguous()


def load(vector: Tensor) -> Expr:
    return column(vector) if vector.dim() == 1 else per_sample(vector)


def gradient(vector: Tensor, share: Expr, dtype: torch.dtype) -> Result:
    """`share` is the gradient of its `load`, element by element, which eager would have in `dtype`."""
    return column_sum(share) if vector.dim() == 1 else sample_sum(share, vector.shape[0], dtype)


def spread(vector: Tensor, rows: int) -> Tensor:
    """What broadcasts to a matrix of that many rows."""
    if vector.dim() == 1:
        return vector
    return vector[:, None].expand(-1, rows // vector.shape[0], -1).flatten(0, 1)

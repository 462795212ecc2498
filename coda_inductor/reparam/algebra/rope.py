"""A rotation in an epilogue, and its tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.derivative import gradients as derive
from coda_inductor.epilogue.language import (
    Expr,
    call,
    column,
    column_index,
    column_sum,
    group_sum,
    lift,
    partner,
    table,
    tile,
)
from coda_inductor.epilogue.program import Pairing
from coda_inductor.operands import Factor, Held, Linear, Norm, total
from coda_inductor.reparam.algebra.backward import Slope
from coda_inductor.reparam.algebra.branches import Extra, Shares
from coda_inductor.reparam.algebra.linears import prepared, reordered, uniform
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.tree import record


@record
class Table(NamedTuple):
    """A factor of a rotation, as the model holds it. Columns past the rotated span are `fill`."""

    factor: Factor
    rows: tuple[int, ...]
    head_size: int
    fill: float

    def build(self) -> Tensor:
        """The factor for each row and each column of a head."""
        held, columns, signs, row_axes, unrotated = self.factor._replace(table=self.factor.table.detach())
        if held.is_complex():
            held = torch.view_as_real(held.resolve_conj()).flatten(-2)
        if columns != tuple(range(held.shape[-1])):
            held = held[..., torch.tensor(columns, device=held.device)]
        if any(sign != 1 for sign in signs):
            held = held * torch.tensor(signs, dtype=held.dtype, device=held.device)
        if len(columns) < self.head_size:
            held = torch.nn.functional.pad(held, (0, self.head_size - len(columns)), value=self.fill)
        running = [axis for axis in row_axes if axis is not None]
        sizes = [1 if axis is None else held.shape[axis] for axis in row_axes]
        held = held.movedim(running, list(range(len(running)))).reshape(*sizes, self.head_size)
        if unrotated:
            axis, count = unrotated
            held = held.expand(*(size - count * (i == axis) for i, size in enumerate(self.rows)), self.head_size)
            held = torch.nn.functional.pad(held, (0, 0) * (len(self.rows) - axis) + (count, 0), value=self.fill)
        # Behind an op of its own, or Inductor would compute it again for each launch that reads it.
        return torch.ops.coda.after(held.expand(*self.rows, self.head_size).reshape(-1, self.head_size), ())


@record
class Rope(NamedTuple):
    """`own` and `cross` are ``[rows, head_size]`` tables. Once prepared, the head norm's vectors span all heads."""

    linears: tuple[Linear]
    pairing: Pairing
    own: Held
    cross: Held
    head_norm: Norm | None
    rotating: tuple[bool, ...] = (True,)
    """Which of the periods that take turns in the columns are normed and rotated."""
    order: tuple[int, ...] | None = None
    """Into which those first put their columns. Once prepared, the weight's rows are in that order."""

    @property
    def reads_z(self) -> bool:
        return self.head_norm is not None

    def prepared(self, prepare: Preparation) -> Rope:
        linear, norm = prepared(self.linears[0], prepare), self.head_norm and prepare.norm(self.head_norm)
        if self.order:
            size, plain = len(self.order), range(len(self.order))
            turns = enumerate(self.rotating)
            linear = reordered(linear, [i * size + j for i, own in turns for j in (self.order if own else plain)])
        if norm is not None:
            gain, shift = (
                None if vector is None else Extra("column", vector).prepared(linear.width).tensor
                for vector in (norm.gain, norm.shift)
            )
            norm = norm._replace(gain=gain, shift=shift)
        return self._replace(linears=(linear,), head_norm=norm)

    def result(self, zs: Sequence[Expr]) -> Expr:
        return self._rotated(zs[0])[0]

    def slopes(self, dy: Tensor, y: Tensor | None, zs: Sequence[Tensor]) -> tuple[list[Slope], Shares]:
        z = tile(zs[0]) if self.reads_z else lift(0.0)  # a rotation's derivative does not depend on its argument
        rotated, vectors = self._rotated(z)
        dz, *shares = derive(rotated, tile(dy), [z, *(loaded for _, loaded in vectors)])
        product = z * dz if self.reads_z else None if y is None else tile(y) * tile(dy)
        slope = Slope(self.linears[0], dz, product, mixed=True)
        return [slope], [(v, column_sum(s)) for (v, _), s in zip(vectors, shares, strict=True)]

    def _rotated(self, plain: Expr) -> tuple[Expr, list[tuple[Tensor, Expr]]]:
        z, vectors = plain, list[tuple[Tensor, Expr]]()
        rotating = None if all(self.rotating) else self._is_rotating()
        if (norm := self.head_norm) is not None:
            size = self.pairing.period
            if rotating is not None:  # A norm of other columns might not be finite, and so spoil their gradient.
                z = call("where", rotating, z, column_index())
            if norm.centred:
                z = z - group_sum(z, size) * (1 / size)
            z = z * call("rsqrt", group_sum(z * z, size) * (1 / size) + uniform(self.linears[0], norm.eps))
            for name, vector in (("mul", norm.gain), ("add", norm.shift)):
                if vector is not None:
                    vectors.append((vector, column(vector)))
                    z = call(name, z, vectors[-1][1])
        rotated = z * table(self.own) + partner(z, self.pairing) * table(self.cross)
        return rotated if rotating is None else call("where", rotating, rotated, plain), vectors

    def _is_rotating(self) -> Expr:
        turn = torch.arange(self.linears[0].width, device=self.own.device) // self.pairing.period % len(self.rotating)
        chosen = total([turn == i for i, rotates in enumerate(self.rotating) if rotates])
        return call("lt", 0.0, column(chosen.to(torch.float32)))

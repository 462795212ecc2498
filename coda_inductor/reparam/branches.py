"""What can follow the linear layers of a projection: each branch's epilogue, and the slopes of its backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.derivative import gradients as derive
from coda_inductor.epilogue.language import (
    Expr,
    Result,
    apply,
    call,
    column,
    column_sum,
    group_sum,
    lift,
    partner,
    table,
    tile,
)
from coda_inductor.epilogue.program import Formula, Pairing
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam.differentiable import Gradients
from coda_inductor.reparam.linear import Slope, total
from coda_inductor.reparam.operands import Extra, Linear, Norm, uniform
from coda_inductor.reparam.preparation import Preparation
from coda_inductor.reparam.result_norm import Measured

Shares = list[tuple[Tensor, Result]]
"""Operands of a branch's own, each with the result that is its gradient."""


class Plain(NamedTuple):
    linears: tuple[Linear]

    @property
    def reads_z(self) -> bool:
        """Whether the backward needs the linear layers' results, where the branch's own result will not do."""
        return False

    def prepared(self, prepare: Preparation) -> Plain:
        return Plain((prepare.linear(self.linears[0]),))

    def result(self, zs: Sequence[Expr]) -> Expr:
        return zs[0]

    def slopes(self, dy: Tensor, y: Tensor | None, zs: Sequence[Tensor]) -> tuple[list[Slope], Shares]:
        return [Slope(self.linears[0], tile(dy), None if y is None else tile(y) * tile(dy), stored=dy)], []


class Map(NamedTuple):
    linears: tuple[Linear, ...]
    formula: Formula
    extras: tuple[Extra, ...] = ()

    @property
    def reads_z(self) -> bool:
        return True

    def prepared(self, prepare: Preparation) -> Map:
        linears = tuple(map(prepare.linear, self.linears))
        return Map(linears, self.formula, tuple(prepare.extra(one, linears[0].weight.shape[0]) for one in self.extras))

    def result(self, zs: Sequence[Expr]) -> Expr:
        return apply(self.formula, [*zs, *(extra.load() for extra in self.extras)])

    def slopes(self, dy: Tensor, y: Tensor | None, zs: Sequence[Tensor]) -> tuple[list[Slope], Shares]:
        loads = [extra.load() for extra in self.extras]
        shares = zip(self.extras, derive(apply(self.formula, [*map(tile, zs), *loads]), tile(dy), loads), strict=True)
        return self.derived(tile(dy), zs)[0], [(extra.tensor, extra.gradient(share)) for extra, share in shares]

    def derived(self, dy: Expr, saved: Sequence[Tensor]) -> tuple[list[Slope], Expr]:
        """The slopes, and the map's result again."""
        zs = [tile(z) for z in saved]
        y = self.result(zs)
        return [Slope(linear, dz, z * dz) for linear, z, dz in zip(self.linears, zs, derive(y, dy, zs), strict=True)], y


class Rope(NamedTuple):
    """`own` and `cross` are ``[rows, head_size]`` tables. Once prepared, the head norm's vectors span all heads."""

    linears: tuple[Linear]
    pairing: Pairing
    own: Tensor
    cross: Tensor
    head_norm: Norm | None
    rotating: tuple[bool, ...] = (True,)
    """Where one weight holds several results, which take turns head by head: whether each is rotated."""

    @property
    def reads_z(self) -> bool:
        return self.head_norm is not None

    def prepared(self, prepare: Preparation) -> Rope:
        linear, norm = prepare.linear(self.linears[0]), self.head_norm and prepare.norm(self.head_norm)
        if norm is not None:
            width = linear.weight.shape[0]
            gain, shift = (
                None if vector is None else prepare.extra(Extra("column", vector), width).tensor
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

    def separated(self, y: Tensor) -> tuple[Tensor, ...]:
        """The results that take turns in `y`, as views."""
        count, size = len(self.rotating), self.pairing.period
        return (y,) if count == 1 else y.unflatten(1, (y.shape[1] // (count * size), count, size)).unbind(2)

    def _rotated(self, z: Expr) -> tuple[Expr, list[tuple[Tensor, Expr]]]:
        vectors: list[tuple[Tensor, Expr]] = []
        if (norm := self.head_norm) is not None:
            size = self.pairing.period
            if norm.centred:
                z = z - group_sum(z, size) * (1 / size)
            z = z * call("rsqrt", group_sum(z * z, size) * (1 / size) + uniform(norm.eps, self.linears[0].weight))
            for name, vector in (("mul", norm.gain), ("add", norm.shift)):
                if vector is not None:
                    vectors.append((vector, column(vector)))
                    z = call(name, z, vectors[-1][1])
        rotated = z * table(self.own) + partner(z, self.pairing) * table(self.cross)
        return rotated if all(self.rotating) else call("where", self._is_rotating(), rotated, z), vectors

    def _is_rotating(self) -> Expr:
        weight = self.linears[0].weight
        turn = torch.arange(weight.shape[0], device=weight.device) // self.pairing.period % len(self.rotating)
        chosen = total([turn == i for i, rotates in enumerate(self.rotating) if rotates])
        return call("lt", 0.0, column(chosen.to(torch.float32)))


class NormedRope(NamedTuple):
    """A rotation behind a norm over all heads. It waits for the row's scale, so it runs in the norm's pass."""

    rope: Rope
    norm: Norm

    @property
    def linears(self) -> tuple[Linear]:
        return self.rope.linears

    @property
    def reads_z(self) -> bool:
        return True

    def prepared(self, prepare: Preparation) -> NormedRope:
        return NormedRope(self.rope.prepared(prepare), prepare.norm(self.norm))

    def finished(self, measured: Measured) -> Expr:
        return self.rope.result([measured.normalised(self.norm)])

    def slope(self, target: Target, gradients: Gradients, dy: Tensor, measured: Measured) -> Slope:
        (unrotated,), _ = self.rope.slopes(dy, None, ())
        dz = measured.backward(target, self.norm, unrotated.dz, gradients)
        return Slope(self.linears[0], dz, tile(measured.z) * dz)


Branch = Plain | Map | Rope | NormedRope

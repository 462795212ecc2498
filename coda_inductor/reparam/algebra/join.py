"""A linear layer's result joins the residual stream."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, store, tile
from coda_inductor.operands import Dropout, Held, Linear, Norm, Number, is_constant, precise
from coda_inductor.reparam.algebra import result_norm
from coda_inductor.reparam.algebra.branches import Extra
from coda_inductor.reparam.algebra.linears import Linears, uniform
from coda_inductor.reparam.algebra.norm import Input, Next, NormState
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.algebra.result_norm import Measured
from coda_inductor.reparam.runtime.differentiable import Gradients
from coda_inductor.reparam.runtime.layout import Layout
from coda_inductor.reparam.runtime.runner import Results, Runner
from coda_inductor.tree import record


@record
class Join(NamedTuple):
    """``residual + scale * y * prod(vectors)`` in `dtype`. ``y`` is a linear layer's result, through `norm` if any."""

    residual: Held
    """None where it is the result of its region's own norm."""
    scale: Number
    dtype: torch.dtype
    norm: Norm | None = None
    vectors: tuple[Extra, ...] = ()
    dropout: Dropout | None = None
    """Once prepared, its mask is one of the `vectors`."""
    next: Next | None = None
    mean: Tensor | None = None
    """Of each row of `residual`, if a layernorm has found it already."""

    def prepared(self, prepare: Preparation, layout: Layout, width: int) -> Join:
        """`layout` and `width` are the sum's."""
        following = self.next
        if following is not None:
            gain = prepare.norm(following.norm).gain
            norm = following.norm._replace(gain=None if gain is None else gain.detach(), gain_offset=0.0)
            following = following._replace(norm=norm)
        residual = None if self.residual is None else prepare.rows(self.residual)
        vectors = tuple(_for_each_row(vector, layout).prepared(width) for vector in self.vectors)
        own, scale = self.norm and prepare.norm(self.norm), self.scale
        if self.dropout:
            vectors, scale = (*vectors, Extra("tile", prepare.draw(self.dropout, width))), scale / (1 - self.dropout.p)
        return self._replace(residual=residual, scale=scale, norm=own, vectors=vectors, dropout=None, next=following)

    def forward(
        self, runner: Runner, gradients: Gradients, x: Tensor, linear: Linear
    ) -> tuple[Tensor, NormState | None, Measured | None]:
        """The sum, the next norm's state, and what `backward` reads."""
        (y,), measured = Linears(runner, linear).forward(Input(x)), None
        results: Results = {}
        if self.norm is not None:
            measured = Measured.of(runner.launch(result_norm.results(y, self.norm, linear.dtype))[0], self.norm)
            runner, y = runner.unfused, measured.normalised(self.norm)
        elif gradients.wants(self.vectors):
            results["y"] = store(y, linear.dtype)
        h = self._scaled(y, linear) + tile(self.residual)
        results["h"] = store(h, self.dtype)
        pivot = self._pivot(linear) if self.next and self.next.norm.centred else None
        results |= self.next.results(h.round(self.dtype), self.dtype, pivot) if self.next else {}
        (computed,) = runner.launch(results)
        measured = Measured(computed["y"], None) if "y" in computed else measured
        return computed["h"], self.next and self.next.state(computed, linear.width, pivot), measured

    def _scaled(self, y: Expr, linear: Linear, without: int | None = None) -> Expr:
        vectors = (vector.load() for i, vector in enumerate(self.vectors) if i != without)
        return math.prod(vectors, start=y * uniform(linear, self.scale))

    def added(self, y: Tensor) -> Tensor:
        """The sum in plain PyTorch, for a `y` that a pass makes. It has no norm, and no vectors."""
        return (y * self.scale + self.residual).to(self.dtype)

    def through(self, gradients: Gradients, dh: Tensor) -> Tensor:
        """The gradient of that `y`."""
        gradients.add(self.residual, dh)
        return dh if is_constant(self.scale, 1) else precise(dh) * self.scale

    def _pivot(self, linear: Linear) -> Tensor:
        """All of the new rows' means that is known before the GEMM. Taking it out first keeps a large mean harmless."""
        mean = precise(self.residual).mean(1) if self.mean is None else self.mean
        if linear.bias is None:
            return mean
        columns, rows = ([one.tensor for one in self.vectors if one.role == role] for role in ("column", "row"))
        return mean + math.prod(rows, start=math.prod(columns, start=precise(linear.bias)).mean() * self.scale)

    def backward(
        self, runner: Runner, gradients: Gradients, dh: Tensor, linear: Linear, measured: Measured | None
    ) -> Tensor:
        """The gradient of the linear layer's result."""
        gradients.add(self.residual, dh)
        if measured is None and not self.vectors and is_constant(self.scale, 1) and dh.dtype == linear.dtype:
            return dh
        dz, results = self._scaled(tile(dh), linear), Results()
        for i, vector in enumerate(self.vectors):
            if measured is not None and gradients.wants(vector):
                y = tile(measured.z) if self.norm is None else measured.normalised(self.norm)
                results[i] = vector.gradient(self._scaled(tile(dh) * y, linear, without=i), dh.dtype)
        if self.norm is not None and measured is not None:
            dz = measured.backward(runner.unfused, self.norm, dz, gradients)
        (computed,) = runner.unfused.launch(results | {"dz": store(dz, linear.dtype)})
        for i, vector in enumerate(self.vectors):
            gradients.add(vector.tensor, computed.get(i))
        return computed["dz"]


def _for_each_row(vector: Extra, layout: Layout) -> Extra:
    """Where only the live rows are computed, the layout has no shape, and the vector has those rows already."""
    if vector.role != "row" or layout.shape is None:
        return vector
    return vector._replace(tensor=vector.tensor.expand(*layout.shape[:-1], 1))

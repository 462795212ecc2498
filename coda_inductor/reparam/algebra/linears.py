"""The three GEMMs of linear layers. Only this knows how a weight is stored, or what an adapter is."""

import functools
import itertools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_inductor import tree
from coda_inductor.epilogue.language import Expr, Value, call, column, column_sum, gemm, row, store, tile
from coda_inductor.lowering.plan import Side
from coda_inductor.operands import Adapter, Linear, Norm, Number, is_constant, precise, total
from coda_inductor.reparam.algebra import vectors
from coda_inductor.reparam.algebra.norm import Input, NormState, normalised
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.runtime.differentiable import Gradients
from coda_inductor.reparam.runtime.order import Order
from coda_inductor.reparam.runtime.rows import Rows
from coda_inductor.reparam.runtime.runner import Runner

_RANK_MULTIPLE = 16
"""Adapters' ranks are padded to one step of a tensor core along K."""


class Linears:
    """Prepared layers that read one input. Make it inside a region's `forward` or `backward`, so nothing is saved."""

    def __init__(self, runner: Runner, *layers: Linear, norm: Norm | None = None) -> None:
        """A backward names the `norm` that they read."""
        self.runner, self.layers, self._norm = runner, layers, norm
        self._direct: list[Tensor] = []
        """The first weights of the adapters that `_is_direct`."""
        self._first: list[tuple[Tensor, Tensor]] = []
        """Those as one layer: the gradient of its result, and its weight."""
        self._indirect: list[tuple[Tensor, Adapter]] = []
        """Each other adapter that has its first layer, after the gradient of that one's result."""
        self._dzs: Rows | None = None

    def forward(self, input: Input) -> list[Expr]:
        """Each layer's result, for one launch. `input` has its state."""
        x, norm, state = input
        a, results = Rows.of_input(self.runner, x if state is None or state.a is None else state.a), []
        for layer, extra in zip(self.layers, self._adapter_terms(state), strict=True):
            z = a.times([layer.weight], *extra)
            if norm is not None and state is not None:
                if state.drift is not None:
                    z = z - row(state.drift) * column(image(layer, norm.gain))
                z = z * row(state.r)
            results.append(z if (vector := offset(layer, norm)) is None else z + vectors.load(vector))
        return results

    def plain(self, x: Tensor) -> Tensor:
        """The result of a lone layer with no epilogue."""
        ((weight, bias, adapters, *_),) = self.layers
        y = Rows.of_input(self.runner, x).linear(weight, None if bias is None else bias.to(x.dtype))
        return total([y, *(self.runner.linear(adapter.low, adapter.weight) for adapter in adapters)])

    def small_gradients(
        self, dzs: Sequence[Tensor], gradients: Gradients, d_biases: Sequence[Any] = (), *, foreign: bool = False
    ) -> list[Tensor | None]:
        """Those of the biases and adapters. Behind a norm it comes before the other gradients.

        With `foreign`, it gives each layer's row sums of ``-z * dz`` over the part of z that its GEMM's terms lack.
        """
        self._dzs = Rows.of(self.runner, *dzs, summed=[gradients.wants(layer.weight) for layer in self.layers])
        shares, d_lows = list[Tensor | None](), []
        for layer, dz, d_bias in itertools.zip_longest(self.layers, dzs, d_biases):
            if gradients.wants(layer.bias):
                gradients.add(layer.bias, self.runner.unfused.one(column_sum(tile(dz))) if d_bias is None else d_bias)
            own = []
            for adapter in layer.adapters:
                if gradients.wants(adapter.weight):
                    gradients.add(adapter.weight, self.runner.sum_over_rows(dz, adapter.low))
                if adapter.down is None and not (foreign or gradients.wants(adapter.low)):
                    continue
                d_low = self.runner.matmul(dz, adapter.weight)
                gradients.add(adapter.low, d_low)
                if _is_direct(adapter, self._norm):
                    self._direct.append(adapter.down)
                    d_lows.append(d_low)
                    continue
                self._indirect += [] if adapter.down is None else [(d_low, adapter)]
                own += [-(precise(d_low) * adapter.low).sum(1)] if foreign else []
            shares.append(total(own))
        if d_lows:
            padding = -sum(down.shape[0] for down in self._direct) % _RANK_MULTIPLE
            weight = F.pad(torch.cat(self._direct), (0, 0, 0, padding))
            self._first = [(F.pad(torch.cat(d_lows, 1), (0, padding)), weight)]
        return shares

    @functools.cached_property
    def beside(self) -> Tensor | None:
        """The share of the input's gradient that is no term of the GEMM, because dropout masks it or a norm shifts."""
        summed = None
        for d_low, adapter in self._indirect:
            share = gemm((d_low, adapter.down.t()))
            if adapter.dropout is not None:
                share = call("where", call("eq", tile(adapter.dropout), 0.0), 0.0, share)
            summed = self.runner.one(store(share if summed is None else share + tile(summed), d_low.dtype))
        return summed

    def input_gradient(self, dzs: Sequence[Tensor]) -> Expr:
        """``sum(dz @ W)`` in one mainloop, the terms side by side along K."""
        first = ((d_low, weight.t()) for d_low, weight in self._first)
        product = self._rows(dzs).times([layer.weight.t() for layer in self.layers], *first)
        return product if self.beside is None else product + tile(self.beside)

    def plain_input_gradient(self, dzs: Sequence[Tensor]) -> Tensor:
        """The same in memory."""
        if len(self.layers) == 1 and not self._first and self.beside is None:
            return self._rows(dzs).matmul(self.layers[0].weight)
        return self.runner.one(store(self.input_gradient(dzs), dzs[0].dtype))

    def weight_gradients(self, dzs: Sequence[Tensor], x: Any, gradients: Gradients) -> None:
        """One whole GEMM for each, in the weight's own layout. `x` is read only if the layers are `trained`."""
        product, input = self.runner.sum_over_rows, Rows.of(self.runner, x)
        for i, (weight, *_) in enumerate(self.layers):
            if gradients.wants(weight):
                summed = self._rows(dzs).sum_with(i, input, swapped=_by_columns(weight))
                gradients.add(weight, summed.t() if _by_columns(weight) else summed)
        if gradients.wants(tuple(self._direct)):
            ranks = [down.shape[0] for down in self._direct]
            pieces = product(self._first[0][0], x)[: sum(ranks)].split(ranks)
            for down, gradient in zip(self._direct, pieces, strict=True):
                gradients.add(down, gradient)
        for d_low, adapter in self._indirect:
            if gradients.wants(adapter.down):
                sides = Side(d_low, d_low.dtype), Side(x, x.dtype, keep=adapter.dropout)
                gradients.add(adapter.down, self.runner.sum_of_sides(*sides))

    def _rows(self, dzs: Sequence[Tensor]) -> Rows:
        return self._dzs or Rows.of(self.runner, *dzs)

    def _adapter_terms(self, state: NormState | None) -> list[tuple[tuple[Tensor, Tensor], ...]]:
        """Adapters as extra K. All share one A, so each layer's B is zero beside its own ranks."""
        if not (adapters := tree.find(self.layers, Adapter)):
            return [() for _ in self.layers]
        low = torch.cat([adapter.low for adapter in adapters], 1)
        if state is not None:  # the epilogue will scale the whole accumulator by r
            low = (precise(low) / state.r[:, None]).to(low.dtype)
        low = F.pad(low, (0, -low.shape[1] % _RANK_MULTIPLE))
        terms: list[tuple[tuple[Tensor, Tensor], ...]] = []
        start = 0
        for weight, _, own, *_ in self.layers:
            up = _joined([adapter.weight for adapter in own], 1) if own else weight.new_zeros(weight.shape[0], 0)
            padded = F.pad(up, (start, low.shape[1] - start - up.shape[1]))
            start += up.shape[1]
            terms.append(((low, padded.t().contiguous().t() if _by_columns(weight) else padded.contiguous()),))
        return terms


def prepared(linear: Linear, prepare: Preparation) -> Linear:
    def features(stored: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
        if linear.features is None:
            return stored.to(dtype)
        # One split, whose gradient is a concatenation. Slices would each be padded with zeros, and added.
        alike = (o for o in prepare.linears if o.weight is linear.weight and o.transposed == linear.transposed)
        edges = sorted({edge for other in alike for edge in other.features or ()})
        sizes, key = [b - a for a, b in pairwise(edges)], (id(stored), axis, id(linear.weight), linear.transposed)
        pieces = prepare.once(lambda: stored.to(dtype).split(sizes, axis), *key)
        return _joined(pieces[slice(*map(edges.index, linear.features))], axis)  # several, if shared out in two ways

    weight = features(linear.weight, int(linear.transposed), linear.dtype)
    weight = weight.t() if linear.transposed else weight
    bias = None if linear.bias is None else features(linear.bias, 0, linear.bias.dtype)
    adapters = []
    for low, up, scale, down, dropout, own_bias in linear.adapters:
        shared = up.shape[0] != weight.shape[0]
        if own_bias is not None:
            own_bias = precise(features(own_bias, 0, own_bias.dtype) if shared else own_bias) * scale
            bias = own_bias if bias is None else bias + own_bias
        first, scale = low if down is None else down, scale if dropout is None else scale / (1 - dropout.p)
        first = (first if is_constant(scale, 1) else first * scale).to(linear.dtype).reshape(-1, first.shape[-1])
        up = features(up, 0, linear.dtype) if shared else up.to(linear.dtype)
        adapters.append(Adapter(first, up) if down is None else Adapter(None, up, 1.0, first, prepare.kept(dropout)))
    return Linear(weight, bias, tuple(adapters), linear.dtype)


def begin(runner: Runner, input: Input, layers: Any) -> tuple[Tensor, ...]:
    """What the `layers` in a tree need before their GEMM and again in its backward: each `low` that has a `down`."""
    (x, norm, state), adapters = input, [one for one in tree.find(layers, Adapter) if one.down is not None]
    direct: Any = iter(())
    operand = x if state is None or state.a is None else state.a
    if downs := [adapter.down for adapter in adapters if _is_direct(adapter, norm)]:
        low = runner.linear(operand, _joined(downs, 0))
        low = low if state is None else (precise(low) * state.r[:, None]).to(low.dtype)
        direct = iter(low.split([down.shape[0] for down in downs], 1))

    def indirect(adapter: Adapter) -> Tensor:
        rows = normalised(input, adapter.down.dtype) if _shifts(norm) else operand
        if adapter.dropout is None:
            return runner.linear(rows, adapter.down)
        low = gemm((rows, adapter.down), keep=adapter.dropout)
        return runner.one(store(low if state is None or _shifts(norm) else low * row(state.r), adapter.down.dtype))

    return tuple(next(direct) if _is_direct(adapter, norm) else indirect(adapter) for adapter in adapters)


def _is_direct(adapter: Adapter, norm: Norm | None) -> bool:
    """Whether its first layer is one more linear layer on the GEMM's own operand."""
    return adapter.down is not None and adapter.dropout is None and not _shifts(norm)


def _shifts(norm: Norm | None) -> bool:
    """Whether its result is more than the GEMM's operand times the rows' scale."""
    return norm is not None and (norm.centred or norm.shift is not None)


def begun(layers: Any, computed: Sequence[Tensor]) -> Any:
    """`layers`, with what `begin` has computed."""
    remaining = iter(computed)
    return tree.replace(layers, Adapter, lambda one: one if one.down is None else one._replace(low=next(remaining)))


def trained(layers: Any, gradients: Gradients) -> bool:
    """Whether a weight's gradient in a tree of `layers` reads their input."""
    downs = (adapter.down for adapter in tree.find(layers, Adapter))
    return gradients.wants(*downs, *(layer.weight for layer in tree.find(layers, Linear)))


def with_rows(linear: Linear, function: Callable[[Tensor], Tensor]) -> Linear:
    """With `function` applied to its operands that have a row for each of the input's."""
    return tree.replace(linear, Adapter, lambda one: one._replace(low=tree.replace(one.low, Tensor, function)))


def chunk(linear: Linear, span: slice) -> Linear:
    """The layer that makes only these features. Its other operands stay the same tensors."""
    weight, bias, adapters, dtype, *_ = linear
    adapters = tuple(adapter._replace(weight=adapter.weight[span]) for adapter in adapters)
    return Linear(weight[span], None if bias is None else bias[span], adapters, dtype)


def reordered(linear: Linear, order: Sequence[int]) -> Linear:
    """The layer whose features have that `order` in each group of so many. It copies the weight."""
    weight, bias, adapters, dtype, *_ = linear
    moved = Order.in_groups(order, linear.width, weight.device).sort
    adapters = tuple(adapter._replace(weight=moved(adapter.weight)) for adapter in adapters)
    weight = moved(weight).t().contiguous().t() if _by_columns(weight) else moved(weight).contiguous()
    return Linear(weight, None if bias is None else moved(bias), adapters, dtype)


def image(linear: Linear, vector: Tensor | None) -> Tensor:
    """``W @ vector``, where None stands for ones, or that of each row of a matrix."""
    if vector is not None and vector.dim() == 2:
        return precise(F.linear(vector.to(linear.dtype), linear.weight))
    weight = precise(linear.weight)
    return (weight if vector is None else weight * vector).sum(1)


def offset(linear: Linear, norm: Norm | None) -> Tensor | None:
    """``W @ shift + bias``: the part of a layer's result that no row changes."""
    if norm is None or norm.shift is None:
        return linear.bias
    return image(linear, norm.shift) if linear.bias is None else image(linear, norm.shift) + linear.bias


def uniform(linear: Linear, number: Number) -> Value | Expr:
    """`number` in this layer's epilogue. A symbolic one travels as a vector, so it stays symbolic."""
    return number if isinstance(number, int | float) else column(precise(linear.weight.new_ones(linear.width)) * number)


def _by_columns(weight: Tensor) -> bool:
    return weight.stride(1) != 1 and weight.stride(0) == 1


def _joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), axis)

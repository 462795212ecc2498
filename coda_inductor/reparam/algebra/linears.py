"""The three GEMMs of linear layers. Only this knows how a weight is stored, or what an adapter is."""

import itertools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_inductor import tree
from coda_inductor.epilogue.language import Expr, Value, column, column_sum, gemm, row, tile
from coda_inductor.operands import Adapter, Linear, Norm, Number, is_constant, precise, total
from coda_inductor.reparam.algebra.norm import Input, NormState
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.runtime.differentiable import Gradients
from coda_inductor.reparam.runtime.runner import Runner

_RANK_MULTIPLE = 16
"""Adapters' ranks are padded to one step of a tensor core along K."""


class Linears:
    """Prepared layers that read one input. Make it inside a region's `forward` or `backward`, so nothing is saved."""

    def __init__(self, runner: Runner, *layers: Linear) -> None:
        self.runner, self.layers = runner, layers
        self._downs: list[Tensor] = []
        self._first: list[tuple[Tensor, Tensor]] = []
        """The adapters' first layers as one, if the region ran them: the gradient of its result, and its weight."""

    def forward(self, input: Input) -> list[Expr]:
        """Each layer's result, for one launch. `input` has its state."""
        x, norm, state = input
        a = x if state is None or state.a is None else state.a
        results = []
        for layer, extra in zip(self.layers, self._adapter_terms(state), strict=True):
            z = gemm((a, layer.weight), *extra)
            if norm is not None and state is not None:
                if state.drift is not None:
                    z = z - row(state.drift) * column(image(layer, norm.gain))
                z = z * row(state.r)
            results.append(z if (vector := offset(layer, norm)) is None else z + column(vector))
        return results

    def plain(self, x: Tensor) -> Tensor:
        """The result of a lone layer with no epilogue."""
        ((weight, bias, adapters, *_),) = self.layers
        y = self.runner.linear(x, weight, None if bias is None else bias.to(x.dtype))
        return total([y, *(self.runner.linear(adapter.low, adapter.weight) for adapter in adapters)])

    def small_gradients(
        self, dzs: Sequence[Tensor], gradients: Gradients, d_biases: Sequence[Any] = (), *, foreign: bool = False
    ) -> list[Tensor | None]:
        """Those of the biases and adapters. Behind a norm it comes before the other gradients.

        With `foreign`, it gives each layer's row sums of ``-z * dz`` over the part of z that is not from the input.
        """
        shares, d_lows = list[Tensor | None](), []
        for layer, dz, d_bias in itertools.zip_longest(self.layers, dzs, d_biases):
            shares.append(None)
            if gradients.wants(layer.bias):
                summed = self.runner.unfused.launch({"bias": column_sum(tile(dz))} if d_bias is None else {})[0]
                gradients.add(layer.bias, summed.get("bias", d_bias))
            for low, up, _, down in layer.adapters:
                if gradients.wants(low):
                    gradients.add(low, self.runner.matmul(dz, up))
                if gradients.wants(up):
                    gradients.add(up, self.runner.sum_over_rows(dz, low))
                if down is not None:
                    self._downs.append(down)
                    d_lows.append(self.runner.matmul(dz, up))
                elif foreign:
                    shares[-1] = -(precise(self.runner.matmul(dz, up)) * low).sum(1)
        if d_lows:
            padding = -sum(down.shape[0] for down in self._downs) % _RANK_MULTIPLE
            weight = F.pad(torch.cat(self._downs), (0, 0, 0, padding))
            self._first = [(F.pad(torch.cat(d_lows, 1), (0, padding)), weight)]
        return shares

    def input_gradient(self, dzs: Sequence[Tensor]) -> Expr:
        """``sum(dz @ W)`` in one mainloop, the terms side by side along K."""
        return gemm(*((dz, weight.t()) for dz, weight in self._terms(dzs)))

    def plain_input_gradient(self, dzs: Sequence[Tensor]) -> Tensor | None:
        """The same with no epilogue, if it is a single product."""
        return self.runner.matmul(*terms[0]) if len(terms := self._terms(dzs)) == 1 else None

    def weight_gradients(self, dzs: Sequence[Tensor], x: Any, gradients: Gradients) -> None:
        """One whole GEMM for each, in the weight's own layout. `x` is read only if the layers are `trained`."""
        product = self.runner.sum_over_rows
        for (weight, *_), dz in zip(self.layers, dzs, strict=True):
            if gradients.wants(weight):
                gradients.add(weight, product(x, dz).t() if _by_columns(weight) else product(dz, x))
        if gradients.wants(tuple(self._downs)):
            ranks = [down.shape[0] for down in self._downs]
            for down, gradient in zip(
                self._downs, product(self._first[0][0], x)[: sum(ranks)].split(ranks), strict=True
            ):
                gradients.add(down, gradient)

    def _terms(self, dzs: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [*((dz, layer.weight) for layer, dz in zip(self.layers, dzs, strict=True)), *self._first]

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
            up = own[0].weight if own else weight.new_zeros(weight.shape[0], 0)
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
    firsts, ups = [], []
    for low, up, scale, down in linear.adapters:
        first = low if down is None else down
        first = (first if is_constant(scale, 1) else first * scale).to(linear.dtype)
        firsts.append(first.reshape(-1, first.shape[-1]))
        ups.append(up.to(linear.dtype) if up.shape[0] == weight.shape[0] else features(up, 0, linear.dtype))
    if not ups:
        return Linear(weight, bias, (), linear.dtype)
    inside, up = linear.adapters[0].down is not None, _joined(ups, 1)
    adapter = Adapter(None, up, down=_joined(firsts, 0)) if inside else Adapter(_joined(firsts, 1), up)
    return Linear(weight, bias, (adapter,), linear.dtype)


def begin(runner: Runner, input: Input, layers: Any) -> tuple[Tensor, ...]:
    """What the `layers` in a tree need before their GEMM and again in its backward: each `low` that has a `down`."""
    downs = [adapter.down for adapter in tree.find(layers, Adapter) if adapter.down is not None]
    if not downs:
        return ()
    assert input.state is not None
    low = runner.linear(input.x if input.state.a is None else input.state.a, torch.cat(downs))
    return (precise(low) * input.state.r[:, None]).to(low.dtype).split([down.shape[0] for down in downs], 1)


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


def image(linear: Linear, vector: Tensor | None) -> Tensor:
    """``W @ vector``, where None stands for ones."""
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

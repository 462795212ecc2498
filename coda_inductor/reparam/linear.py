"""Linear layers that read one `Input`: their results as expressions, and the backward that they share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_inductor.epilogue.language import Expr, call, column, column_sum, gemm, row, row_sum, store, tile
from coda_inductor.lowering.choice import Target
from coda_inductor.reparam import norm as norms
from coda_inductor.reparam import tree
from coda_inductor.reparam.differentiable import Gradients
from coda_inductor.reparam.launch import INDUCTOR, Results, launch
from coda_inductor.reparam.operands import Adapter, Input, Linear, precise

_RANK_MULTIPLE = 16
"""Adapters' ranks are padded to one step of a tensor core along K."""

Term = tuple[Linear, Tensor]
"""A linear layer and its result's gradient."""


def project(source: Input, linears: Sequence[Linear]) -> list[Expr]:
    """Each layer's result, for one launch. `source` has its hints."""
    x, norm, hints = source
    a = x if hints is None or hints.a is None else hints.a
    results = []
    for linear, extra in zip(linears, _adapter_terms(source, linears), strict=True):
        z = gemm((a, linear.weight), *extra)
        if norm is not None and hints is not None:
            if hints.drift is not None:
                z = z - row(hints.drift) * column(norms.gain_image(norm, linear))
            z = z * row(hints.r)
        offset = norms.offset(norm, linear)
        results.append(z if offset is None else z + column(offset))
    return results


def lows(source: Input, layers: Any) -> tuple[Tensor, ...]:
    """The `low` of each adapter in `layers` that has a `down`, from one GEMM. `source` has its hints."""
    downs = [adapter.down for adapter in tree.find(layers, Adapter) if adapter.down is not None]
    if not downs:
        return ()
    assert source.hints is not None
    low = F.linear(source.x if source.hints.a is None else source.hints.a, torch.cat(downs))
    return (precise(low) * source.hints.r[:, None]).to(low.dtype).split([down.shape[0] for down in downs], 1)


def with_lows(layers: Any, computed: Sequence[Tensor]) -> Any:
    remaining = iter(computed)
    return tree.replace(layers, Adapter, lambda one: one if one.down is None else one._replace(low=next(remaining)))


def _adapter_terms(source: Input, linears: Sequence[Linear]) -> list[tuple[tuple[Tensor, Tensor], ...]]:
    """Adapters as extra K. All share one A, so each layer's B is zero beside its own ranks."""
    lows = [linear.adapter.low for linear in linears if linear.adapter]
    if not lows:
        return [() for _ in linears]
    low = torch.cat(lows, 1)
    if source.hints is not None:  # the epilogue will scale the whole accumulator by r
        low = (precise(low) / source.hints.r[:, None]).to(low.dtype)
    low = F.pad(low, (0, -low.shape[1] % _RANK_MULTIPLE))
    terms: list[tuple[tuple[Tensor, Tensor], ...]] = []
    start = 0
    for linear in linears:
        up = linear.adapter.weight if linear.adapter else linear.weight.new_zeros(linear.weight.shape[0], 0)
        padded = F.pad(up, (start, low.shape[1] - start - up.shape[1]))
        start += up.shape[1]
        terms.append(((low, padded.t().contiguous().t() if _by_columns(linear.weight) else padded.contiguous()),))
    return terms


def _by_columns(weight: Tensor) -> bool:
    return weight.stride(1) != 1 and weight.stride(0) == 1


def plain(x: Tensor, linear: Linear) -> Tensor:
    """A layer with no epilogue, for cuBLAS."""
    y = F.linear(x, linear.weight, None if linear.bias is None else linear.bias.to(x.dtype))
    return y if linear.adapter is None else y + F.linear(linear.adapter.low, linear.adapter.weight)


def weight_gradient(gradients: Gradients, linear: Linear, dz: Tensor, x: Tensor | None) -> None:
    """One whole GEMM, in the weight's own layout."""
    if gradients.wants(linear.weight):
        assert x is not None
        gradients.add(linear.weight, (x.t() @ dz).t() if _by_columns(linear.weight) else dz.t() @ x)


def small_gradients(gradients: Gradients, linear: Linear, dz: Tensor, d_bias: Tensor | None = None) -> None:
    """The gradients of the bias and the adapter."""
    if gradients.wants(linear.bias):
        gradients.add(linear.bias, precise(dz).sum(0) if d_bias is None else d_bias)
    if (adapter := linear.adapter) is not None:
        if gradients.wants(adapter.low):
            gradients.add(adapter.low, dz @ adapter.weight)
        if gradients.wants(adapter.weight):
            gradients.add(adapter.weight, dz.t() @ adapter.low)


def reread(source: Input, gradients: Gradients, layers: Any) -> Tensor | None:
    """The input, if the backward of the linear layers in `layers` reads it."""
    weights = [linear.weight for linear in tree.find(layers, Linear)]
    return source.x if gradients.wants(source.norm and (source.x, source.norm), *weights) else None


def total(values: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, values) if values else None


class Slope(NamedTuple):
    """The gradient of a linear layer's result ``z``, inside an epilogue."""

    linear: Linear
    dz: Expr
    product: Expr | None
    """Anything whose row sums are those of ``z * dz``. It is read only if `Backward.sums_early`."""
    stored: Tensor | None = None
    """`dz`, where it is in memory already."""
    mixed: bool = False
    """Whether only the row sums of `product` are right, and not each of its elements."""


class Backward:
    """The backward of the layers that read one `Input`: `through` their results, then one GEMM to `finish`."""

    def __init__(self, target: Target, source: Input, gradients: Gradients, *, late: bool = False) -> None:
        self.target, self.source, self.gradients = target, source, gradients
        self.sums_early = Backward.reads_results(source, gradients, late)
        self._sums: dict[str, list[Tensor]] = {"s": [], "t": []}
        self._downs: list[tuple[Tensor, Tensor]] = []
        """Each adapter's `down`, and the gradient of its `low`."""

    @staticmethod
    def reads_results(source: Input, gradients: Gradients, late: bool = False) -> bool:
        """Whether the norm's row sums come from the layers' results before the GEMM, or else `late`, after it."""
        return source.norm is not None and gradients.wants(source.x) and not late

    @property
    def reaches_input(self) -> bool:
        return self.gradients.wants(self.source.x, self.source.norm)

    def through(
        self, parts: Sequence[Sequence[Slope]], also: Sequence[Results] = (), gradients: Gradients | None = None
    ) -> tuple[list[Term], list[dict[Hashable, Tensor]]]:
        """Stores the slopes in one launch, with what each part should `also` give. `gradients` takes the layers'."""
        gradients = gradients or self.gradients
        parts = [[slope for slope in part if self.reaches_input or gradients.wants(slope.linear)] for part in parts]
        requests = [self._results(part, gradients) for part in parts]
        for request, more in zip(requests, also, strict=False):
            request.update(more)
        computed = launch(self.target, *requests)
        terms = []
        for part, results in zip(parts, computed, strict=True):
            for name, sums in self._sums.items():
                sums += [results[name]] if name in results else []
            for i, (linear, _, _, stored, _) in enumerate(part):
                dz = results["dz", i] if stored is None else stored
                small_gradients(gradients, linear, dz, results.get(("bias", i)))
                if (adapter := linear.adapter) is not None and adapter.down is not None:
                    self._downs.append((adapter.down, dz @ adapter.weight))
                elif adapter is not None and self.sums_early:  # its share of z is not the norm's
                    self._sums["s"].append(-(precise(dz @ adapter.weight) * adapter.low).sum(1))
                terms.append((linear, dz))
        return terms, computed

    def _results(self, part: Sequence[Slope], gradients: Gradients) -> Results:
        norm = self.source.norm
        results: Results = {}
        s, t = [], []
        for i, (linear, dz, product, stored, mixed) in enumerate(part):
            if stored is None:
                results["dz", i] = store(dz, linear.dtype)
            if gradients.wants(linear.bias):
                results["bias", i] = column_sum(dz)
            if norm is not None and self.sums_early:
                assert product is not None
                offset = norms.offset(norm, linear)
                product = product if offset is None else product - dz * column(offset)
                if linear.bias is not None and not mixed:  # A bias of -inf bans a column, and inf * 0 is NaN.
                    product = call("where", call("eq", dz, 0.0), 0.0, product)
                s.append(product)
                t += [dz * column(norms.gain_image(norm, linear))] if norm.centred else []
        return results | {name: row_sum(total(values)) for name, values in (("s", s), ("t", t)) if values}

    def finish(self, terms: Sequence[Term]) -> None:
        """The gradients of the input, the norm and the weights."""
        if not terms:
            return
        dtype = terms[0][0].dtype
        downs = tuple(down for down, _ in self._downs)
        trains = self.gradients.wants(downs, *(linear.weight for linear, _ in terms))
        extra = [self._adapters_term(dtype)] if downs else []
        n = self.input_gradient([*terms, *extra], keep=dtype if trains else None)
        if trains and n is None:
            n = norms.normalised(self.source, dtype)
        for linear, dz in terms:
            weight_gradient(self.gradients, linear, dz, n)
        if self.gradients.wants(downs):
            assert n is not None
            ranks = [down.shape[0] for down in downs]
            for down, gradient in zip(downs, (extra[0][1].t() @ n)[: sum(ranks)].split(ranks), strict=True):
                self.gradients.add(down, gradient)

    def _adapters_term(self, dtype: torch.dtype) -> Term:
        """The adapters' first layers as one, which is extra K in the GEMM that makes dn."""
        downs, d_lows = zip(*self._downs, strict=True)
        padding = -sum(down.shape[0] for down in downs) % _RANK_MULTIPLE
        weight = F.pad(torch.cat(downs), (0, 0, 0, padding))
        return Linear(weight, None, (), dtype), F.pad(torch.cat(d_lows, 1), (0, padding))

    def input_gradient(
        self, terms: Sequence[Term], carried: Tensor | None = None, keep: torch.dtype | None = None
    ) -> Tensor | None:
        """Sends ``carried + sum(dz @ W)`` through the norm. Returns the normalised rows if it stored them."""
        if not self.reaches_input:
            return None
        (x, norm, _), gradients = self.source, self.gradients
        if norm is None:
            gradients.add(x, self._sum(terms, [carried, gradients.take(x)], x.dtype))
            return None
        if self.sums_early or not gradients.wants(x):
            target, dn = self.target, accumulate(terms, [carried])
            s, t = total(self._sums["s"]), total(self._sums["t"])
        else:
            target, dn = INDUCTOR, tile(self._sum(terms, [carried], terms[0][0].dtype))
            (sums,) = launch(target, norms.row_sums(self.source, dn))
            s, t = sums["s"], sums.get("t")
        (results,) = launch(target, norms.gradient_results(self.source, dn, s, t, gradients, keep))
        for name, tensor in (("x", x), ("gain", norm.gain), ("shift", norm.shift)):
            gradients.add(tensor, results.get(name))
        return results.get("n")

    def _sum(self, terms: Sequence[Term], addends: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        if len(terms) == 1 and all(addend is None for addend in addends):
            return terms[0][1] @ terms[0][0].weight
        return launch(self.target, {"sum": store(accumulate(terms, addends), dtype)})[0]["sum"]


def accumulate(terms: Sequence[Term], addends: Sequence[Tensor | None]) -> Expr:
    """``sum(dz @ W)`` in one mainloop, the terms side by side along K, plus those of `addends` that exist."""
    product = gemm(*((dz, linear.weight.t()) for linear, dz in terms))
    return total([product, *(tile(addend) for addend in addends if addend is not None)])

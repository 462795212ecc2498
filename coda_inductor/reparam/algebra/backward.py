"""The backward that the layers behind one input share: through their results, one GEMM, and the norm."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, call, column_sum, row_sum, store, tile
from coda_inductor.operands import Linear, total
from coda_inductor.reparam.algebra import linears, vectors
from coda_inductor.reparam.algebra import norm as norms
from coda_inductor.reparam.algebra.linears import Linears
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.runtime.differentiable import Gradients
from coda_inductor.reparam.runtime.runner import Results, Runner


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
    """Go `through` the layers' results, and then `finish`."""

    def __init__(self, runner: Runner, input: Input, gradients: Gradients, *, late: bool = False) -> None:
        self.runner, self.input, self.gradients = runner, input, gradients
        self.sums_early = Backward.reads_results(input, gradients, late)
        self.linears = Linears(runner)
        self.dzs: list[Any] = []
        self._sums: dict[str, list[Tensor]] = {"s": [], "t": []}

    @staticmethod
    def reads_results(input: Input, gradients: Gradients, late: bool = False) -> bool:
        """Whether the norm's row sums come from the layers' results before the GEMM, or else `late`, after it."""
        return input.norm is not None and gradients.wants(input.x) and not late

    @property
    def reaches_input(self) -> bool:
        return self.gradients.wants(self.input.x, self.input.norm)

    def through(
        self, parts: Sequence[Sequence[Slope]], also: Sequence[Results] = (), gradients: Gradients | None = None
    ) -> list[dict[Hashable, Tensor]]:
        """Stores the slopes in one launch, with what each part should `also` give. `gradients` takes the layers'."""
        gradients = gradients or self.gradients
        parts = [[slope for slope in part if self.reaches_input or gradients.wants(slope.linear)] for part in parts]
        requests = (self._results(part, gradients) | (also[i] if also else {}) for i, part in enumerate(parts))
        computed = self.runner.launch(*requests)
        slopes = [(i, slope, computed[j]) for j, part in enumerate(parts) for i, slope in enumerate(part)]
        self.linears = Linears(self.runner, *(slope.linear for _, slope, _ in slopes), norm=self.input.norm)
        self.dzs = [results.get(("dz", i), slope.stored) for i, slope, results in slopes]
        d_biases = [results.get(("bias", i)) for i, _, results in slopes]
        foreign = self.linears.small_gradients(self.dzs, gradients, d_biases, foreign=self.sums_early)
        for (i, _, results), share in zip(slopes, foreign, strict=True):
            for name, sums in self._sums.items():
                sums += [results[name]] if name in results and not i else []
            self._sums["s"] += [] if share is None else [share]
        return computed

    def _results(self, part: Sequence[Slope], gradients: Gradients) -> Results:
        norm = self.input.norm
        results: Results = {}
        s, t = [], []
        for i, (linear, dz, product, stored, mixed) in enumerate(part):
            if stored is None:
                results["dz", i] = store(dz, linear.dtype, scratch=True)
            if gradients.wants(linear.bias):
                results["bias", i] = column_sum(dz)
            if norm is not None and self.sums_early:
                assert product is not None
                offset = linears.offset(linear, norm)
                product = product if offset is None else product - dz * vectors.load(offset)
                if linear.bias is not None and not mixed:  # A bias of -inf bans a column, and inf * 0 is NaN.
                    product = call("where", call("eq", dz, 0.0), 0.0, product)
                s.append(product)
                t += [dz * vectors.load(linears.image(linear, norm.gain))] if norm.centred else []
        return results | {name: row_sum(total(values)) for name, values in (("s", s), ("t", t)) if values}

    def finish(self, d_normed: Tensor | None = None) -> None:
        """The gradients of the input, the norm and the weights. `d_normed` is from the norm's other readers."""
        if not self.dzs:
            if d_normed is not None and self.reaches_input:
                self._through_norm_alone(d_normed, None)
            return
        dtype, trained = self.linears.layers[0].dtype, linears.trained(self.linears.layers, self.gradients)
        n = self.input_gradient(d_normed, keep=dtype if trained else None)
        if trained:
            n = norms.normalised(self.input, dtype) if n is None else n
            self.linears.weight_gradients(self.dzs, n, self.gradients)

    def input_gradient(self, carried: Tensor | None = None, keep: torch.dtype | None = None) -> Tensor | None:
        """Sends ``carried + sum(dz @ W)`` through the norm. Returns the normalised rows if it stored them."""
        if not self.reaches_input:
            return None
        (x, norm, _), gradients = self.input, self.gradients
        if norm is None:
            gradients.add(x, self.summed(x.dtype, carried, gradients.take(x)))
            return None
        if gradients.wants(x) and not self.sums_early:
            dtype = self.linears.layers[0].dtype  # Under autocast, a stream's gradient is wider than that.
            dtype = dtype if carried is None else torch.promote_types(dtype, x.dtype)
            return self._through_norm_alone(self.summed(dtype, carried), keep)
        if self.sums_early and (tiles := [tile(x) for x in (carried, self.linears.beside) if x is not None]):
            for name, sums in self.runner.unfused.launch(norms.row_sums(self.input, total(tiles)))[0].items():
                self._sums[str(name)].append(sums)
        return self._through_norm(self.runner, self._sum(carried), *map(total, self._sums.values()), keep=keep)

    def _through_norm_alone(self, dn: Tensor, keep: torch.dtype | None) -> Tensor | None:
        (sums,) = self.runner.unfused.launch(norms.row_sums(self.input, tile(dn)))
        return self._through_norm(self.runner.unfused, tile(dn), sums["s"], sums.get("t"), keep=keep)

    def _through_norm(self, runner: Runner, dn: Expr, *sums: Tensor | None, keep: torch.dtype | None) -> Tensor | None:
        (x, norm, _), (s, t) = self.input, sums
        assert norm is not None
        (results,) = runner.launch(norms.gradient_results(self.input, dn, s, t, self.gradients, keep))
        for name, tensor in (("x", x), ("gain", norm.gain), ("shift", norm.shift)):
            self.gradients.add(tensor, results.get(name))
        return results.get("n")

    def summed(self, dtype: torch.dtype, *addends: Tensor | None) -> Tensor:
        """``sum(dz @ W)`` plus those of `addends` that exist."""
        if dtype == self.dzs[0].dtype and all(addend is None for addend in addends):
            return self.linears.plain_input_gradient(self.dzs)
        return self.runner.one(store(self._sum(*addends), dtype))

    def _sum(self, *addends: Tensor | None) -> Expr:
        return total([self.linears.input_gradient(self.dzs), *(tile(x) for x in addends if x is not None)])

"""The three GEMMs of linear layers that have a weight for each segment of their rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coda_inductor.epilogue.language import Expr, column
from coda_inductor.operands import Linear
from coda_inductor.reparam.algebra.preparation import Preparation
from coda_inductor.reparam.runtime.differentiable import Gradients
from coda_inductor.reparam.runtime.rows import Rows
from coda_inductor.reparam.runtime.runner import Runner


def prepared(linear: Linear, prepare: Preparation) -> Linear:
    """Its weight is ``[segments, out, in]``, and stays whole, so that its pieces' gradients need no join."""
    weight, transposed = linear.weight, linear.transposed
    weight = prepare.once(lambda: weight.mT if transposed else weight, id(weight), "stack", transposed)
    return linear._replace(weight=weight, transposed=False)


class Stacks:
    """Prepared layers that read one input: whole ones, or all the pieces of one."""

    def __init__(self, runner: Runner, *layers: Linear) -> None:
        self._runner, self._layers = runner, layers
        self._spans = [slice(*layer.features or (None,)) for layer in layers]
        self._weights = [layer.weight[:, span] for layer, span in zip(layers, self._spans, strict=True)]

    def forward(self, x: Tensor) -> list[Expr]:
        rows = Rows.of(self._runner, x)
        products = zip(self._layers, self._spans, (rows.times([weight]) for weight in self._weights), strict=True)
        return [z if layer.bias is None else z + column(layer.bias[:, span]) for layer, span, z in products]

    def slopes(self, dzs: Sequence[Tensor], gradients: Gradients) -> Rows:
        """The gradients of the layers' results, for the next two."""
        return Rows.of(self._runner, *dzs, summed=[gradients.wants(layer.weight) for layer in self._layers])

    def input_gradient(self, dzs: Rows) -> Expr:
        return dzs.times([weight.mT for weight in self._weights])

    def weight_gradients(self, dzs: Rows, x: Tensor, gradients: Gradients) -> None:
        """In the weight's own layout."""
        input, whole = Rows.of(self._runner, x), None
        for i, (weight, *_, features) in enumerate(self._layers):
            if not gradients.wants(weight):
                continue
            by_columns = weight.stride(2) != 1 and weight.stride(1) == 1
            if features is None:
                summed = dzs.sum_with(i, input, swapped=by_columns)
                gradients.add(weight, summed.mT if by_columns else summed)
                continue
            whole = x.new_empty((weight.mT if by_columns else weight).shape) if whole is None else whole
            dzs.sum_with(i, input, swapped=by_columns, into=(whole, -1 if by_columns else -2, features[0]))
        if whole is not None:
            gradients.add(weight, whole.mT if by_columns else whole)

    def bias_gradients(self, sums: Sequence[Tensor], gradients: Gradients) -> None:
        """From each layer's gradient, summed over each segment."""
        if self._layers[0].features is not None:
            return gradients.add(self._layers[0].bias, torch.cat(list(sums), 1))
        for layer, own in zip(self._layers, sums, strict=True):
            gradients.add(layer.bias, own)

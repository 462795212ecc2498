"""Puts a model's linear layers into bitsandbytes' 4 bits, as loading it with a `BitsAndBytesConfig` does."""

from typing import Any

from torch import nn


def quantise(model: Any, kind: str = "nf4", double: bool = True) -> Any:
    """All but the head."""
    from bitsandbytes.nn import Linear4bit

    for path, linear in list(model.named_modules()):
        if isinstance(linear, nn.Linear) and linear is not model.get_output_embeddings():
            sizes, weight = (linear.in_features, linear.out_features, linear.bias is not None), linear.weight
            layer = Linear4bit(*sizes, weight.dtype, double, kind, device="meta")
            layer.weight = type(layer.weight)(
                weight.data, False, compress_statistics=double, quant_type=kind, module=layer
            ).to(weight.device)
            layer.bias = linear.bias
            model.set_submodule(path, layer)
    model.is_loaded_in_4bit = True
    return model

"""Stands in for the layers that a checkpoint's ``quantization_config`` replaces, which need weights and a library."""

import re
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_SPARED = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore", "ignored_layers")
"""Where the methods list the modules that they leave alone."""


def settings_of(config: Any) -> Mapping[str, Any] | None:
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    settings = next(filter(None, found), None)
    return settings if settings is None or isinstance(settings, Mapping) else vars(settings)


def method(settings: Mapping[str, Any]) -> str:
    return str(settings.get("quant_method", "bitsandbytes"))


def fuses(settings: Mapping[str, Any]) -> bool:
    return method(settings) == "bitsandbytes" and bool(settings.get("load_in_4bit") or settings.get("_load_in_4bit"))


def imitate(model: Any, settings: Mapping[str, Any]) -> None:
    """Freezes every linear layer but the head and those that `settings` spare. Unless it `fuses`, it becomes opaque."""
    spared = [pattern for key in _SPARED for pattern in settings.get(key) or ()]
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D"
        if is_linear and layer is not model.get_output_embeddings() and not any(_names(x, name) for x in spared):
            weight = layer.weight.new_empty(getattr(layer, "nf", None) or layer.out_features, 1, dtype=torch.uint8)
            layer.weight.requires_grad_(False)
            if not fuses(settings):
                layer.register_buffer("packed", weight)
                layer.forward = types.MethodType(lambda self, x: quantised_layer(x, self.packed), layer)


def _names(pattern: str, module: str) -> bool:
    regex = pattern[3:] if pattern.startswith("re:") else rf"(.*\.)?{re.escape(pattern)}(\.|$)".replace(r"\*", ".*")
    return re.match(regex, module) is not None


@torch.compiler.allow_in_graph
def quantised_layer(x: Tensor, weight: Tensor) -> Tensor:
    return x[..., :1] * weight[:, 0]

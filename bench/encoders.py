"""The workloads that are no decoders: masked language models, a vision tower and a diffusion Transformer."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageClassification, AutoModelForMaskedLM, PreTrainedConfig

from bench.workloads import Workload

_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
_CONFIGS: dict[str, dict[str, Any]] = {
    "BERT-large": {"model_type": "bert", **_LARGE},
    "ModernBERT-base": {"model_type": "modernbert"},
    "ViT-L/16": {"model_type": "vit", "num_labels": 1000, **_LARGE},
}
_MASKED_SHARE, _TEXT_TOKENS = 0.15, 512


@dataclass(frozen=True)
class _Encoder(Workload):
    @property
    def is_causal(self) -> bool:
        return False

    @property
    def is_routed(self) -> bool:
        return False

    @property
    def drops(self) -> bool:
        return self.model == "BERT-large"

    def sites(self, spelled: bool, layerwise: bool) -> dict[str, int]:
        layers = 1 if layerwise else self.config().num_hidden_layers
        maps = ("gated", "rope") if self.model == "ModernBERT-base" else ("activation",)
        return dict.fromkeys(maps, layers) | {"layernorm": 2 * layers - 1, "residual": 2 * layers}

    def config(self) -> PreTrainedConfig:
        return AutoConfig.for_model(**_CONFIGS[self.model], num_hidden_layers=self.layers)

    def build(self, device: torch.device) -> torch.nn.Module:
        torch.manual_seed(0)
        auto = AutoModelForImageClassification if self.config().model_type == "vit" else AutoModelForMaskedLM
        with device:
            return auto.from_config(self.config(), dtype=self.compute_dtype(device)).train(self.training)

    def inputs(self, device: torch.device) -> dict[str, Any]:
        config, generator = self.config(), torch.Generator().manual_seed(0)
        if config.model_type == "vit":
            images = torch.randn(self.rows, 3, config.image_size, config.image_size, generator=generator)
            labels = torch.randint(config.num_labels, (self.rows,), generator=generator)
            return {"pixel_values": images.to(device, self.compute_dtype(device)), "labels": labels.to(device)}
        ids = torch.randint(1, config.vocab_size, (self.rows, self.length), generator=generator)
        shares = torch.linspace(0.25 if self.batch == "padded" else 1, 1, self.rows)
        real = torch.arange(self.length) < (shares * self.length).round()[:, None]
        labels = ids.where(real & (torch.rand(ids.shape, generator=generator) < _MASKED_SHARE), -100)
        mask = {"attention_mask": real.long().to(device)} if self.batch == "padded" else {}
        return {"input_ids": ids.to(device), "labels": labels.to(device)} | mask

    def step(self, model: torch.nn.Module, inputs: dict[str, Any]) -> Tensor:
        (loss := model(**inputs).loss).backward()
        return loss.detach()

    def rough_bytes(self) -> tuple[int, int]:
        config = self.config()
        layers = 2 * config.hidden_size * config.num_hidden_layers
        token = 20 * layers + 12 * getattr(config, "vocab_size", 0)
        return 16 * config.hidden_size * layers, self.rows * self.length * token


@dataclass(frozen=True)
class _Flux(_Encoder):
    """A third of its `layers` have two streams. `length` counts the image's tokens."""

    def sites(self, spelled: bool, layerwise: bool) -> dict[str, int]:
        config = self.config()
        streams = 2 * config.num_layers
        counts = {"layernorm": 2 * streams, "activation": streams, "residual": 2 * streams, "rope": 0}
        return {kind: count + config.num_single_layers for kind, count in counts.items()}

    def config(self) -> PreTrainedConfig:
        layers = self.layers or 0
        depths = {"num_hidden_layers": layers, "num_layers": layers // 3, "num_single_layers": layers - layers // 3}
        return PreTrainedConfig(hidden_size=3072, **depths)

    def build(self, device: torch.device) -> torch.nn.Module:
        from diffusers import FluxTransformer2DModel

        torch.manual_seed(0)
        config = self.config()
        with device:
            model = FluxTransformer2DModel(num_layers=config.num_layers, num_single_layers=config.num_single_layers)
        return torch.nn.Module.to(model, self.compute_dtype(device)).train(self.training)

    def inputs(self, device: torch.device) -> dict[str, Any]:
        generator, side = torch.Generator().manual_seed(0), round(self.length**0.5)
        shapes = {"hidden_states": (self.length, 64), "encoder_hidden_states": (_TEXT_TOKENS, 4096)}
        shapes |= {"pooled_projections": (768,), "timestep": ()}  # type: ignore[dict-item]
        inputs = {name: torch.randn(self.rows, *shape, generator=generator) for name, shape in shapes.items()}
        patch = torch.arange(self.length)
        inputs["img_ids"] = torch.stack((0 * patch, patch // side, patch % side), 1)
        inputs["txt_ids"] = torch.zeros(_TEXT_TOKENS, 3)
        return {name: x.to(device, self.compute_dtype(device)) for name, x in inputs.items()}

    def step(self, model: torch.nn.Module, inputs: dict[str, Any]) -> Tensor:
        with torch.set_grad_enabled(self.training):
            (velocity,) = model(**inputs, return_dict=False)
        if not self.training:
            return velocity
        (loss := F.mse_loss(velocity.float(), inputs["hidden_states"].float())).backward()
        return loss.detach()


ENCODERS: dict[str, Workload] = {
    "bert": (_bert := _Encoder("BERT-large", 32, 512, layers=12, batch="padded")),
    "bert-full": replace(_bert, batch="plain"),
    "modernbert": _Encoder("ModernBERT-base", 32, 512, layers=12),
    "vit": _Encoder("ViT-L/16", 128, 197, layers=12),
    "flux": (_flux := _Flux("FLUX.1", 1, 4096, layers=6)),
    "flux-inference": replace(_flux, training=False),
}

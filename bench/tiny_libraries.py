"""Two-layer versions of some Transformers in timm and diffusers. The extra ``bench`` installs both."""

from typing import Any

import torch

from bench.tiny_models import LAYERS, unsettled

_SIDE, _WIDTH, _HEADS, _HEAD, _TEXT, _WORDS = 64, 64, 4, 16, 32, 6

_VIT = {"img_size": _SIDE, "embed_dim": _WIDTH, "depth": LAYERS, "num_heads": _HEADS}
TIMM: dict[str, dict[str, Any]] = {
    "aimv2_large_patch14_224": _VIT | {"patch_size": 16},
    "beit_base_patch16_224": _VIT,
    "cait_xxs24_224": _VIT,
    "deit3_base_patch16_224": _VIT,
    "eva02_base_patch16_clip_224": _VIT,
    "swin_tiny_patch4_window7_224": {"img_size": _SIDE, "window_size": 4, "depths": (2, 1), "num_heads": (3, 6)},
    "vit_base_patch16_224": _VIT,
    "vit_base_patch16_dinov3": _VIT,
    "vit_base_patch16_rope_224": _VIT,
    "vit_base_patch16_siglip_224": _VIT,
    "vit_giant_patch14_dinov2": _VIT | {"patch_size": 16, "mlp_ratio": 4},
}

_BLOCKS = {"num_layers": LAYERS, "num_attention_heads": _HEADS, "attention_head_dim": _HEAD}
_LATENTS = {"sample_size": 8, "patch_size": 2, "in_channels": 4, "out_channels": 4}
_IMAGE, _PROMPT = (2, 4, 8, 8), (2, _WORDS, _TEXT)
DIFFUSERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "DiTTransformer2DModel": (_BLOCKS | _LATENTS, {"hidden_states": _IMAGE, "class_labels": torch.tensor([1, 2])}),
    "FluxTransformer2DModel": (
        _BLOCKS
        | {"num_single_layers": LAYERS, "in_channels": 8, "axes_dims_rope": (4, 6, 6)}
        | {"joint_attention_dim": _TEXT, "pooled_projection_dim": _TEXT},
        {"hidden_states": (2, 16, 8), "encoder_hidden_states": _PROMPT, "pooled_projections": (2, _TEXT)}
        | {"img_ids": (16, 3), "txt_ids": (_WORDS, 3)},
    ),
    "PixArtTransformer2DModel": (
        _BLOCKS | _LATENTS | {"cross_attention_dim": _WIDTH, "caption_channels": _TEXT},
        {"hidden_states": _IMAGE, "encoder_hidden_states": _PROMPT},
    ),
    "SD3Transformer2DModel": (
        _BLOCKS
        | _LATENTS
        | {"joint_attention_dim": _TEXT, "pooled_projection_dim": _TEXT, "caption_projection_dim": _WIDTH},
        {"hidden_states": _IMAGE, "encoder_hidden_states": _PROMPT, "pooled_projections": (2, _TEXT)},
    ),
    "WanTransformer3DModel": (
        _BLOCKS | {"in_channels": 4, "out_channels": 4, "text_dim": _TEXT, "ffn_dim": 96, "rope_max_seq_len": 8},
        {"hidden_states": (2, 4, 2, 8, 8), "encoder_hidden_states": _PROMPT},
    ),
}
"""Each class's settings, and its inputs or their shapes."""


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def timm_model(family: str, **overrides: Any) -> torch.nn.Module:
    import timm

    torch.manual_seed(0)
    return unsettled(timm.create_model(family, num_classes=10, drop_path_rate=0.0, **TIMM[family] | overrides))


def timm_batch(_: Any) -> dict[str, Any]:
    return {"x": _random((2, 3, _SIDE, _SIDE))}


def diffusers_model(family: str, **overrides: Any) -> torch.nn.Module:
    """In evaluation mode, since DiT drops its labels at random in training."""
    import diffusers

    torch.manual_seed(0)
    return unsettled(getattr(diffusers, family)(**DIFFUSERS[family][0] | overrides)).eval()


def diffusers_batch(model: Any) -> dict[str, Any]:
    inputs = {name: _random(x) if isinstance(x, tuple) else x for name, x in DIFFUSERS[type(model).__name__][1].items()}
    return inputs | {"timestep": torch.tensor([0.25, 0.75]), "return_dict": False}

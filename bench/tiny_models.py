"""A two-layer version of any model in transformers, with no weight left at a value that hides a bug."""

from typing import Any

import torch
import transformers

LAYERS = 2
VOCABULARY = 131
_WIDTH, _HEADS, _HEAD = 64, 4, 16
_PATCHES = 4
"""Along each side of an image."""

_SIZES: dict[Any, str] = {
    LAYERS: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_blocks depth",
    _WIDTH: "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size d_embed n_positions max_position_embeddings "
    "out_hidden_size",
    96: "intermediate_size ffn_dim n_inner d_inner dff d_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    _HEADS: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads linear_num_key_heads "
    "linear_num_value_heads index_n_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "zero_expert_num sliding_window",
    _HEAD: "head_dim d_head dim_head kv_channels attention_head_size v_head_dim global_head_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim mamba_d_head mamba_head_dim hidden_size_per_layer_input",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim state_size mamba_d_state ssm_state_size mamba_n_heads "
    "mamba_num_heads chunk_size mamba_chunk_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input entity_vocab_size",
    -1: "vision_feature_layer",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()} | dict.fromkeys(
    ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"), 2
)
_DERIVED_IF_NONE = ("head_dim", "q_lora_rank", "sliding_window", "rotary_dim")
_SPARSE_INDEX = {
    **{"indexer_n_heads": _HEADS, "indexer_kv_heads": 1, "indexer_head_dim": _HEAD},
    **{"indexer_budget": 8, "indexer_compress_ratio": 2},
}
_TWO_HYBRID_LAYERS = {
    "layers_block_type": ["hybrid"] * LAYERS,
    "attention_hidden_size": 2 * _WIDTH,
    "attention_head_dim": 2 * _HEAD,
}
_SECTIONED_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_SECTIONED = ("glm46v", "glm4v", "glm_ocr", "glmga", "paddleocr_vl", "qwen2_5_vl", "qwen2_vl")
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    **{family: {"head_dim": _HEAD} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{family: _SPARSE_INDEX for family in ("qwen4_exp", "qwen4_exp_text")},
    **{family: _TWO_HYBRID_LAYERS for family in ("zamba", "zamba2")},
    **{family: {"text_config.rope_parameters": _SECTIONED_ROPE} for family in _SECTIONED},
    "blt": {"encoder_hash_byte_group_vocab": VOCABULARY, "hidden_size_global": _WIDTH, "cross_attn_k": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONED_ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dots1": {"n_shared_experts": 1},
    "esm": {"pad_token_id": 1, "mask_token_id": 2, "position_embedding_type": "rotary"},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3": {"mm_tokens_per_image": 4},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
"""What the rules above get wrong, for the configuration and those inside it, or for the one before a dot."""
_RANDOM_IN_TRAINING = ("phimoe",)


def tiny_config(family: str, *, causal: bool, **overrides: Any) -> transformers.PreTrainedConfig:
    default = transformers.AutoConfig.for_model(family)
    return type(default)(**_shrunk(default, _EXCEPTIONS.get(family, {}), causal) | overrides)


def _shrunk(default: transformers.PreTrainedConfig, exceptions: dict[str, Any], causal: bool) -> dict[str, Any]:
    stored = default.to_dict()
    depth = next((stored[name] for name in _SIZES[LAYERS].split() if isinstance(stored.get(name), int)), None)
    if isinstance(stored.get("depths"), list | tuple):  # Its stages' widths depend on each other, and stay.
        return _without_dropout(stored) | {"depths": [min(n, 2 - bool(i)) for i, n in enumerate(stored["depths"])]}
    options = _without_dropout(stored)
    for name, value in stored.items():
        nested = getattr(default, name, None) if name in default.sub_configs else None
        if isinstance(nested, transformers.PreTrainedConfig):
            own = {key.removeprefix(f"{name}."): exception for key, exception in exceptions.items()}
            own = {key: exception for key, exception in own.items() if hasattr(nested, key)}
            options[name] = _shrunk(nested, own, causal) | {"model_type": nested.model_type}
        elif name in _SMALL and (isinstance(value, int) or (value is None and name not in _DERIVED_IF_NONE)):
            options[name] = _SMALL[name]
        elif name == "num_key_value_heads":
            options[name] = (
                _HEADS if "kv_lora_rank" in stored or value in (None, stored.get("num_attention_heads")) else 2
            )
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= VOCABULARY:
            options[name] = 0
        elif name == "image_size" and isinstance(value, int) and isinstance(stored.get("patch_size"), int):
            options[name] = _PATCHES * stored["patch_size"]
        elif name == "is_decoder" and causal:
            options[name] = True
        elif isinstance(value, list) and len(value) == depth:
            # One layer of the first type, and one of another if there is any.
            options[name] = [value[0], next((item for item in value if item != value[0]), value[0])]
    if "qk_rope_head_dim" in options and "head_dim" in options:
        del options["head_dim"]
    return options | {key: exception for key, exception in exceptions.items() if "." not in key}


def _without_dropout(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: 0.0 for name, value in stored.items() if "drop" in name and isinstance(value, float)}


def tiny_model(family: str, head: str = "CausalLM", **overrides: Any) -> torch.nn.Module:
    """In fp32 and in training mode, with no dropout. `head` ends the name of one of transformers' ``AutoModelFor``."""
    auto = getattr(transformers, f"AutoModelFor{head}")
    config = tiny_config(family, causal=head == "CausalLM", **overrides)
    config.architectures = []  # Where a type has several classes for one task, this takes the first.
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > 30e6:
        raise ValueError(f"the shrunk configuration still has {size:,} parameters")
    torch.manual_seed(0)
    return unsettled(auto.from_config(config, dtype=torch.float32)).train(family not in _RANDOM_IN_TRAINING)


def unsettled(model: torch.nn.Module) -> torch.nn.Module:
    """Moves gains away from one, and biases and weights away from zero."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.2 if parameter.dim() == 1 else 0.08)
    return model


def tiny_batch() -> dict[str, Any]:
    ids = torch.randint(3, VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "labels": ids.clone(), "use_cache": False}

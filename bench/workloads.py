"""The models and batches of the whole-step benchmark. Weights are random, and nothing is downloaded."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from bench.four_bit import quantise

# The layers of SmolLM2-135M, Llama-3.2-1B, Llama-3-8B and Llama-3-70B: MLP width, head size, KV heads, and how many.
_SWEPT = {576: (1536, 64, 3, 2), 2048: (8192, 64, 8, 2), 4096: (14336, 128, 8, 2), 8192: (28672, 128, 8, 1)}

MODELS: dict[str, dict[str, Any]] = {
    "Llama-3.2-1B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "Llama-3-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    },
    "Qwen3-1.7B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "Gemma-2-2B": {
        "model_type": "gemma2",
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "gpt-oss-20b with a small vocabulary": {
        "model_type": "gpt_oss",
        "vocab_size": 16384,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "tie_word_embeddings": False,
    },
    "Qwen3-30B-A3B with a small vocabulary": {
        "model_type": "qwen3_moe",
        "vocab_size": 16384,
        "hidden_size": 2048,
        "intermediate_size": 768,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    },
    "Mixtral-8x7B": {
        "model_type": "mixtral",
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "tie_word_embeddings": False,
    },
    "GPT-2 medium": {"model_type": "gpt2", "vocab_size": 50257, "n_embd": 1024, "n_layer": 24, "n_head": 16},
    **{
        f"Llama of width {width}": {
            "model_type": "llama",
            "vocab_size": 4 * width,
            "hidden_size": width,
            "intermediate_size": inner,
            "num_hidden_layers": layers,
            "num_attention_heads": width // head,
            "num_key_value_heads": kv,
            "head_dim": head,
            "tie_word_embeddings": True,
        }
        for width, (inner, head, kv, layers) in _SWEPT.items()
    },
    "tiny Llama": {
        "model_type": "llama",
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "tie_word_embeddings": True,
    },
}

_LORA_RANK, _QLORA_DROPOUT = 16, 0.05
_DOCUMENTS_PER_ROW = 8
_SKEW = 10
"""With scores that are this much wider, 12 of 128 experts take about 5 of a token's 8 places."""
_CHAT_SHARES, _PROMPT_SHARE = (1, 0.73, 0.54, 0.44, 0.34, 0.29, 0.22, 0.15), 0.4
"""The real tokens of each row, and those of them that have no label."""


@dataclass(frozen=True)
class Workload:
    """One step with `use_cache=False`: forward and backward with no optimizer, or a prefill of the last logits."""

    model: str
    rows: int
    length: int
    layers: int | None = None
    batch: Literal["plain", "ones", "padded", "packed", "chat"] = "plain"
    training: bool = True
    checkpointing: bool = False
    autocast: bool = False
    """The trained parameters are fp32, and the step runs under bf16 autocast."""
    lora: bool = False
    qlora: bool = False
    """With `lora`: the layers are in NF4, and the adapters in fp32 with dropout."""
    attention: Literal["sdpa", "eager"] = "sdpa"
    """Only ``eager`` has sinks and soft caps."""
    skewed: bool = False
    """A tenth of the experts get over half of the rows."""

    @property
    def is_causal(self) -> bool:
        """Whether dropping the mask for `is_causal` leaves the result the same."""
        whole = self.batch in ("plain", "ones") and self.attention == "sdpa"
        return whole and self.length <= MODELS[self.model].get("sliding_window", self.length)

    @property
    def is_routed(self) -> bool:
        return "num_local_experts" in MODELS[self.model]

    @property
    def drops(self) -> bool:
        return self.qlora or MODELS[self.model]["model_type"] == "gpt2"

    def sites(self, spelled: bool, layerwise: bool) -> dict[str, int]:
        """The fewest of each kind that must fuse."""
        config = self.config()
        layers = 1 if layerwise else config.num_hidden_layers
        counts = {"attention" if spelled else "mask": layers, "loss": int(self.training), "rows": int(self.training)}
        if config.model_type == "gpt2":  # transformers breaks the graph before its loss.
            return counts | {"loss": 0, "activation": layers, "layernorm": 2 * layers, "residual": 2 * layers}
        counts |= dict.fromkeys(("rope", "experts") if self.is_routed else ("gated",), layers)
        if config.model_type == "llama":
            counts |= {"rope": layers, "rmsnorm": 2 * layers + (self.training and not layerwise)}
            counts |= {"residual": 2 * layers}
        return counts

    def describe(self) -> str:
        notes = [name for name in ("checkpointing", "autocast", "lora", "qlora", "skewed") if getattr(self, name)]
        notes += [] if self.batch == "plain" else [f"{self.batch} batch"]
        size = f"{self.config().num_hidden_layers} layers, {self.rows} x {self.length} tokens"
        return ", ".join([self.model, size, "training" if self.training else "prefill", *notes])

    def config(self) -> PreTrainedConfig:
        overrides: dict[str, Any] = {"num_hidden_layers": self.layers} if self.layers else {}
        return AutoConfig.for_model(**MODELS[self.model] | overrides, use_cache=False)

    def compute_dtype(self, device: torch.device) -> torch.dtype:
        return torch.bfloat16 if device.type == "cuda" or self.autocast else torch.float32

    def build(self, device: torch.device) -> torch.nn.Module:
        torch.manual_seed(0)
        dtype = torch.float32 if self.autocast and not self.lora else self.compute_dtype(device)
        with device:
            model = AutoModelForCausalLM.from_config(self.config(), dtype=dtype, attn_implementation=self.attention)
        for layer in model.model.layers if self.skewed else ():
            layer.mlp.gate.weight.data[: layer.mlp.gate.num_experts // 10] *= _SKEW
        if self.lora:
            from peft import LoraConfig, get_peft_model

            dropout = _QLORA_DROPOUT * self.qlora
            adapters = LoraConfig(
                r=_LORA_RANK, lora_alpha=_LORA_RANK, lora_dropout=dropout, target_modules="all-linear"
            )
            model = quantise(model) if self.qlora else model
            model = get_peft_model(model, adapters, autocast_adapter_dtype=self.autocast or self.qlora)
            # With the usual zeros for B, every A would have a zero gradient, and nothing to disagree about.
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(parameter, std=0.02)
        return model.train(self.training)

    def inputs(self, device: torch.device) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(1, MODELS[self.model]["vocab_size"], (self.rows, self.length), generator=generator)
        position = torch.arange(self.length).expand_as(ids)
        tensors: dict[str, Tensor] = {"input_ids": ids, "labels": ids.clone()}
        if self.batch == "ones":
            tensors["attention_mask"] = torch.ones_like(ids)
        elif self.batch == "padded":
            real = position < (torch.linspace(0.25, 1, self.rows) * self.length).round()[:, None]
            tensors["attention_mask"] = real.long()
            tensors["labels"][~real] = -100
        elif self.batch == "chat":
            real = (torch.tensor((_CHAT_SHARES * self.rows)[: self.rows]) * self.length).round()[:, None]
            tensors["attention_mask"] = (position < real).long()
            tensors["labels"][(position >= real) | (position < real * _PROMPT_SHARE)] = -100
        elif self.batch == "packed":
            starts = torch.rand(ids.shape, generator=generator) < _DOCUMENTS_PER_ROW / self.length
            tensors["position_ids"] = position - (position * starts).cummax(1).values
            tensors["labels"][starts] = -100
        inputs: dict[str, Any] = {name: each.to(device) for name, each in tensors.items()} | {"use_cache": False}
        if not self.training:
            del inputs["labels"]
            inputs["logits_to_keep"] = 1
        return inputs

    def step(self, model: torch.nn.Module, inputs: dict[str, Any]) -> Tensor:
        """Only the loss outlives the forward, as in ``model(**inputs).loss.backward()``."""
        with torch.autocast(inputs["input_ids"].device.type, torch.bfloat16, enabled=self.autocast):
            if not self.training:
                with torch.no_grad():
                    return model(**inputs).logits
            loss = model(**inputs).loss
        loss.backward()
        return loss.detach()

    def rough_bytes(self) -> tuple[int, int]:
        """The weights, and what an eager step needs beside them: enough to decide how many processes fit on a GPU."""
        c = self.config()
        if c.model_type == "gpt2":
            c.head_dim, c.num_key_value_heads, c.intermediate_size = c.n_embd // c.n_head, c.n_head, 4 * c.n_embd
        attention = 2 * c.head_dim * (c.num_attention_heads + c.num_key_value_heads)
        inner = c.intermediate_size * getattr(c, "num_local_experts", 1)
        width = c.vocab_size * (2 - c.tie_word_embeddings) + c.num_hidden_layers * (attention + 3 * inner)
        weights = c.hidden_size * width * (4 if self.autocast and not self.lora else 2)
        layer = (40 if c.model_type == "gemma2" else 24) * c.hidden_size + 8 * c.intermediate_size
        layer += 8 * c.num_attention_heads * self.length * (self.attention == "eager")
        kept = 2 if self.checkpointing else c.num_hidden_layers
        token = 12 * c.vocab_size + kept * layer if self.training else layer
        return weights, weights + self.rows * self.length * token


_1B = Workload("Llama-3.2-1B", 4, 4096)
_8B = Workload("Llama-3-8B", 4, 2048, layers=8)
_MOE = Workload("Qwen3-30B-A3B with a small vocabulary", 4, 4096, layers=4)
_TINY = Workload("tiny Llama", 2, 32)

WORKLOADS = {
    "1b": _1B,
    "8b-8l": _8B,
    "8b-8l-prefill": replace(_8B, training=False),
    "1b-prefill": replace(_1B, training=False),
    "1b-ones": replace(_1B, batch="ones"),
    "1b-padded": replace(_1B, batch="padded"),
    "1b-packed": replace(_1B, batch="packed"),
    "1b-512": replace(_1B, rows=1, length=512),
    "1b-checkpointing": replace(_1B, checkpointing=True),
    "1b-autocast": replace(_1B, autocast=True),
    "1b-lora": replace(_1B, lora=True),
    "1b-lora-autocast": replace(_1B, lora=True, autocast=True),
    "qwen3": Workload("Qwen3-1.7B", 4, 2048),
    "chat": replace(_1B, rows=8, length=2048, batch="chat"),
    "chat-short": replace(_1B, rows=64, length=256, batch="chat"),
    "qlora": replace(_1B, rows=8, length=2048, lora=True, qlora=True),
    "qlora-autocast": replace(_1B, rows=8, length=2048, lora=True, qlora=True, autocast=True),
    "long": replace(_1B, rows=1, length=32768, checkpointing=True),
    "gemma2": Workload("Gemma-2-2B", 2, 4096, attention="eager"),
    "oss-2l": Workload("gpt-oss-20b with a small vocabulary", 2, 4096, layers=2, attention="eager"),
    "moe-4l": _MOE,
    "moe-4l-skewed": replace(_MOE, skewed=True),
    "gpt2": Workload("GPT-2 medium", 16, 1024),
    "mixtral-2l": Workload("Mixtral-8x7B", 4, 2048, layers=2),
}
SWEEP = {
    f"{width}@{tokens}": Workload(f"Llama of width {width}", max(1, tokens // 2048), min(tokens, 2048))
    for width in _SWEPT
    for tokens in (16, 128, 512, 2048, 8192, 65536)
}
QUICK_WORKLOADS = {
    "tiny": _TINY,
    "tiny-padded": replace(_TINY, batch="padded"),
    "tiny-qlora": replace(_TINY, lora=True, qlora=True),
}

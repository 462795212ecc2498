"""Sets a model up as it would be fine-tuned, and says how to call it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.cli import quantised
from coda_inductor.cli.checkpoint import Checkpoint, import_peft
from coda_inductor.cli.problem import Problem, cause

_SHORTEST_SHARE, _IGNORED = 0.25, -100
_LORA_DROPOUT, _LORA_SIZE = 0.05, 0.02


class Request(NamedTuple):
    """The options that both commands share. None stands for a default that depends on the device, or for none."""

    model: str
    batch: int
    length: int | None
    train: bool
    dtype: str | None
    lora: int | None
    padding: str | None
    checkpointing: bool


class Workload:
    def __init__(self, request: Request, *, on_gpu: bool) -> None:
        self.request, self.train = request, request.train
        self.dtype_name = request.dtype or ("bfloat16" if on_gpu else "float32")
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        if request.checkpointing and not request.train:
            raise Problem("--checkpointing does nothing under --inference")
        self.checkpoint = Checkpoint(request.model)
        self.name, self.quantisation = self.checkpoint.name, self.checkpoint.quantisation
        if request.lora and self.checkpoint.adapter is not None:
            raise Problem(f"{self.name} is an adapter already, so leave --lora out")
        limit = getattr(self.checkpoint.config.get_text_config(), "max_position_embeddings", None)
        usual = 2048 if on_gpu else 128
        self.length = request.length or (min(usual, limit) if isinstance(limit, int) and limit > 1 else usual)

    def __str__(self) -> str:
        request, mode = self.request, "training" if self.train else "inference"
        notes = {
            "text only": self.checkpoint.sees_images,
            "with its adapter": self.checkpoint.adapter,
            f"LoRA of rank {request.lora}": request.lora,
            f"padded ({request.padding})": request.padding,
            "checkpointed": request.checkpointing,
        }
        plain = f"{self.name}: {mode} in {self.dtype_name}, {request.batch} x {self.length} tokens"
        return ", ".join([plain, *(note for note, holds in notes.items() if holds)])

    def settings(self) -> dict[str, Any]:
        return self.request._asdict() | {"model": self.name, "dtype": self.dtype_name, "length": self.length}

    def untrained(self, device: str) -> Any:
        """On the meta device, its layers act as the checkpoint's quantised ones would."""
        model = self.checkpoint.untrained(device, self.dtype)
        if self.quantisation and device == "meta":
            quantised.imitate(model, self.quantisation)
        return self._set_up(model, self.checkpoint.adapter)

    def pretrained(self, device: str) -> Any:
        return self._set_up(self.checkpoint.pretrained(device, self.dtype), None)

    def _set_up(self, model: Any, adapter: Any) -> Any:
        if rank := self.request.lora:
            peft = import_peft()
            adapter = peft.LoraConfig(r=rank, lora_alpha=rank, lora_dropout=_LORA_DROPOUT, target_modules="all-linear")
        try:
            model = model if adapter is None else _adapted(model, adapter)
            if self.request.checkpointing:
                enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
                enable({"use_reentrant": False})
                model.disable_input_require_grads()  # Only the reentrant kind needs that hook, which breaks the graph.
        except Exception as error:
            raise Problem(f"cannot set up {self}: {cause(error)}") from error
        return model

    def inputs(self, device: str) -> dict[str, Any]:
        """Padded sequences get shorter evenly, and the first is whole."""
        vocabulary, size = self.checkpoint.config.get_text_config().vocab_size, (self.request.batch, self.length)
        ids = torch.randint(vocabulary, size, device=device)
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False} | ({"labels": ids} if self.train else {})
        if self.request.padding:
            lengths = (torch.linspace(1, _SHORTEST_SHARE, size[0], device=device) * self.length).clamp_min(2)
            real = torch.arange(self.length, device=device) < lengths[:, None]
            inputs |= {"attention_mask": real.long()} | ({"labels": ids.where(real, _IGNORED)} if self.train else {})
        return inputs

    def forward(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """The loss in training, and otherwise the logits."""
        with torch.set_grad_enabled(self.train), private.tracing_through_checkpoints():
            result = model(**inputs)
        return result.loss if self.train else result.logits


def _adapted(model: Any, settings: Any) -> Any:
    """With the usual zeros for B, no A would have a gradient to compare."""
    model = import_peft().get_peft_model(model, settings)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=_LORA_SIZE)
    return model


def without_dropout(model: Any) -> Any:
    """Two kinds of layer stay in training mode: only there is one checkpointed, and a 4-bit one not repacked."""
    for module in model.eval().modules():
        if getattr(module, "gradient_checkpointing", False) or hasattr(module, "quant_state"):
            rates = (name for name, value in vars(module).items() if "drop" in name and isinstance(value, float))
            vars(module).update(dict.fromkeys(rates, 0.0), training=True)
    return model

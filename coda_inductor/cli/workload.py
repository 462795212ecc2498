"""Loads a model, and says how to call it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_inductor.cli import quantised
from coda_inductor.cli.problem import Problem, cause


class Request(NamedTuple):
    """The options that both commands share. None stands for a default that depends on the device."""

    model: str
    batch: int
    length: int | None
    train: bool
    dtype: str | None


class Workload:
    def __init__(self, request: Request, *, on_gpu: bool) -> None:
        self.name, self.batch, self.train = request.model, request.batch, request.train
        self.dtype_name = request.dtype or ("bfloat16" if on_gpu else "float32")
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        self._transformers = _import_transformers()
        self._config = self._read_config()
        limit = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        self.quantisation = quantised.settings_of(self._config)
        usual = 2048 if on_gpu else 128
        self.length = request.length or (min(usual, limit) if isinstance(limit, int) and limit > 1 else usual)

    def __str__(self) -> str:
        mode = "training" if self.train else "inference"
        return f"{self.name}: {mode} in {self.dtype_name}, {self.batch} x {self.length} tokens"

    def settings(self) -> dict[str, Any]:
        sizes = {"batch": self.batch, "length": self.length}
        return {"model": self.name, "train": self.train, "dtype": self.dtype_name, **sizes}

    def untrained(self, device: str) -> torch.nn.Module:
        try:
            with torch.device(device):
                return self._transformers.AutoModelForCausalLM.from_config(self._config, dtype=self.dtype)
        except Exception as error:  # a model's constructor raises anything for values that it did not expect
            raise Problem(f"cannot build a model from the config.json of {self.name}: {cause(error)}") from error

    def pretrained(self, device: str) -> torch.nn.Module:
        try:
            model = self._transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype)
            return model.to(device)
        except Exception as error:
            why = cause(error)
            raise Problem(f"cannot load the weights of {self.name} (--random-weights needs none): {why}") from error

    def tokens(self, device: str) -> Tensor:
        return torch.randint(self._config.get_text_config().vocab_size, (self.batch, self.length), device=device)

    def forward(self, model: Any, tokens: Tensor) -> Tensor:
        """The loss in training, and otherwise the logits."""
        with torch.set_grad_enabled(self.train):
            if self.train:
                return model(input_ids=tokens, labels=tokens, use_cache=False).loss
            return model(input_ids=tokens, use_cache=False).logits

    def _read_config(self) -> Any:
        path = Path(self.name).expanduser()
        local = os.path.exists(path)
        if local:
            self.name = str(path.parent if path.name == "config.json" else path)
            if not Path(self.name, "config.json").is_file():
                raise Problem(f"{self.name} is no folder with a config.json")
        elif self.name.startswith((".", "~")) or path.is_absolute():
            raise Problem(f"the folder {self.name} does not exist")
        try:
            config = self._transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:  # from JSON, validation, the network and the Hub, with no common type
            what = "cannot read the config.json of" if local else "found no folder and no readable Hub model named"
            raise Problem(f"{what} {self.name}: {cause(error)}") from error
        if type(config) not in self._transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise Problem(f"{self.name} is a {config.model_type} model, which is no causal language model")
        return config


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise Problem(f"this command needs transformers (pip install transformers): {cause(error)}") from error
    transformers.logging.set_verbosity_error()
    return transformers

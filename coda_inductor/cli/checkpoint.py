"""Finds a model by its name or folder, and builds or loads it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from coda_inductor.cli import quantised
from coda_inductor.cli.problem import Problem, cause

_ADAPTER = "adapter_config.json"


class Checkpoint:
    """A causal language model, a vision-language one, or an adapter for either."""

    def __init__(self, name: str) -> None:
        self._transformers = _import_transformers()
        self.name = self._base = _located(name)
        self.adapter = self._read_adapter()
        if self.adapter is not None:
            self._base = self._base_of(self.adapter)
        self.config = self._read_config()
        self.quantisation = quantised.settings_of(self.config)
        is_causal = type(self.config) in self._transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        has_vision = type(self.config) in self._transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if not (is_causal or has_vision):
            kind = self.config.model_type
            raise Problem(f"{self._base} is a {kind} model, which is no causal language or vision-language model")
        # Some types have a class for text alone. An adapter's keys are those of the whole model.
        self.sees_images = has_vision and (not is_causal or self.adapter is not None)
        self._auto = getattr(
            self._transformers, "AutoModelForImageTextToText" if self.sees_images else "AutoModelForCausalLM"
        )

    def untrained(self, device: str, dtype: torch.dtype) -> Any:
        """Without the adapter."""
        try:
            with torch.device(device):
                return self._auto.from_config(self.config, dtype=dtype)
        except Exception as error:  # a model's constructor raises anything for values that it did not expect
            raise Problem(f"cannot build a model from the config.json of {self._base}: {cause(error)}") from error

    def pretrained(self, device: str, dtype: torch.dtype) -> Any:
        """With the adapter."""
        try:
            placed = {"device_map": device} if self.quantisation else {}  # Most quantised layers cannot be moved.
            model = self._auto.from_pretrained(self._base, dtype=dtype, trust_remote_code=False, **placed)
            model = model if placed else model.to(device)
            if self.adapter is None:
                return model
            return import_peft().PeftModel.from_pretrained(model, self.name, is_trainable=True)
        except Exception as error:
            why = cause(error)
            raise Problem(f"cannot load the weights of {self.name} (--random-weights needs none): {why}") from error

    def _read_adapter(self) -> Any:
        try:
            found = self._transformers.utils.find_adapter_config_file(self.name)
        except Exception:  # Reading config.json fails in the same way, and says why.
            return None
        if not found:
            return None
        peft = import_peft()
        try:
            return peft.PeftConfig.from_pretrained(self.name, inference_mode=False)
        except Exception as error:
            raise Problem(f"cannot read the {_ADAPTER} of {self.name}: {cause(error)}") from error

    def _base_of(self, adapter: Any) -> str:
        if Path(self.name, "config.json").is_file():
            return self.name
        if not adapter.base_model_name_or_path:
            raise Problem(f"the {_ADAPTER} of {self.name} has no base_model_name_or_path")
        try:
            return _located(adapter.base_model_name_or_path)
        except Problem as problem:
            raise Problem(f"cannot find the model that {self.name} adapts: {problem}") from problem

    def _read_config(self) -> Any:
        try:
            return self._transformers.AutoConfig.from_pretrained(self._base, trust_remote_code=False)
        except Exception as error:  # from JSON, validation, the network and the Hub, with no common type
            local = os.path.exists(self._base)
            what = "cannot read the config.json of" if local else "found no folder and no readable Hub model named"
            raise Problem(f"{what} {self._base}: {cause(error)}") from error


def _located(name: str) -> str:
    """The folder, if `name` is one or its settings' file. Otherwise a name for the Hub."""
    path, files = Path(name).expanduser(), ("config.json", _ADAPTER)
    if not os.path.exists(path):
        if name.startswith((".", "~")) or path.is_absolute():
            raise Problem(f"the folder {name} does not exist")
        return name
    folder = path.parent if path.name in files else path
    if not any((folder / file).is_file() for file in files):
        raise Problem(f"{folder} is no folder with a config.json or an {_ADAPTER}")
    return str(folder)


def _import_transformers() -> Any:
    with _needing("transformers"):
        import transformers
    transformers.logging.set_verbosity_error()
    return transformers


def import_peft() -> Any:
    with _needing("peft"):
        import peft
    return peft


@contextmanager
def _needing(library: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Problem(f"this command needs {library} (pip install {library}): {cause(error)}") from error

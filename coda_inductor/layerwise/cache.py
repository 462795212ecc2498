"""Key-value caches. A layer looks itself up in one by its number, for which Dynamo would compile each layer apart."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def among(arguments: Iterable[Any]) -> Any:
    """The cache, known by the methods that transformers gives it, or None."""
    return next((x for x in arguments if hasattr(type(x), "update") and hasattr(type(x), "get_seq_length")), None)


def grows_from_nothing(cache: Any) -> bool:
    """Whether each layer's first update will give back the keys and values that it is given."""
    if not isinstance(getattr(cache, "layers", None), list) or getattr(cache, "is_compileable", True):
        return False
    return all(getattr(layer, "is_initialized", None) is False for layer in cache.layers)


class Deferring:
    """Stands in for a cache that `grows_from_nothing`. Updates wait until the layer ends, or asks for anything else."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._waiting: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._waiting.append(((keys, values, *args), kwargs))
        return keys, values

    def settled(self) -> Any:
        while self._waiting:
            args, kwargs = self._waiting.pop(0)
            if self._cache.update(*args, **kwargs)[0].shape != args[0].shape:
                raise RuntimeError(
                    "A layer has updated a part of its cache that was filled already, which coda_inductor.compile did "
                    "not expect in the first step. Pass use_cache=False, or use torch.compile(model, backend='coda')."
                )
        return self._cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self.settled(), name)

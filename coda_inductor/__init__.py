"""The ``coda`` backend of ``torch.compile``, which PyTorch finds through an entry point, and `compile` for trainers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coda_inductor.layerwise.install import compile

__all__ = ["compile"]


def __getattr__(name: str) -> Any:
    """The command line's help and a warm kernel cache should not wait for PyTorch's compiler to load."""
    if name != "compile":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from coda_inductor.layerwise.install import compile

    return compile

"""The backend's own options, from ``torch.compile(options=...)`` and the environment."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from coda_inductor.findings import KINDS, Kind
from coda_inductor.lowering.choice import KERNELS

_CHOICES = {
    "kernels": KERNELS,
    "padding": ("exact", "skip"),
    "logits": ("stored", "lazy"),
    "precision": ("model", "fp8"),
}
"""The values of each, the default first."""
NAMES = ("coda.kernels", "coda.disable", "coda.dump", "coda.padding", "coda.logits", "coda.precision")

_Word = TypeVar("_Word", bound=str)


@dataclass(frozen=True)
class Options:
    kernels: str = "auto"
    disable: frozenset[Kind] = frozenset()
    dump: Path | None = None
    padding: str = "exact"
    logits: str = "stored"
    precision: str = "model"


def split(given: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """Our options, where one that is given beats its variable, and the rest, which are Inductor's."""
    ours, others = {}, {}
    for name, value in (given or {}).items():
        if name.strip().lower().startswith("coda."):
            ours[_one_of(NAMES, name, "option")] = value
        else:
            others[name] = value
    (disable, disable_from), (dump, dump_from) = _lookup("coda.disable", ours), _lookup("coda.dump", ours)
    if isinstance(disable, str) or not isinstance(disable, Iterable):
        disable = str(disable).split(",")
    if not isinstance(dump, str | os.PathLike):
        raise ValueError(f"{dump_from} is the path of a directory, not {dump!r}")
    dump = os.fspath(dump).strip()
    chosen = {}
    for name, valid in _CHOICES.items():
        value, given_as = _lookup(f"coda.{name}", ours)
        chosen[name] = _one_of(valid, str(value).strip() or valid[0], f"value of {given_as}")
    kinds = frozenset(_one_of(KINDS, kind, f"kind in {disable_from}") for kind in map(str, disable) if kind.strip())
    options = Options(disable=kinds, dump=Path(dump).expanduser().absolute() if dump else None, **chosen)
    return options, others


def _lookup(name: str, given: Mapping[str, Any]) -> tuple[Any, str]:
    """A value, and the name under which the user gave it."""
    if name in given:
        return "" if given[name] is None else given[name], name
    variable = name.replace(".", "_").upper()
    return os.environ.get(variable, ""), variable


def _one_of(valid: Sequence[_Word], word: str, what: str) -> _Word:
    for candidate in valid:
        if candidate == word.strip().lower():
            return candidate
    raise ValueError(f"Unknown {what}: {word!r}. The valid ones are {', '.join(valid)}.")

"""Lets layers that are compiled one by one classify their mask once, and so wait for the GPU once in a forward."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor

from coda_inductor import torch_private as private

_Found = TypeVar("_Found")

Masks = dict[tuple[Any, ...], tuple[list[Callable[[], Any]], Any]]
"""What was found of each mask, and its sources. The owner clears it before each forward: versions miss some writes."""

_current: ContextVar[Masks | None] = ContextVar("masks", default=None)


@contextmanager
def through(masks: Masks) -> Iterator[None]:
    token = _current.set(masks)
    try:
        yield
    finally:
        _current.reset(token)


def recall(find: Callable[[], _Found], recipe: str, sizes: Sequence[int], sources: Sequence[Tensor]) -> _Found:
    """What `find` gives for the mask that this `recipe` makes of these `sizes` and `sources`."""
    masks = _current.get()
    if masks is None or not recipe:
        return find()
    key = (recipe, *sizes, *((id(x), None if x.is_inference() else private.write_count(x)) for x in sources))
    known = masks.get(key)  # once, since another thread's forward may clear them
    if known is None or not all(source() is not None for source in known[0]):
        known = masks[key] = [weakref.ref(x) for x in sources], find()
    return known[1]

"""The route of a mask that is a constant. Making the mask loads a dozen of PyTorch's kernels, so it is kept on disk."""

import hashlib
from pathlib import Path

import torch

from coda_inductor import files
from coda_inductor import torch_private as private
from coda_inductor.attention.inserted import as_rows
from coda_inductor.attention.origin import Recipe
from coda_inductor.attention.structure import Route, recover, spans

_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


def route(recipe: Recipe, queries: int, keys: int) -> Route | None:
    """None if padded queries need a call of their own."""
    file = files.path((recipe.fingerprint(), queries, keys, _SOURCES, torch.__version__), ".route")
    if not (name := files.read(file).decode()):
        with private.real_tensors():
            found = spans(as_rows(recipe.evaluate())).cpu()
            header = recover(found, found.shape[1], queries, keys).header
        name = "padded" if header.padded else header.route.name
        files.write(file, name.encode())
    return Route.__members__.get(name)

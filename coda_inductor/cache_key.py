"""What a compiled graph depends on that PyTorch's own cache key does not see, such as a region's backward."""

import functools
import hashlib
from importlib import metadata

import torch

from coda_inductor import fingerprint
from coda_inductor.options import Options
from coda_inductor.transform import Transformed

_LIBRARIES = ("triton", "nvidia-cutlass-dsl", "apache-tvm-ffi", "flash-attn-4")


def cache_key(options: Options, transformed: Transformed) -> str:
    """The launches' plans are in it, so it also changes when a kernel family stops or starts working."""
    plans = sorted({launch.plan.dumps() for launch in transformed.launches if launch.plan})
    attention = torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()
    facts = (
        installation(),
        attention,
        (options.kernels, options.padding, options.logits, options.precision),
        sorted(options.disable),
        sorted(map(repr, transformed.targets)),
        plans,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@functools.cache
def installation() -> str:
    """A hash of the package's files and of the kernel libraries' versions."""
    return repr((fingerprint.sources(fingerprint.PACKAGE), [_version(name) for name in _LIBRARIES]))


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


installation()  # Now, while the files are those that were imported: an upgrade may replace them at any time.

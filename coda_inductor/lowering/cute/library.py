"""The installed CuTe DSL, as far as running its compiled kernels goes.

Importing the DSL takes a second, and a process whose kernels are all on disk needs only two of its shared libraries.
So what an import revealed is kept beside the kernels, for as long as the installation stays as it is.
"""

import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import platform
from pathlib import Path
from typing import NamedTuple

import torch
import tvm_ffi

from coda_inductor import files, fingerprint

_OLDEST_DRIVER = 12090
"""As `_driver` counts: 575.51 is the first release for CUDA 12.9."""


class Library(NamedTuple):
    version: str
    runtime: list[str]
    """The paths of the shared libraries that a kernel calls."""


@functools.cache
def load() -> Library:
    """Raises whatever a missing or broken installation raises."""
    if 0 < (driver := _driver()) < _OLDEST_DRIVER:
        raise RuntimeError(f"it needs NVIDIA driver 575.51 or later, and this one is for CUDA {_release(driver)}")
    note = files.path(_installation(), ".json")
    if kept := files.read(note):
        library = Library(*json.loads(kept))
    else:
        library = _imported()
        files.write(note, json.dumps(library).encode())
    for path in library.runtime:
        ctypes.CDLL(path)  # A kernel names them without a folder.
    return library


def _imported() -> Library:
    import cutlass

    importlib.import_module("coda_inductor.lowering.cute.kernel")
    version = f"{cutlass.__version__} {cutlass.CUDA_VERSION} {tvm_ffi.__version__} {platform.machine()}"
    return Library(version, cutlass.cute.runtime.find_runtime_libraries(enable_tvm_ffi=True))


def _installation() -> tuple[object, ...]:
    """Installing or removing any package changes the time of the folder that holds PyTorch."""
    spec = importlib.util.find_spec("cutlass")
    folders = (spec and spec.submodule_search_locations) or ()
    stamps = fingerprint.stamps(Path(__file__).parent, *map(Path, (tvm_ffi.__file__, *folders)))
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
    return spec and spec.origin, stamps, Path(torch.__path__[0]).parent.stat().st_mtime_ns, settings, _driver()


def _release(driver: int) -> str:
    return f"{driver // 1000}.{driver % 1000 // 10}"


def _driver() -> int:
    """The DSL comes in a build for each major version of CUDA, and picks one by the driver's."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value

"""Compiled kernels, in this process and on disk. The files are only a cache: a missing or damaged one is rebuilt."""

import functools
import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cutlass
import tvm_ffi
from cutlass import cute

from coda_inductor import torch_private
from coda_inductor.epilogue import program as program_module
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.cute import kernel
from coda_inductor.lowering.cute.tiling import Layout, Tiling

OPTIONS = "--enable-tvm-ffi --gpu-arch sm_90a"
_ENTRY = "coda_launch"
_DIGEST_BYTES = hashlib.sha256().digest_size

log = logging.getLogger(__name__)
_loaded: dict[Layout, Callable[..., None]] = {}
_lock = threading.Lock()  # The DSL traces through global state, and autograd launches from a thread for each GPU.


def layout_of(program: Program, tiling: Tiling) -> Layout:
    """Leaves out all that the kernel takes at run time, so that GEMMs which differ only in size share a kernel."""
    tables = {i for part in program.parts for i in Layout.loads(part) if program.operands[i].width != part.width}
    operands = (operand if i in tables else operand._replace(width=0) for i, operand in enumerate(program.operands))
    parts = (part._replace(width=0) for part in program.parts)
    return Layout(Program(tuple(operands), program.a, tuple(parts)), tiling._replace(group=0))


def load(layout: Layout) -> Callable[..., None]:
    with _lock:
        if layout not in _loaded:
            _loaded[layout] = _read(path(layout)) or build(layout)
        return _loaded[layout]


def build(layout: Layout) -> Any:
    """Compiles a kernel and leaves it on disk, which needs no GPU."""
    compiled, target = kernel.trace(layout, OPTIONS), path(layout)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch, target.name)
            compiled.export_to_c(object_file_path=str(draft), function_name=_ENTRY)
            content = draft.read_bytes()
            draft.write_bytes(content + hashlib.sha256(content).digest())
            os.replace(draft, target)
    except OSError as error:
        log.info("a compiled kernel is not kept on disk: %s", error)
    return compiled


def path(layout: Layout) -> Path:
    key = hashlib.sha256(f"{_toolchain()} {layout.program.dumps()} {layout.tiling}".encode()).hexdigest()
    return Path(torch_private.cache_directory(), "coda", f"{key[:40]}.o")


def _read(file: Path) -> Callable[..., None] | None:
    try:
        content = file.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        return None
    return cute.runtime.load_module(str(file), enable_tvm_ffi=True)[_ENTRY]


@functools.cache
def _toolchain() -> str:
    digest = hashlib.sha256(f"{cutlass.__version__} {cutlass.CUDA_VERSION} {tvm_ffi.__version__}".encode())
    for source in (*sorted(Path(__file__).parent.glob("*.py")), Path(program_module.__file__)):
        digest.update(source.read_bytes())
    return digest.hexdigest()

"""Compiled kernels, in this process and on disk."""

import functools
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

import tvm_ffi

from coda_inductor import files, fingerprint
from coda_inductor import torch_private as private
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.cute import library
from coda_inductor.lowering.cute.tiling import Placement, Tiling, half_stages, is_ragged
from coda_inductor.lowering.plan import Binary

_ARCHITECTURE = "sm_90a"
_ENTRY = "coda_launch"
_PATIENCE_SECONDS = 60

log = logging.getLogger(__name__)

_loaded: dict[Placement, Callable[..., None]] = {}
_started: dict[Placement, Future[None] | None] = {}
_lock = threading.Lock()  # The DSL traces through global state, and autograd launches from a thread for each GPU.


def placement_of(program: Program, tiling: Tiling) -> Placement:
    """Leaves out all that the kernel takes at run time, so that GEMMs which differ only in size share a kernel."""
    widths = {i: int(is_ragged(part)) for part in program.parts for i in program.whole_tiles(part)}
    tables = (i for part in program.parts for i in Placement.loads(part) if i not in program.whole_tiles(part))
    widths |= {i: program.operands[i].width for i in tables} | half_stages(program)
    operands = (operand._replace(width=widths.get(i, 0)) for i, operand in enumerate(program.operands))
    parts = (part._replace(width=int(is_ragged(part))) for part in program.parts)
    return Placement(program._replace(operands=tuple(operands), parts=tuple(parts), shares=1), tiling._replace(group=0))


def start(placement: Placement) -> None:
    """Has another process compile it, while this one goes on. If that fails, `load` compiles it and meets the error."""
    if placement not in _started and placement not in _loaded:
        missing = not files.read(path(placement))
        _started[placement] = private.in_a_worker(_build_for, private.cache_directory(), placement) if missing else None


def _build_for(directory: str, placement: Placement) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = directory  # It may have moved since this process began.
    if not files.read(path(placement)):
        build(placement)


def _wait_for(placement: Placement) -> None:
    if job := _started.pop(placement, None):
        wait([job], _PATIENCE_SECONDS)


def load(placement: Placement) -> Callable[..., None]:
    with _lock:
        _wait_for(placement)
        if placement not in _loaded:
            built = None if files.read(file := path(placement)) else build(placement)[0]
            if built is None or files.read(file):  # The function in the file has no Python around it.
                built = tvm_ffi.load_module(str(file))[_ENTRY]
            _loaded[placement] = built
            files.export(file)
        return _loaded[placement]


def ptx(placement: Placement) -> str:
    with _lock:
        _wait_for(placement)
        return files.read(path(placement).with_suffix(".ptx")).decode() or build(placement)[1].ptx


def build(placement: Placement) -> tuple[Callable[..., None], Binary]:
    """Compiles a kernel and leaves it on disk, which needs no GPU."""
    from coda_inductor.lowering.cute import kernel  # Only this imports the DSL.

    with tempfile.TemporaryDirectory() as scratch:
        options = f"--enable-tvm-ffi --gpu-arch {_ARCHITECTURE} --keep-cubin --keep-ptx"
        compiled = kernel.trace(placement, f"{options} --dump-dir {shlex.quote(scratch)}")
        binary = Binary(compiled.__cubin__, compiled.__ptx__, placement.shared_bytes)
        exported = Path(scratch, "kernel.o")
        compiled.export_to_c(object_file_path=str(exported), function_name=_ENTRY)
        try:
            files.write(path(placement), _linked(exported))
        except (OSError, subprocess.CalledProcessError) as error:
            log.warning("a kernel is not kept on disk, because the C compiler could not link it: %s", error)
        files.write(path(placement).with_suffix(".ptx"), binary.ptx.encode())
    return compiled, binary


def _linked(exported: Path) -> bytes:
    """A shared library, made by the C compiler that Triton needs too."""
    linked, compiler = exported.with_suffix(".so"), os.environ.get("CC") or shutil.which("gcc") or "clang"
    runtime = (flag for each in map(Path, library.load().runtime) for flag in (f"-L{each.parent}", f"-l:{each.name}"))
    subprocess.run([*shlex.split(compiler), "-shared", "-o", linked, exported, *runtime], check=True)
    return linked.read_bytes()


def path(placement: Placement) -> Path:
    return files.path((_toolchain(), placement.program.dumps(), placement.tiling), ".so")


@functools.cache
def _toolchain() -> str:
    sources = fingerprint.sources(Path(__file__).parent, fingerprint.PACKAGE / "epilogue")
    return f"{library.load().version} {_ARCHITECTURE} {sources}"

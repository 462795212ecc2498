"""The backend's files in Inductor's cache. They are only a cache: a missing or damaged one is made again."""

import base64
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from coda_inductor import fingerprint, torch_private

_DIGEST_BYTES = hashlib.sha256().digest_size

log = logging.getLogger(__name__)


def directory() -> Path:
    return Path(torch_private.cache_directory(), "coda")


def path(facts: object, suffix: str) -> Path:
    """The file for whatever follows from `facts`, whose `repr` must be the same in every process."""
    return directory() / (hashlib.sha256(repr(facts).encode()).hexdigest()[:40] + suffix)


def write(file: Path, content: bytes) -> None:
    """In one step, if at all. A digest follows the content, which the loader of shared libraries passes over."""
    if _upgraded():
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            draft = Path(scratch, file.name)
            draft.write_bytes(content + hashlib.sha256(content).digest())
            os.replace(draft, file)
    except OSError as error:
        log.info("%s is not kept on disk: %s", file.name, error)


def read(file: Path) -> bytes:
    """Empty if the file is missing or damaged."""
    if _upgraded():
        return b""
    with suppress(OSError):
        if content := _checked(file.read_bytes()):
            return content
    with suppress(OSError, ValueError, TypeError):
        if content := _checked(base64.b64decode(json.loads(_exported(file).read_bytes()))):
            write(file, content)
            return content if file.exists() else b""
    return b""


def export(file: Path) -> None:
    """Has it travel in ``torch.compiler.save_cache_artifacts()``, as a kind that PyTorch unpacks without us."""
    with suppress(OSError):
        key = f"{file.parent.name}/{_exported(file).name}"
        torch_private.add_json_to_mega_cache(key, base64.b64encode(file.read_bytes()).decode())


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """Against other processes, if the folder allows it. A process that dies lets go."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(file.with_suffix(".lock")))
        yield


def _exported(file: Path) -> Path:
    return file.with_name(f"{file.name}.json")


def _checked(whole: bytes) -> bytes:
    content, digest = whole[:-_DIGEST_BYTES], whole[-_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else b""


def _upgraded() -> bool:
    """Some modules are imported late, so after an upgrade this process may mix two releases, which no key describes."""
    return fingerprint.stamps(fingerprint.PACKAGE, pattern="*.py") != _STAMPS


_STAMPS = fingerprint.stamps(fingerprint.PACKAGE, pattern="*.py")

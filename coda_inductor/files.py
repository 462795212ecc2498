"""The backend's files in Inductor's cache. They are only a cache: a missing or damaged one is made again."""

import hashlib
import logging
import os
import tempfile
from pathlib import Path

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
    try:
        whole = file.read_bytes()
    except OSError:
        return b""
    content, digest = whole[:-_DIGEST_BYTES], whole[-_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else b""


def _upgraded() -> bool:
    """Some modules are imported late, so after an upgrade this process may mix two releases, which no key describes."""
    return fingerprint.stamps(fingerprint.PACKAGE, pattern="*.py") != _STAMPS


_STAMPS = fingerprint.stamps(fingerprint.PACKAGE, pattern="*.py")

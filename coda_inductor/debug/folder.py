"""A directory that one process writes its dump into, and in which no one else's file is ever lost."""

import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed
from filelock import FileLock, Timeout

_MANIFEST = ".coda-files.json"
_LOCK = ".coda-lock"

log = logging.getLogger(__name__)


class DumpError(OSError):
    """The dump's directory cannot be written."""


class Folder:
    """`root` itself for rank 0, ``rank_N`` for another rank, and ``process_PID`` while another process has that.

    A manifest holds the hash of each file written. Only a file that still matches it is replaced or removed.
    """

    def __init__(self, root: Path) -> None:
        self.path = root / f"rank_{rank}" if (rank := _rank()) else root
        self._written: dict[str, str] = {}
        with self._explaining():
            try:
                self._lock = self._claim()
            except Timeout:
                self.path /= f"process_{os.getpid()}"
                self._lock = self._claim()
            self._remove_earlier_run()
            self.write({})

    @property
    def exists(self) -> bool:
        return (self.path / _MANIFEST).exists()

    def release(self) -> None:
        self._lock.release()

    def write(self, files: Mapping[str, str]) -> None:
        with self._explaining():
            try:
                for name, text in files.items():
                    path, data = self.path / name, text.encode(errors="replace")
                    if os.path.lexists(path) and not _matches(path, self._written.get(name)):
                        _set_aside(path)
                    _replace(path, data)
                    self._written[name] = hashlib.sha256(data).hexdigest()
            finally:
                _replace(self.path / _MANIFEST, json.dumps(self._written).encode())

    def _claim(self) -> FileLock:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK, thread_local=False)
        with suppress(NotImplementedError):  # some network file systems have no locks; ranks stay apart without them
            lock.acquire(blocking=False)
        return lock

    def _remove_earlier_run(self) -> None:
        try:
            earlier = dict(json.loads((self.path / _MANIFEST).read_bytes()))
        except (OSError, ValueError, TypeError):
            return
        for name, digest in earlier.items():
            path = self.path / str(name)
            if path.resolve().is_relative_to(self.path.resolve()) and _matches(path, digest):
                path.unlink()
                with suppress(OSError):  # it is not empty
                    path.parent.rmdir()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DumpError(f"Cannot write the dump to {self.path}: {error.strerror or error}.") from error


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "").strip()
    return int(rank) if rank.isdecimal() else 0


def _matches(path: Path, digest: str | None) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == digest


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.stem}.kept-{i}{path.suffix}") for i in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    path.rename(kept)
    log.warning("The dump needs the name %s, and has moved the file that had it to %s.", path, kept.name)


def _replace(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

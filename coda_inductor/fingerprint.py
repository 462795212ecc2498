"""How a cache's key tells one version of some files from another. A folder stands for all that is under it."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).parent


def sources(*roots: Path) -> str:
    """A hash of the files' names and contents, which is the same wherever they are installed."""
    digest = hashlib.sha256()
    for root in roots:
        for file in _files(root, "*"):
            digest.update(file.relative_to(root).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()


def stamps(*roots: Path, pattern: str = "*") -> list[tuple[str, int, int]]:
    """Each file's path, size and time, which cost far less than its contents."""
    found = []
    for file in (file for root in roots for file in _files(root, pattern)):
        with suppress(OSError):  # An upgrade has just removed it.
            found.append((str(file), (status := file.stat()).st_size, status.st_mtime_ns))
    return found


def _files(root: Path, pattern: str) -> Iterator[Path]:
    return (file for file in sorted([root, *root.rglob(pattern)]) if file.suffix != ".pyc" and file.is_file())

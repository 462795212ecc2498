"""Writes each graph's code, programs and kernels into a directory, with one report and one page for all graphs."""

import json
import os
import threading
from pathlib import Path

from coda_inductor.debug import page, report
from coda_inductor.debug.estimate import estimate
from coda_inductor.debug.folder import Folder
from coda_inductor.debug.listings import listings
from coda_inductor.debug.snapshot import Snapshot
from coda_inductor.transform import Transformed

_lock = threading.Lock()


class Dump:
    """What this process has written into one directory."""

    def __init__(self, directory: Path) -> None:
        self.folder = Folder(directory)
        self._entries: list[report.Entry] = []
        self._sections: list[str] = []

    def add(self, before: Snapshot, after: str, transformed: Transformed) -> None:
        """`after` is the rewritten graph's code."""
        programs = listings(transformed)
        files = {"before.py": before.code, "after.py": after}
        for listing in programs.values():
            files[listing.program_file] = f"{listing.program}\n"
            files.update([listing.kernel] if listing.kernel else [])
        with _lock:
            name = f"graph_{len(self._entries)}"
            entry = {**report.entry(transformed, estimate(before, transformed)), "folder": name}
            self._sections.append(page.section(name, before, transformed, programs))
            self._entries.append(entry)
            summaries = {
                "report.json": json.dumps(report.document(self._entries), indent=1),
                "index.html": page.whole(self._entries, self._sections),
            }
            self.folder.write({f"{name}/{file}": text for file, text in files.items()} | summaries)


_dumps: dict[tuple[int, Path], Dump] = {}


def into(directory: Path) -> Dump:
    """This process's dump there. Raises a `DumpError` at once if the directory cannot be written."""
    key = (os.getpid(), directory.resolve())
    with _lock:
        if key in _dumps and not _dumps[key].folder.exists:
            _dumps.pop(key).folder.release()
        if key not in _dumps:
            _dumps[key] = Dump(directory)
        return _dumps[key]

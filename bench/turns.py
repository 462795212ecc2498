"""Benchmarks that are started with the same ``BENCH_TURNS`` directory take turns on the GPU."""

import fcntl
import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch._dynamo.callback import callback_handler
from torch._dynamo.utils import counters

VARIABLE = "BENCH_TURNS"


class Turns:
    """Lets processes compile side by side, while one at a time runs on the GPU and none compiles during a timing."""

    def __init__(self) -> None:
        directory = os.environ.get(VARIABLE)
        self.shared = bool(directory)
        self.waited = 0.0
        self._files = {name: (Path(directory) / name).open("w") for name in ("gpu", "host")} if directory else {}
        self._lock("host", fcntl.LOCK_SH)

    def _lock(self, name: str, how: int) -> None:
        if self.shared:
            start = time.perf_counter()
            fcntl.flock(self._files[name], how)
            self.waited += time.perf_counter() - start

    @contextmanager
    def gpu(self, *, once_compiled: bool = False, light: bool = False) -> Iterator[None]:
        """`light` work, which needs little memory and is not timed, may run beside other light work."""
        graphs = graph_count()

        def take(*_: object) -> None:
            if not once_compiled or graph_count() > graphs:
                self._lock("gpu", fcntl.LOCK_SH if light else fcntl.LOCK_EX)

        take()
        callback_handler.register_end_callback(take)
        try:
            yield
        finally:
            callback_handler.remove_end_callback(take)
            if self.shared:
                gc.collect()
                torch.cuda.empty_cache()
            self._lock("gpu", fcntl.LOCK_UN)

    @contextmanager
    def machine(self) -> Iterator[None]:
        self._lock("host", fcntl.LOCK_UN)
        self._lock("host", fcntl.LOCK_EX)
        with self.gpu():
            yield
        self._lock("host", fcntl.LOCK_UN)


def graph_count() -> int:
    return counters["stats"]["unique_graphs"]

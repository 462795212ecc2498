import gc
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest

from coda_inductor import fingerprint

# Some tests hand our ops to Inductor without the backend, whose key alone tells one version of them from another.
os.environ.setdefault("TORCH_COMPILE_CACHE_KEY_TAG", fingerprint.sources(fingerprint.PACKAGE))
# Inductor then writes scalar C++, which compiles in a fraction of the time, and builds no programs to probe the CPU.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
if sys.platform == "linux" and shutil.which("g++"):
    os.environ.setdefault("CXX", str(Path(__file__).with_name("unoptimised-g++")))

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tracing makes millions of objects that live as long as the test, and the default has them all searched many times.
gc.set_threshold(50_000, 20, 20)
# pytest listens to each logger that does not propagate, and PyTorch prints every graph for a listener to this one.
_trace = logging.getLogger("torch.__trace")
_trace.propagate = _trace.disabled = True
# Dynamo times each graph's guards for a log, and first flushes the processor's caches.
torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0


def pytest_runtest_logfinish():
    """What outlives a test is never searched again. A full collection took seconds, and some tests ask for many."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report their objects as leaked


def pytest_runtest_setup(item):
    if (item.get_closest_marker("gpu") or item.get_closest_marker("hopper")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    """PyTorch resets only what `torch.compile` was given since the last reset, which may not be the backend."""
    from coda_inductor.backend import backend

    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    backend.reset()


@pytest.fixture(autouse=True)
def few_rows_take_chunks(monkeypatch):
    """The loss's backward then goes through a vocabulary for a few rows as it does for many."""
    monkeypatch.setattr("coda_inductor.reparam.algebra.chunks.SMALLEST", 1)


@pytest.fixture
def tiny_steps_skip(monkeypatch):
    """On a GPU, ``auto`` then treats a tiny model's rows as it does a real one's."""
    monkeypatch.setattr("coda_inductor.reparam.rewrite.trial._LEAST_WORK", 0)

import os
import subprocess
import sys

import pytest
import torch._inductor.async_compile

from coda_inductor.lowering.choice import start_compiling
from coda_inductor.lowering.cute.tiling import Tiling
from tests.kernels import cases

kernel = pytest.importorskip("coda_inductor.lowering.cute.kernel")
cache = pytest.importorskip("coda_inductor.lowering.cute.cache")
TILING = Tiling(64, 64)


def placement(write):
    return cache.placement_of(cases.Case("", write, 64).build("meta")[0], TILING)


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """The kernels that get compiled, starting from empty caches."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", {})
    seen, trace = [], kernel.trace
    monkeypatch.setattr(kernel, "trace", lambda *args: seen.append(args[0]) or trace(*args))
    return seen


def test_gemms_that_differ_only_in_size_share_a_kernel():
    assert placement(lambda d: cases.residual(d, 128, 64)) == placement(lambda d: cases.residual(d, 2048, 8192))
    narrow, wide = (cases.Pairing(1, 32, period) for period in (32, 64))
    assert placement(lambda d: cases.rope(d, narrow, 64)) != placement(lambda d: cases.rope(d, wide, 64))


def test_a_kernel_is_read_back_and_a_damaged_one_is_rebuilt(traces):
    plain = placement(lambda d: cases.plain(d, 64, 64))
    assert "wgmma" in cache.ptx(plain)
    assert callable(cache.load(plain))
    assert len(traces) == 1

    cache._loaded.clear()
    whole = cache.path(plain).read_bytes()
    cache.path(plain).unlink()  # This process has it mapped.
    cache.path(plain).write_bytes(whole[: len(whole) // 2])
    assert callable(cache.load(plain))
    assert len(traces) == 2
    assert cache.files.read(cache.path(plain))


def test_a_warm_process_does_not_import_the_dsl(traces, tmp_path):
    cache.build(plain := placement(lambda d: cases.plain(d, 64, 64)))
    script = f"""if True:
        import sys
        from coda_inductor.epilogue.program import Program
        from coda_inductor.lowering.cute.family import Placement, Tiling, cache
        assert callable(cache.load(Placement(Program.loads({plain.program.dumps()!r}), {plain.tiling})))
        print("cutlass" in sys.modules)
    """
    command = [sys.executable, "-c", script]
    assert [subprocess.check_output(command, text=True).strip() for _ in range(2)] == ["True", "False"]


def test_without_a_linker_a_kernel_stays_in_memory(traces, monkeypatch, caplog):
    monkeypatch.setenv("CC", os.devnull)
    assert callable(cache.load(plain := placement(lambda d: cases.plain(d, 64, 64))))
    assert "could not link" in caplog.text and not cache.path(plain).exists()


def test_a_cache_that_cannot_be_written_costs_only_time(traces, tmp_path):
    (tmp_path / "coda").write_text("not a directory")
    assert callable(cache.load(placement(lambda d: cases.plain(d, 64, 64))))
    assert len(traces) == 1


def test_another_version_of_the_dsl_misses(monkeypatch):
    plain = placement(lambda d: cases.plain(d, 64, 64))
    before = cache.path(plain)
    other = cache.library.load()._replace(version="0.0")
    monkeypatch.setattr(cache.library, "load", lambda: other)
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    assert cache.path(plain) != before


def test_a_kernel_that_was_started_is_compiled_by_another_process(traces):
    program, _ = cases.Case("", lambda d: cases.plain(d, 64, 64), 64).build("meta")
    with torch._inductor.config.patch(compile_threads=2):
        try:
            start_compiling(program, cache.Placement(program, TILING).plan())
            assert callable(cache.load(cache.placement_of(program, TILING)))
        finally:
            torch._inductor.async_compile.shutdown_compile_workers()
    assert not traces

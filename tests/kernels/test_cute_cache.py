import pytest

from coda_inductor.lowering.cute.tiling import Tiling
from tests.kernels import cases

cache = pytest.importorskip("coda_inductor.lowering.cute.cache")
TILING = Tiling(64, 64)


def layout(write):
    return cache.layout_of(cases.Case("", write, 64).build("meta")[0], TILING)


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """The kernels that get compiled, starting from empty caches."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", {})
    seen, trace = [], cache.kernel.trace
    monkeypatch.setattr(cache.kernel, "trace", lambda *args: seen.append(args[0]) or trace(*args))
    return seen


def test_gemms_that_differ_only_in_size_share_a_kernel():
    assert layout(lambda d: cases.residual(d, 128, 64)) == layout(lambda d: cases.residual(d, 2048, 8192))
    narrow, wide = (cases.Pairing(1, 32, period) for period in (32, 64))
    assert layout(lambda d: cases.rope(d, narrow, 64)) != layout(lambda d: cases.rope(d, wide, 64))


def test_a_kernel_is_read_back_and_a_damaged_one_is_rebuilt(traces):
    plain = layout(lambda d: cases.plain(d, 64, 64))
    assert "wgmma" in cache.ptx(plain)
    assert callable(cache.load(plain))
    assert len(traces) == 1

    cache._loaded.clear()
    whole = cache.path(plain).read_bytes()
    cache.path(plain).write_bytes(whole[: len(whole) // 2])
    assert callable(cache.load(plain))
    assert len(traces) == 2
    assert cache.files.read(cache.path(plain))


def test_a_cache_that_cannot_be_written_costs_only_time(traces, tmp_path):
    (tmp_path / "coda").write_text("not a directory")
    assert callable(cache.load(layout(lambda d: cases.plain(d, 64, 64))))
    assert len(traces) == 1


def test_another_version_of_the_dsl_misses(monkeypatch):
    plain = layout(lambda d: cases.plain(d, 64, 64))
    before = cache.path(plain)
    monkeypatch.setattr(cache.cutlass, "__version__", "0.0")
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    assert cache.path(plain) != before

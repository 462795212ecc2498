import pytest

from coda_inductor.reparam.algebra import chunks


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes the loss's backward take a small vocabulary in several chunks."""
    monkeypatch.setattr(chunks, "NARROWEST", 256)

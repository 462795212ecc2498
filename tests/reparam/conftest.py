import pytest

from coda_inductor.reparam import slices


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes the loss's backward take a small vocabulary in several chunks."""
    monkeypatch.setattr(slices, "NARROWEST", 256)

"""The programs that the benchmarks of single kernels time and tune."""

import pytest

from bench import programs


@pytest.fixture
def few_rows_take_chunks():
    """The benchmarks run without this change to the loss's backward."""
    programs._launches.cache_clear()


def test_each_name_finds_its_kind_of_program():
    found = {name: programs.shipped(name, programs.SHAPES["1B"]) for name in programs.GEMMS | programs.PASSES}
    assert {name for name, program in found.items() if program.a} == set(programs.GEMMS)
    assert found["head_backward"].columns == programs.SHAPES["1B"].hidden

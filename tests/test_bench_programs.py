"""The programs that the benchmarks of single kernels time and tune."""

from bench import programs


def test_each_name_finds_its_kind_of_program(monkeypatch):
    monkeypatch.undo()  # The benchmarks run without `few_rows_take_chunks`.
    programs._launches.cache_clear()
    found = {name: programs.shipped(name, programs.SHAPES["1B"]) for name in programs.GEMMS | programs.PASSES}
    assert {name for name, program in found.items() if program.a} == set(programs.GEMMS)
    assert found["head_backward"].columns == programs.SHAPES["1B"].hidden

"""Generated blocks in fp64. Fused or declined, every result and gradient equals eager's."""

import pytest
from support import Traced

from tests.properties import blocks, runs
from tests.properties.changes import CHANGES

pytest.importorskip("hypothesis")
import hypothesis

from tests.properties.effort import LONG, examples, picks


def caller_of(block, pick):
    tensors = [name for name, kind in block.inputs.items() if isinstance(kind, tuple)]
    frozen = pick([(), (), tensors[:1], tensors[1:], tensors[::2], tensors[1::3], tensors[:-3]])
    dynamic = pick([False] * 9 + [LONG > 0])  # It takes ten times as long.
    return runs.Caller(pick([2, 8, 1]), pick([8, 5]), dynamic, frozenset(frozen))


@examples(10)
@hypothesis.given(picks())
def test_a_block_as_written_fuses(pick):
    block, options = blocks.write(pick), {"padding": pick(["exact", "skip"]), "logits": pick(["stored", "lazy"])}
    backend, caller = (
        Traced(same_random=True, **options),
        caller_of(block, pick)._replace(padded=options["padding"] == "skip"),
    )
    if pick([False, True]):  # Whole blocks of rows are then dead.
        caller = caller._replace(rows=8, length=40, sparse=True)
    hypothesis.note(f"{block}\n{caller}\n{options}")
    runs.assert_equal(runs.run(block, caller, backend), runs.run(block, caller))
    graphs = len(backend.results)
    assert backend.fused == {kind: count * graphs for kind, count in block.kinds.items()}, backend.declined
    spelled_out = [site for result in backend.results for site in result.fused if site.kind == "attention"]
    assert len(spelled_out) == block.spelled_out * graphs, [result.declined for result in backend.results]


@examples(24)
@hypothesis.given(picks())
def test_a_changed_block_equals_eager(pick):
    block = blocks.write(pick)
    caller = caller_of(block, pick)
    values = runs.values(block, caller)
    for _ in range(pick([1, 1, 2, 3])):
        CHANGES[pick(list(CHANGES))](block, pick, values)
    results = range(len(block.results))
    caller = caller._replace(unused=pick([None, None, pick(results)]), overwritten=pick([None, None, pick(results)]))
    caller = caller._replace(tracked=pick([False, True]), length=pick([caller.length] * 7 + [1]))
    hypothesis.note(f"{block}\n{caller}")
    try:
        expected = runs.run(block, caller)
    except Exception:  # The change made no valid program.
        hypothesis.reject()
    hypothesis.assume(runs.largest(expected) < 1e5)

    backend = Traced(same_random=True)
    failure = failure_of(block, caller, backend, expected)
    if caller.overwritten is not None and "modified by an inplace operation" in str(failure):
        hypothesis.event("the backward refuses an overwritten result")
    elif failure is not None:
        hypothesis.assume(failure_of(block, caller, "aot_eager", expected) is None)  # or else it is PyTorch's own
        raise failure
    else:
        hypothesis.event("every site fuses" if backend.fused == block.kinds else "the sites differ")


def failure_of(block, caller, backend, expected):
    try:
        runs.assert_equal(runs.run(block, caller, backend), expected)
    except Exception as error:
        return error
    return None

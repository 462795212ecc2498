"""Every spelling is matched, and every near miss is declined or left alone."""

import pytest
from patterns.capture import capture, kinds, reasons
from patterns.cases import CASES


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, dynamic):
    case = CASES[name]
    matches = capture(case.function, case.tensors(), dynamic=dynamic, disabled=case.disabled)
    assert (kinds(matches), reasons(matches)) == (case.matched, case.declined), matches.declined

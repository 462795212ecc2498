"""Every spelling is matched, and every near miss is declined or left alone, with symbolic sizes and floats."""

import pytest
from patterns.capture import capture, kinds, reasons
from patterns.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]
    matches = capture(case.function, case.tensors(), dynamic=True, disabled=case.disabled)
    assert (kinds(matches), reasons(matches)) == (case.matched, case.declined), matches.declined

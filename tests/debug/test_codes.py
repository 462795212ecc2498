import re
from pathlib import Path

import coda_inductor
from coda_inductor.debug import catalogue

PACKAGE = Path(coda_inductor.__file__).parent
CODES = [code for own in catalogue.codes().values() for code in own]


def test_the_docs_list_every_code():
    page = Path(__file__).parents[2] / "docs" / "codes.md"
    assert page.read_text() == catalogue.markdown(), "run python -m coda_inductor.debug.catalogue > docs/codes.md"


def test_no_code_is_made_outside_the_catalogue():
    made = [name for path in PACKAGE.rglob("*.py") for name in re.findall(r'\bCode\(\s*"([^"]+)"', path.read_text())]
    assert sorted(made) == sorted(code.name for code in CODES)


def test_names_are_distinct_and_of_one_style():
    assert len({code.name for code in CODES}) == len(CODES)
    assert all(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", code.name) for code in CODES)

"""Each property tries a few fixed examples, or with ``CODA_EXAMPLES=1000`` that many new ones."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

LONG = int(os.environ.get("CODA_EXAMPLES", "0"))


def examples(quick):
    chosen = {"max_examples": LONG, "print_blob": True} if LONG else {"max_examples": quick, "derandomize": True}
    return settings(deadline=None, database=None, suppress_health_check=list(HealthCheck), **chosen)


@st.composite
def picks(draw):
    """Functions that pick one of a sequence. A failure shrinks towards the first of each."""
    data = draw(st.data())
    return lambda options: options[data.draw(st.sampled_from(range(len(options))))]

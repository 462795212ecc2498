"""Failures that are the user's to fix, and so get one line and no traceback."""


class Problem(Exception):
    """Its message is the line."""


def cause(error: BaseException) -> str:
    """On one line: the first paragraph of its message, and of each error that it was raised for."""
    said: list[str] = []
    earlier: BaseException | None = error
    while earlier is not None:
        paragraph = " ".join(str(earlier).strip().partition("\n\n")[0].split()) or type(earlier).__name__
        said += [] if any(paragraph in text for text in said) else [paragraph]
        earlier = earlier.__cause__ or (None if earlier.__suppress_context__ else earlier.__context__)
    return ": ".join(text.rstrip(".:") for text in (said if len(said) < 3 else (said[0], said[-1])))

"""Failures that are the user's to fix, and so get one line and no traceback."""


class Problem(Exception):
    """Its message is the line."""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].strip() if lines else type(error).__name__

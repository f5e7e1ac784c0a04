"""Keeps users' and models' text from steering the terminal that shows it, now or later from a log."""

import re

# All control characters but tab and newline, and the marks that change the direction of text.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Returns the text with each control character written as its escape, such as `\\x1b`."""
    return _CONTROL_CHARACTER.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()

"""Keeps users' and models' text from steering the terminal that shows it, now or later from a log."""

import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

# All control characters but tab and newline, Unicode's line breaks, the marks that change the direction of text, and
# halves of surrogate pairs, which cannot be written at all.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns the text with each control character written as its escape, such as `\\x1b`."""
    return _CONTROL_CHARACTER.sub(_escape, text)


def escape_output() -> None:
    """Makes all text `printable` that this process writes to `sys.stdout` and `sys.stderr` from now on.

    That covers prints, tracebacks, warnings and new log handlers, also those of users' code and of libraries.
    """
    sys.stdout = _PrintableStream(sys.stdout)
    sys.stderr = _PrintableStream(sys.stderr)


class _PrintableStream:
    """Stands in for a text stream."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self._stream.writelines(map(printable, lines))

    def isatty(self) -> bool:
        return False  # so that libraries add no colours, which would show as escapes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()

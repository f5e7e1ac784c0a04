"""Splits JSON text into rows. The `json` module parses each row, and this module keeps count of the lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from instar_protocol.errors import InstarError

_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # files that were joined keep their byte-order and end-of-file marks
_ARRAY_ON_EACH_LINE = re.compile(r"\s*\[.*\][ \t]*\n\s*\[")  # then each array is a row: a chat
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def json_rows(text: str, source: str) -> Iterator[tuple[int, Any]]:
    """Yields each row after the number of the line on which it starts. `source` names the file in errors.

    The rows are the items of the text's single array, or else values that follow each other, as in JSON Lines.
    """
    scanner = _Scanner(text)
    try:
        if scanner.is_at("[") and not _ARRAY_ON_EACH_LINE.match(text):
            yield from _array_items(scanner)
        else:
            while scanner.position < len(text):
                yield scanner.read_row()
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        place = f"column {error.colno}"
        if error.lineno != scanner.line:
            place = f"line {error.lineno}, {place}"
        raise InstarError(f"{source}, line {scanner.line}: not JSON: {cause} at {place}") from None
    except UnicodeError:
        raise InstarError(f"{source}, line {scanner.line}: half of a surrogate pair is not valid in UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InstarError(f"{source}, line {scanner.line}: {error}") from None


class _Scanner:
    """A position in the text, which never rests on white space."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = self._after_space(0)
        self.line = 1  # on which the latest row starts
        self._row_start = 0
        self._decode = json.JSONDecoder().raw_decode
        self._has_surrogates = bool(_ESCAPED_SURROGATE.search(text))

    def is_at(self, character: str) -> bool:
        return self.text.startswith(character, self.position)

    def skip_character(self) -> None:
        self.position = self._after_space(self.position + 1)

    def read_row(self) -> tuple[int, Any]:
        """Returns the line's number and the value that starts here, and moves past that value."""
        self.line += self.text.count("\n", self._row_start, self.position)
        self._row_start = self.position
        row, end = self._decode(self.text, self.position)
        if self._has_surrogates:  # half of a surrogate pair is valid JSON, but cannot be encoded as text
            json.dumps(row, ensure_ascii=False).encode()
        self.position = self._after_space(end)
        return self.line, row

    def _after_space(self, start: int) -> int:
        return _SPACE.match(self.text, start).end()  # type: ignore[union-attr]


def _array_items(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    """Yields the items of the array at which the scanner stands. A comma may follow the last."""
    scanner.skip_character()
    while not scanner.is_at("]"):
        yield scanner.read_row()
        if scanner.is_at(","):
            scanner.skip_character()
        elif not scanner.is_at("]"):
            raise json.JSONDecodeError("Expecting ',' or ']'", scanner.text, scanner.position)
    scanner.skip_character()
    if scanner.position < len(scanner.text):
        message = "More follows the array, but a row must be an object"
        raise json.JSONDecodeError(message, scanner.text, scanner.position)

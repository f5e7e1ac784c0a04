"""Parses metrics.jsonl, which a crash or a full disk may have damaged."""

import json
from typing import Any

Line = dict[str, Any]  # a step's number under "step", and metrics by name

_DECODER = json.JSONDecoder()


def parse_metrics(text: str) -> tuple[list[Line], bool]:
    """Returns the whole entries in one line of the file, and whether the line has anything else.

    An entry can follow damage in the same line, since that is how some releases went on after a line that was cut.
    """
    entries = []
    is_damaged = False
    position = 0
    while (start := text.find("{", position)) >= 0:
        try:
            entry, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            entry = {}
        if isinstance(entry.get("step"), int):
            entries.append(entry)
            is_damaged |= bool(text[position:start].strip())
            position = end
        else:
            is_damaged = True
            position = start + 1
    return entries, is_damaged or bool(text[position:].strip())

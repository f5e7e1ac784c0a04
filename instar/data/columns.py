"""Finds a row's columns, whatever their case and the spaces around them, and the values inside nested columns.

A key is a column's name, or a path with dots that leads into a column, such as "reward_model.ground_truth".
"""

import ast
import contextlib
import json
from collections.abc import Collection, Iterable
from typing import Any

from instar_protocol.errors import InstarError

MISSING: Any = object()  # what `value_at` finds where a row has nothing, not even None


def same_name(name: object, other: str) -> bool:
    """Returns whether two names mean the same column."""
    return isinstance(name, str) and name.strip().casefold() == other.strip().casefold()


def has_column(names: Iterable[object], column: str) -> bool:
    """Returns whether any of the names means `column`, or the column into which that key leads."""
    outer, _, _ = column.partition(".")
    return any(same_name(name, column) or same_name(name, outer) for name in names)


def find_renames(names: Collection[str], columns: Iterable[str]) -> dict[str, str]:
    """Maps each of a row's `names` that is another spelling of one of `columns` to that column's name."""
    renames = {}
    for column in columns:
        if column in names:
            continue
        spellings = [name for name in names if same_name(name, column)]
        if len(spellings) > 1:
            raise InstarError(f"both {spellings[0]!r} and {spellings[1]!r} could be the column {column!r}")
        if spellings:
            renames[spellings[0]] = column
    return renames


def value_at(row: dict[str, Any], key: str) -> Any:
    """Returns the row's value for a key, or `MISSING`. A column whose own name has the dots comes first."""
    if key in row:
        return row[key]
    if "." not in key:
        return MISSING
    value: Any = row
    for name in key.split("."):
        if isinstance(value, str):  # CSV has nested values as text, and so have some data sets
            value = parse_nested(value)
        if isinstance(value, dict):
            spelling = next(iter(find_renames(value, [name])), name)
            value = value.get(spelling, MISSING)
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return MISSING
    return value


def list_keys(row: dict[str, Any]) -> str:
    """Returns the row's keys for a message, with the keys inside each nested column in place of that column."""
    keys = []
    for name, value in row.items():
        if isinstance(value, dict) and value:
            keys += [f"{name}.{inner}" for inner in value]
        else:
            keys.append(str(name))
    return f"{', '.join(keys) or 'none':.500}"


def parse_nested(text: str) -> Any:
    """Returns the value that the text has as JSON, or in Python's form, which pandas writes. Or else `MISSING`."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return MISSING

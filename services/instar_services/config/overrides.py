"""Reads the command line's changes to a config, such as "train.lr=1e-5"."""

import contextlib
import json
import re
import tomllib
from collections.abc import Sequence
from typing import Any

from instar_protocol.errors import InstarError
from instar_services.config.keys import FIELDS, SOURCE_KEYS, TABLE_KEYS, known_key
from instar_services.config.schema import Text

_TEXT_TYPES = (str, str | None, Text, Text | None)
_QUOTED = re.compile(r"\".*\"|'.*'")
_PYTHON_ONLY_FLOAT = re.compile(r"\.\d+|\d+\.")  # TOML wants a digit on each side of the point


def read_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the values by their keys. A key may name one entry of a table, as "engine.vllm.block_size" does."""
    values = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InstarError(f"{override!r} is not of the form section.key=value")
        is_table_entry = key.rpartition(".")[0] in TABLE_KEYS
        if is_table_entry:
            values[key] = _parse_value(text)
        else:
            key = known_key(key)
            values[key] = _unquote(text) if _is_plain_text(key, text) else _parse_value(text)
    return values


def _is_plain_text(key: str, text: str) -> bool:
    """Such a value is not parsed, since "run.dir=2024" names a folder."""
    is_single_source = key in SOURCE_KEYS and not text.startswith("[")
    return is_single_source or FIELDS[key].type in _TEXT_TYPES


def _unquote(text: str) -> str:
    return text[1:-1] if _QUOTED.fullmatch(text) else text


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # a table as JSON, a bare word, or a number or truth value as Python spells it
        with contextlib.suppress(ValueError):
            if text.startswith("{"):
                return json.loads(text)
        return float(text) if _PYTHON_ONLY_FLOAT.fullmatch(text) else text

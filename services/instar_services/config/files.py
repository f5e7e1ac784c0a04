"""Reads and writes a config's TOML file."""

import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from instar.data.text import read_text
from instar_protocol.errors import InstarError
from instar_services.config.keys import convert_value, known_key
from instar_services.config.schema import Config

_CURLY_QUOTE = re.compile("[\u2018\u2019\u201c\u201d]")  # as a word processor writes them
_MAX_QUOTED_LENGTH = 200  # of a line in an error


def read_file(path: Path) -> dict[str, Any]:
    """Returns the file's values by their full keys. Each is checked here, where an error can name its line."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InstarError(f"{path} is not valid TOML: {_explain(error, text)}") from None

    values: dict[str, Any] = {}
    for section, content in document.items():
        entries = content if isinstance(content, dict) else {None: content}  # None for a key outside any section
        for name, value in entries.items():
            try:
                key = known_key(section if name is None else f"{section}.{name}")
                if key in values:  # TOML allows that if the two differ in case
                    raise InstarError(f"{key} is set twice")
                convert_value(key, value)
            except InstarError as error:
                number = _line_number(text, section, name)
                place = f"{path}, line {number}" if number else path
                raise InstarError(f"{place}: {error}") from None
            values[key] = value
    return values


def dump_config(config: Config) -> str:
    """Returns TOML from which `load_config` gives an equal config."""
    document = {}
    for section, entries in msgspec.to_builtins(config).items():
        document[section] = {name: value for name, value in entries.items() if value is not None}  # TOML has no None
    return tomli_w.dumps(document)


def _explain(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Returns the parser's error, a hint for the usual causes, and the line."""
    position = re.search(r"line (\d+)", str(error))  # before Python 3.14, only the error's text has it
    line = text.split("\n")[int(position[1]) - 1].strip() if position else ""
    if not line:
        return str(error)
    hint = ""
    if _CURLY_QUOTE.search(line):
        hint = "; use plain quotes"
    elif "\\" in line:
        hint = "; write a path with / or in single quotes"
    return f"{error}{hint}\n  {line[:_MAX_QUOTED_LENGTH]}"


def _line_number(text: str, section: str, name: str | None) -> int | None:
    """Returns the line that sets a key. tomllib keeps no positions, so this parses the file up to each mention."""
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        without_comment = line.partition("#")[0]
        if (name or section) not in without_comment:
            continue
        try:
            so_far = tomllib.loads("\n".join(lines[:number]))
        except tomllib.TOMLDecodeError:  # the value goes on in the next line
            return number
        if section in so_far and (name is None or name in so_far[section]):
            return number
    return None

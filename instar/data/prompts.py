"""From rows to prompts."""

import ast
import contextlib
import gc
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import PIL.Image

from instar.data.tables import HUB_PREFIX, Table, read_table, same_name
from instar.tokens.images import image_bytes, place_images
from instar_protocol.errors import InstarError
from instar_protocol.messages import Prompt

_MESSAGES_CELL = re.compile(r"""(?s)\s*\[\s*\{(\s*["'](role|content)["']|(?=.*["']role["']\s*:).*\]\s*\Z)""")


def read_prompts(
    data: str | os.PathLike[str] | Iterable[Any],
    prompt_key: str = "prompt",
    label_key: str = "label",
    *,
    source: str = "",
) -> list[Prompt]:
    """Reads a file, `hf:NAME?split=…`, a `datasets.Dataset`, or any iterable of rows, strings or chats.

    A row's prompt is a string or chat messages; label, tools and images are optional. `source` names the
    prompts in metrics and exports, and picks the agent of the config's source of that name.
    """
    name, folder, foreign = source or "the prompts", Path(), False
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
        table, folder = read_table(name, prompt_key), Path() if name.startswith(HUB_PREFIX) else Path(name).parent
    elif hasattr(data, "features") and hasattr(data, "to_list"):  # a Dataset, whose own iteration decodes images
        table = Table(enumerate(data.to_list(), 1), "row", padded=True)
    elif isinstance(data, Mapping) or hasattr(data, "columns"):  # they would yield their keys
        raise InstarError('read_prompts needs rows: give one split of a data set, or a frame\'s to_dict("records")')
    else:
        table, foreign = Table(enumerate(data, 1), "row"), True

    prompts, maker = [], _Maker(prompt_key, label_key, source, folder, table)
    collecting = gc.isenabled()
    gc.disable()  # it would search a million new rows for cycles again and again
    try:
        for number, row in table.rows:
            try:
                prompts.append(maker.from_object(row) if foreign else maker.from_row(row))
            except InstarError as error:
                raise InstarError(f"{name}, {table.unit} {number}: {error}") from None
    finally:
        if collecting:
            gc.enable()
    if not prompts:
        raise InstarError(f"{name} holds no prompts")
    check_labels(prompts, label_key, name)
    return prompts


def check_labels(prompts: list[Prompt], label_key: str, name: str) -> None:
    """Labels are optional, but a label_key that was given and matches nothing is a typo."""
    if label_key != "label" and not any(label_key in prompt.row for prompt in prompts):
        raise InstarError(f"{name} has no column {label_key!r}; it has {', '.join(prompts[0].row)}")


def as_prompt(item: Any, prompt_key: str = "prompt", label_key: str = "label", source: str = "") -> Prompt:
    """From a prompt, a row, a string or a chat."""
    return _Maker(prompt_key, label_key, source, Path(), Table(iter(()), "row")).from_object(item)


def is_messages(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


class _Maker:
    def __init__(self, prompt_key: str, label_key: str, source: str, folder: Path, table: Table) -> None:
        self._prompt_key, self._label_key, self._source = prompt_key, label_key, source
        self._folder, self._table = folder, table
        self._columns: Any = None  # of the last row, whose spellings most likely hold for the next
        self._spellings: dict[str, str] = {}

    def from_object(self, item: Any) -> Prompt:
        if isinstance(item, Prompt):
            return msgspec.structs.replace(item, source=self._source) if self._source else item
        try:
            row = msgspec.to_builtins(
                dict(item) if isinstance(item, Mapping) else item, builtin_types=[bytes], enc_hook=_plain
            )
        except TypeError as error:
            raise InstarError(str(error)) from None
        return self.from_row(row)

    def from_row(self, row: Any) -> Prompt:
        if not isinstance(row, dict):
            if not (isinstance(row, str) or is_messages(row)):
                raise InstarError(f"a row must be an object with columns, a string or chat messages, not {row!r:.60}")
            row = {self._prompt_key: row}
        if row.keys() != self._columns:
            self._columns, self._spellings = set(row), self._respell(row)
        if self._spellings:
            row = {self._spellings.get(name, name): value for name, value in row.items()}
        content, tools, images = row[self._prompt_key], row.get("tools"), row.get("images") or row.get("image")
        if self._table.only_text:
            content = _nested(content, self._prompt_key) if _MESSAGES_CELL.match(content) else content
            tools = tools and _nested(tools, "tools")
            images = _nested(images, "images") if images and images.startswith("[") else images
        elif tools and isinstance(tools, str):  # as data sets store schemas that differ from row to row
            tools = _nested(tools, "tools")
        if self._table.padded:
            content, tools = _unpadded(content), _unpadded(tools)
        if not (isinstance(content, str) and content and not content.isspace()) and not is_messages(content):
            hint = '; from pandas, save with orient="records"' * (isinstance(content, dict) and "0" in content)
            raise InstarError(f"{self._prompt_key!r} must be a non-empty string or a list of chat messages{hint}")
        if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise InstarError("'tools' must be a list of tool schemas")
        if images or not isinstance(content, str):
            content = self._with_images(content, images if isinstance(images, list) else [images] if images else [])
        return Prompt(content, row.get(self._label_key), tools or None, row, self._source)

    def _with_images(self, content: Any, images: list[Any]) -> list[dict[str, Any]]:
        for message in content if isinstance(content, list) else ():
            parts = message.get("content")
            if not isinstance(parts, str | None) and not (
                isinstance(parts, list) and all(isinstance(part, dict) for part in parts)
            ):
                raise InstarError("a message's content must be a string, or a list of parts that are objects")
        return place_images(content, images, self._folder)

    def _respell(self, row: dict[Any, Any]) -> dict[str, str]:
        """The columns that we read, where the row spells them another way."""
        spellings: dict[str, str] = {}
        for key in (self._prompt_key, self._label_key, "tools", "images", "image"):
            found = [] if key in row else [name for name in row if same_name(name, key)]
            if len(found) > 1:
                raise InstarError(f"both {found[0]!r} and {found[1]!r} could be the column {key!r}")
            spellings |= dict.fromkeys(found, key)
        if self._prompt_key not in (*row, *spellings.values()):
            raise InstarError(f"no column {self._prompt_key!r}; this row has {', '.join(map(str, row)) or 'none'}")
        return spellings


def _nested(cell: str, column: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas writes Python's form
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    raise InstarError(f"the cell in {column!r} must be valid JSON, and {cell[:40]!r} is not")


def _unpadded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None or key == "content"}
    return [*map(_unpadded, value)] if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image):
        return image_bytes(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent to an agent")

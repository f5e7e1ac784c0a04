"""Turns rows into prompts, and refuses the rows that cannot be one."""

import contextlib
import functools
import gc
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import PIL.Image

from instar.data.columns import MISSING, find_renames, list_keys, parse_nested, value_at
from instar.data.tables import HUB_PREFIX, Table, data_set_table, read_table
from instar.tokens.images import image_bytes, place_images
from instar_protocol.errors import InstarError
from instar_protocol.messages import Prompt

log = logging.getLogger("instar.data")

# Tells a chat in a CSV cell from a prompt that happens to start with a bracket.
_CHAT_CELL = re.compile(
    r"""
    \s*\[\s*\{                                  # a list of objects,
    ( \s*["'](role|content)["']                 # whose first key is a message's,
    | (?=.*["']role["']\s*:) .*\]\s*\Z          # or which has a role somewhere and fills the cell
    )""",
    re.DOTALL | re.VERBOSE,
)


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
    A key with dots, such as "reward_model.ground_truth", leads into a nested column.
    """
    prompts = convert_rows(data, prompt_key, label_key, source)
    first = prompts[0].content
    are_conversations = prompt_key != "prompt" and isinstance(first, list) and first[-1]["role"] == "assistant"
    if isinstance(data, str | os.PathLike) and not are_conversations:  # supervised training needs no labels
        mention_missing_labels(prompts, label_key, os.fspath(data))
    return prompts


def convert_rows(data: Any, prompt_key: str, label_key: str, source: str) -> list[Prompt]:
    """Does the work of `read_prompts`, and logs nothing."""
    name = source or "the prompts"
    image_folder = Path()
    has_python_objects = False
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
        table = read_table(name, prompt_key)
        if not name.startswith(HUB_PREFIX):
            image_folder = Path(name).parent
    elif hasattr(data, "features") and hasattr(data, "to_list"):
        table = data_set_table(data)
    elif isinstance(data, Mapping) or hasattr(data, "columns"):  # iterating over these would yield their keys
        raise InstarError('read_prompts needs rows: give one split of a data set, or a frame\'s to_dict("records")')
    else:
        table = Table(enumerate(data, 1), "row")
        has_python_objects = True

    converter = _Converter(prompt_key, label_key, source, image_folder, table.only_text, table.padded)
    convert = converter.from_object if has_python_objects else converter.from_row
    prompts = []
    with _garbage_collection_paused():
        for number, row in table.rows:
            try:
                prompts.append(convert(row))
            except InstarError as error:
                raise InstarError(f"{name}, {table.unit} {number}: {error}") from None
    if not prompts:
        raise InstarError(f"{name} holds no prompts")
    check_labels(prompts, label_key, name)
    return prompts


def check_labels(prompts: list[Prompt], label_key: str, name: str) -> None:
    """Refuses a `label_key` that was given and matches no row. Labels are optional, but that is a typo."""
    if label_key != "label" and all(value_at(prompt.row, label_key) is MISSING for prompt in prompts):
        raise InstarError(f"{name} has no column {label_key!r}; it has {list_keys(prompts[0].row)}")


def mention_missing_labels(prompts: list[Prompt], label_key: str, name: str) -> None:
    """Warns if no prompt has a label. An agent that compares its replies with None would reward nothing."""
    if all(prompt.label is None for prompt in prompts):
        _warn_once(
            f"{name} has nothing under {label_key!r}, so each label is None. If the agent needs labels, "
            f"set label_key. The first row has {list_keys(prompts[0].row)}"
        )


@functools.cache
def _warn_once(message: str) -> None:
    """Each evaluation reads its prompts again."""
    log.warning("%s", message)


def as_prompt(item: Any, prompt_key: str = "prompt", label_key: str = "label", source: str = "") -> Prompt:
    """Returns the prompt for a single row, string, chat or `Prompt`."""
    return _Converter(prompt_key, label_key, source, Path()).from_object(item)


def is_messages(value: Any) -> bool:
    """Returns whether the value is a chat: a list of one or more dicts that each have a role."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)


@dataclass
class _Converter:
    """Makes the prompts of one table."""

    prompt_key: str
    label_key: str
    source: str
    image_folder: Path  # to which the paths of images are relative
    only_text: bool = False  # these two as in `Table`
    padded: bool = False
    # The latest row's columns and their renames, which most likely suit the next row too.
    _columns: set[str] | None = None
    _renames: dict[str, str] = field(default_factory=dict)

    def from_object(self, item: Any) -> Prompt:
        """Converts an item from the user's Python, whose values may be of types that the bus cannot carry."""
        if isinstance(item, Prompt):
            return msgspec.structs.replace(item, source=self.source) if self.source else item
        if isinstance(item, Mapping):
            item = dict(item)
        try:
            row = msgspec.to_builtins(item, builtin_types=[bytes], enc_hook=_to_builtin)
        except TypeError as error:
            raise InstarError(str(error)) from None
        return self.from_row(row)

    def from_row(self, row: Any) -> Prompt:
        """Converts a dict of columns, a string or a chat."""
        row = self._as_columns(row)
        content = value_at(row, self.prompt_key)
        if content is MISSING:
            raise InstarError(f"no column {self.prompt_key!r}; this row has {list_keys(row)}")
        label = value_at(row, self.label_key)
        tools = row.get("tools")
        images = row.get("images") or row.get("image")

        if self.only_text and isinstance(content, str) and _CHAT_CELL.match(content):
            content = _parse_cell(content, self.prompt_key)
        if tools and isinstance(tools, str):  # in any format, since data sets store schemas that differ as text
            tools = _parse_cell(tools, "tools")
        if self.only_text and images and images.startswith("["):
            images = _parse_cell(images, "images")
        if self.padded:
            content = _without_padding(content)
            tools = _without_padding(tools)

        _check_content(content, self.prompt_key)
        if tools and not _is_list_of_dicts(tools):
            raise InstarError("'tools' must be a list of tool schemas")
        if images or not isinstance(content, str):
            content = _chat_with_images(content, images, self.image_folder)
        return Prompt(content, None if label is MISSING else label, tools or None, row, self.source)

    def _as_columns(self, row: Any) -> dict[str, Any]:
        """Returns the row as a dict, in which the columns that we read have our spelling."""
        if not isinstance(row, dict):
            if not (isinstance(row, str) or is_messages(row)):
                raise InstarError(f"a row must be an object with columns, a string or chat messages, not {row!r:.60}")
            row = {self.prompt_key: row}
        if row.keys() != self._columns:
            self._renames = find_renames(row, (self.prompt_key, self.label_key, "tools", "images", "image"))
            self._columns = set(row)
        if self._renames:
            return {self._renames.get(name, name): value for name, value in row.items()}
        return row


def _check_content(content: Any, prompt_key: str) -> None:
    is_text = isinstance(content, str) and content != "" and not content.isspace()
    if is_text or is_messages(content):
        return
    problem = f"{prompt_key!r} must be a non-empty string or a list of chat messages"
    if isinstance(content, dict) and "0" in content:  # a whole column, by row number
        problem += '; from pandas, save with orient="records"'
    raise InstarError(problem)


def _chat_with_images(content: str | list[dict[str, Any]], images: Any, folder: Path) -> list[dict[str, Any]]:
    """Returns the prompt as a chat whose images are bytes. `images` is a list, a single image or nothing."""
    if isinstance(content, list):
        for message in content:
            parts = message.get("content")
            if not (isinstance(parts, str | None) or _is_list_of_dicts(parts)):
                raise InstarError("a message's content must be a string, or a list of parts that are objects")
    if not isinstance(images, list):
        images = [images] if images else []
    return place_images(content, images, folder)


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _parse_cell(cell: str, column: str) -> Any:
    value = parse_nested(cell)
    if value is MISSING:
        raise InstarError(f"the cell in {column!r} must be valid JSON, and {cell[:40]!r} is not")
    return value


def _without_padding(value: Any) -> Any:
    """Drops the keys that Arrow has filled with None. A message's content may really be None, and stays."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None or key == "content"}
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    return value


def _to_builtin(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image):
        return image_bytes(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent to an agent")


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """The collector would search a million new rows for cycles again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""Reads the rows of a file or a Hugging Face data set, each with its place for error messages."""

import importlib.util
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from instar.data.columns import has_column
from instar.data.csv_rows import csv_rows
from instar.data.json_rows import json_rows
from instar.data.text import read_text
from instar_protocol.errors import InstarError, describe

HUB_PREFIX = "hf:"
_PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_SUFFIXES = (".csv", ".tsv")
_JSON_START = re.compile(r"\s*[\[{]")


@dataclass(frozen=True)
class Table:
    """Rows to read once, and what their format did to nested values such as chats."""

    rows: Iterator[tuple[int, Any]]  # each row after its number
    unit: str  # what that number counts: "line" or "row"
    only_text: bool = False  # as in CSV: a nested value can come only as JSON in a cell
    padded: bool = False  # as in Arrow: a nested dict has None for each key that only other rows have


def read_table(source: str, column: str) -> Table:
    """Opens a file, a folder or `hf:NAME`. The header or the list of rows is found by `column`, which must exist."""
    path = Path(source)
    if source.startswith(HUB_PREFIX) or path.is_dir():
        return data_set_table(_load_data_set(source))
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _PARQUET_SUFFIXES:
        return Table(enumerate(_parquet_rows(path), 1), "row", padded=True)
    text = read_text(path)
    if suffix in _JSON_SUFFIXES or (suffix not in _CSV_SUFFIXES and _JSON_START.match(text)):
        return _json_table(text, source, column)
    return Table(csv_rows(text, source, column), "line", only_text=True)


def data_set_table(data_set: Any) -> Table:
    """Returns the rows of a `datasets.Dataset` with their images as stored. Iterating over it would decode them."""
    return Table(enumerate(data_set.to_list(), 1), "row", padded=True)


def _json_table(text: str, source: str, column: str) -> Table:
    rows = json_rows(text, source)
    first_rows = list(itertools.islice(rows, 2))
    if len(first_rows) == 1:
        _, only_value = first_rows[0]
        if wrapped := _wrapped_rows(only_value, source, column):
            return Table(enumerate(wrapped, 1), "row")
    return Table(itertools.chain(first_rows, rows), "line")


def _wrapped_rows(value: Any, source: str, column: str) -> list[Any] | None:
    """Returns the rows inside an object such as {"data": [...]}, or None if the value is no such wrapper."""
    if not isinstance(value, dict):
        return None
    keys = [key for key, item in value.items() if _is_list_of_rows(item, column)]
    if not keys:
        return None
    if len(keys) > 1 or has_column(value, column):
        raise InstarError(f"{source} has {column!r} in {keys[0]!r} and elsewhere: keep only the rows")
    return value[keys[0]]


def _is_list_of_rows(value: Any, column: str) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and has_column(value[0], column)


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
            yield from batch.to_pylist(maps_as_pydicts="strict")
    except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
        raise InstarError(f"cannot read {path} as Parquet: {error}") from None


def _load_data_set(source: str) -> Any:
    """Loads one split of `hf:NAME?subset=S&split=S`, where the name may be a folder, or of `save_to_disk`'s folder."""
    if not importlib.util.find_spec("datasets"):
        raise InstarError(f"{source} is a folder or a Hugging Face data set, which needs: pip install datasets")
    import datasets

    name, _, query = source.removeprefix(HUB_PREFIX).partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    if unknown := options.keys() - {"subset", "split"}:
        raise InstarError(f"{source}: a data set takes subset and split, not {unknown.pop()}")
    split = options.get("split")
    try:
        if Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, options.get("subset"), split=split)
    except Exception as error:  # the library raises many kinds, and its own words are the best that we have
        raise InstarError(f"cannot load the data set {name}: {describe(error)}") from None

    has_splits = isinstance(loaded, dict)
    if not has_splits:
        return loaded
    if split is None and len(loaded) == 1:
        (split,) = loaded
    if split not in loaded:
        raise InstarError(f"{name} has the splits {', '.join(loaded)}: name one, as in hf:{name}?split=NAME")
    return loaded[split]

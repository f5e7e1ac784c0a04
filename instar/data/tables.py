"""The rows of a file or a Hugging Face data set, each with its place for error messages."""

import csv
import importlib.util
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from instar.data.text import read_text
from instar_protocol.errors import InstarError, describe

HUB_PREFIX = "hf:"
_TITLE_LINES = 50  # above a header, at most
_DELIMITERS = ("\x1f", ",", "\t", ";", "|")  # the first stands for none
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # files that were joined keep their marks
_ARRAY_LINES = re.compile(r"\s*\[.*\][ \t]*\n\s*\[")  # a chat on each
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


@dataclass(frozen=True)
class Table:
    rows: Iterator[tuple[int, Any]]  # each with its number
    unit: str  # which that number counts: "line" or "row"
    only_text: bool = False  # whether nested values can come only as JSON in a cell
    padded: bool = False  # whether a map has None for each key that only its neighbours have


def read_table(source: str, column: str) -> Table:
    """`column` is one that must exist, by which a header is found."""
    path = Path(source)
    if source.startswith(HUB_PREFIX) or path.is_dir():
        return Table(enumerate(_data_set(source).to_list(), 1), "row", padded=True)
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in (".parquet", ".pq"):
        return Table(enumerate(_parquet(path), 1), "row", padded=True)
    text = read_text(path)
    if kind in (".jsonl", ".ndjson", ".json") or (kind not in (".csv", ".tsv") and re.match(r"\s*[\[{]", text)):
        return _json(text, source, column)
    return Table(_delimited(text, source, column), "line", only_text=True)


def same_name(name: object, other: str) -> bool:
    return isinstance(name, str) and name.strip().casefold() == other.strip().casefold()


def _json(text: str, source: str, column: str) -> Table:
    def has_column(value: Any) -> bool:
        return isinstance(value, dict) and any(same_name(key, column) for key in value)

    rows = _json_values(text, source)
    match first := list(itertools.islice(rows, 2)):
        case [(_, dict(whole))]:  # such as {"data": [...]}
            inner = [key for key, value in whole.items() if isinstance(value, list) and value and has_column(value[0])]
            if len(inner) + has_column(whole) > 1:
                raise InstarError(f"{source} has {column!r} in {inner[0]!r} and elsewhere: keep only the rows")
            if inner:
                return Table(enumerate(whole[inner[0]], 1), "row")
    return Table(itertools.chain(first, rows), "line")


def _json_values(text: str, source: str) -> Iterator[tuple[int, Any]]:
    """Those that follow each other, on lines of their own or not, or else those of the one array."""

    def skip(start: int) -> int:
        return _SPACE.match(text, start).end()  # type: ignore[union-attr]

    decode, place, line, counted = json.JSONDecoder().raw_decode, skip(0), 1, 0
    in_array, risky = text.startswith("[", place) and not _ARRAY_LINES.match(text), bool(_SURROGATE.search(text))
    place = skip(place + 1) if in_array else place
    try:
        while not text.startswith("]", place) if in_array else place < len(text):
            line, counted = line + text.count("\n", counted, place), place
            value, end = decode(text, place)
            if risky:  # half of a surrogate pair is valid JSON, but no text
                json.dumps(value, ensure_ascii=False).encode()
            yield line, value
            place = skip(end)
            if in_array and not text.startswith("]", place):
                if not text.startswith(",", place):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, place)
                place = skip(place + 1)
        if in_array and (place := skip(place + 1)) < len(text):
            raise json.JSONDecodeError("More follows the array, but a row must be an object", text, place)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at {f'line {error.lineno}, ' * (error.lineno != line)}"
        raise InstarError(f"{source}, line {line}: not JSON: {cause}column {error.colno}") from None
    except (ValueError, RecursionError) as error:
        cause = "half of a surrogate pair is not valid in UTF-8" if isinstance(error, UnicodeError) else str(error)
        raise InstarError(f"{source}, line {line}: {cause}") from None


def _delimited(text: str, source: str, column: str) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = io.StringIO(text, newline="\n")
    titles = list(itertools.islice(lines, _TITLE_LINES))
    if not text.strip():
        return
    number, delimiter, header = _find_header(titles, source, column)
    names = [name.strip() for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InstarError(f"{source}, line {number}: the column {twice[0]!r} comes twice")
    width = max(index for index, name in enumerate(names, 1) if name)
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:width])
    body: Iterable[str] = itertools.chain(titles[number:], lines)
    quoting: Any = _tab_quoting(body := list(body), width, source, number) if delimiter == "\t" else csv.QUOTE_MINIMAL
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True, quoting=quoting)
    line = number + 1
    try:
        for cells in reader:
            if "".join(cells).strip("\x1a \t\xa0") and not _repeats(cells, header):
                if len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
                    hint = f"; put a cell that holds {delimiter!r} in double quotes" if len(cells) > width else ""
                    raise InstarError(f"{source}, line {line}: {len(cells)} cells, but the header has {width}{hint}")
                row = dict(zip(names, cells, strict=False))
                row.pop("", None)  # such as pandas' index
                yield line, row
            line = number + reader.line_num + 1
    except csv.Error as error:
        cause = "a cell that starts with a double quote must end with one, and double those inside"
        raise InstarError(f"{source}, line {line}: {cause} ({error})") from None


def _tab_quoting(lines: list[str], width: int, source: str, above: int) -> int:
    """Spreadsheets quote the cells of such a file, and other tools take a quote for a character like any other."""
    if width == 1 or not all(line.count("\t") == width - 1 for line in lines if line.strip()):
        return csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter="\t", strict=True)
    try:
        joined = next((row for row, _ in enumerate(reader, 1) if reader.line_num != row), None)
    except csv.Error:
        return csv.QUOTE_NONE
    if joined:
        raise InstarError(f"{source}, line {above + joined}: a quote may or may not join rows; save the file as CSV")
    return csv.QUOTE_MINIMAL


def _repeats(cells: list[str], header: list[str]) -> bool:
    """As in files that were joined."""
    return len(cells) == len(header) and all(
        same_name(cell.lstrip("\ufeff").strip('"'), name) for cell, name in zip(cells, header, strict=True)
    )


def _find_header(lines: list[str], source: str, column: str) -> tuple[int, str, list[str]]:
    """The first line that names the column, unless it looks like a row of a table that began above it."""

    def cells(line: str, delimiter: str) -> list[str]:  # quotes after a space are left in by the reader
        return [cell.replace('"', "") for cell in next(csv.reader([line], delimiter=delimiter), [])]

    def names(line: str, delimiter: str) -> list[str]:
        return [cell.strip() for cell in cells(line, delimiter) if cell.strip()]

    def delimiter_of(line: str) -> str | None:
        fitting = [d for d in _DELIMITERS if any(same_name(name, column) for name in names(line, d))]
        return max(fitting, key=lambda d: len(names(line, d)), default=None)

    hint = ""
    for index, line in enumerate(lines):
        if delimiter := delimiter_of(line):
            width, below = len(names(line, delimiter)), next(filter(str.strip, lines[index + 1 :]), "")
            if (other := delimiter_of(below)) and len(names(below, other)) > width:
                raise InstarError(f"{source}, line {index + 1}: this line or the next could be the header")
            depth = 2 if width == 1 else 1  # a title is as wide as a single column
            if index < depth or any(len(names(lines[index - n - 1], delimiter)) != width for n in range(depth)):
                return index + 1, delimiter, cells(line, delimiter)
            hint = f". If line {index + 1} is the header, put a blank line above it"
            break
    readings = ((number, names(line, d)) for number, line in enumerate(lines, 1) for d in _DELIMITERS)
    number, found = max(readings, key=lambda reading: len(reading[1]))
    raise InstarError(f"{source}, line {number}: no column {column!r}; the header has {', '.join(found):.500}{hint}")


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
            yield from batch.to_pylist(maps_as_pydicts="strict")
    except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
        raise InstarError(f"cannot read {path} as Parquet: {error}") from None


def _data_set(source: str) -> Any:
    """`hf:NAME?subset=S&split=S`, where the name may be a folder, or a folder from `save_to_disk`."""
    if not importlib.util.find_spec("datasets"):
        raise InstarError(f"{source} is a folder or a Hugging Face data set, which needs: pip install datasets")
    import datasets

    name, _, query = source.removeprefix(HUB_PREFIX).partition("?")
    choices = dict(parse_qsl(query, keep_blank_values=True))
    if unknown := choices.keys() - {"subset", "split"}:
        raise InstarError(f"{source}: a data set takes subset and split, not {unknown.pop()}")
    try:
        if Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists():
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, choices.get("subset"), split=choices.get("split"))
    except Exception as error:  # the library raises many kinds, and its own words are the best that we have
        raise InstarError(f"cannot load the data set {name}: {describe(error)}") from None
    if not isinstance(found, dict):
        return found
    split = choices.get("split", next(iter(found)) if len(found) == 1 else None)
    if split not in found:
        raise InstarError(f"{name} has the splits {', '.join(found)}: name one, as in hf:{name}?split=NAME")
    return found[split]

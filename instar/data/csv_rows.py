"""Splits CSV or TSV text into rows. The `csv` module parses them, once this module has found the header.

The header is the line that names a known column, which also tells the delimiter. `csv.Sniffer` cannot do that job:
it goes by how often characters occur, and prompts are full of commas and quotes.
"""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from instar.data.columns import has_column, same_name
from instar_protocol.errors import InstarError

_HEADER_SEARCH_LINES = 50
_NO_DELIMITER = "\x1f"  # for a single column, whose cells may then have commas
_DELIMITERS = (_NO_DELIMITER, ",", "\t", ";", "|")
_BLANKS = "\x1a \t\xa0"  # with DOS's end-of-file mark and the no-break space
_MAX_FIELD_SIZE = 2**31 - 1  # the highest limit that the csv module takes on every platform


@dataclass(frozen=True)
class _Header:
    line: int  # its number, from 1
    delimiter: str
    cells: list[str]  # with their spaces, and without quotes

    @property
    def width(self) -> int:
        """The number of columns, up to the last that has a name."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def has_space_after_delimiter(self) -> bool:
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1 : self.width])

    def is_repeated_by(self, cells: list[str]) -> bool:
        """Returns whether a row is the header again, as in files that were joined."""
        if len(cells) != len(self.cells):
            return False
        for cell, name in zip(cells, self.cells, strict=True):
            if not same_name(cell.lstrip("\ufeff").strip('"'), name):
                return False
        return True


def csv_rows(text: str, source: str, column: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row after the number of the line on which it starts. `source` names the file in errors.

    The header is found by `column`, which must exist. Title lines above the header and blank rows are left out.
    """
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), _MAX_FIELD_SIZE)))
    lines = io.StringIO(text, newline="\n")
    first_lines = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    header = _find_header(first_lines, source, column)
    names = _column_names(header, source)
    width = header.width

    body = itertools.chain(first_lines[header.line :], lines)
    for line, cells in _parse_body(body, header, source):
        if not "".join(cells).strip(_BLANKS) or header.is_repeated_by(cells):
            continue
        if len(cells) != width:
            _check_width(cells, header, f"{source}, line {line}")
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)  # a column with no name, such as pandas' index
        yield line, row


def _column_names(header: _Header, source: str) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    for name in names:
        if name and names.count(name) > 1:
            raise InstarError(f"{source}, line {header.line}: the column {name!r} comes twice")
    return names


def _check_width(cells: list[str], header: _Header, place: str) -> None:
    """Refuses a row with fewer cells than the header, or with more that are not blank."""
    width = header.width
    problem = f"{place}: {len(cells)} cells, but the header has {width}"
    if len(cells) < width:
        raise InstarError(problem)
    if "".join(cells[width:]).strip():
        raise InstarError(f"{problem}; put a cell that holds {header.delimiter!r} in double quotes")


def _parse_body(body: Iterable[str], header: _Header, source: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each row below the header, after the number of the line on which the row starts."""
    quoting: Any = csv.QUOTE_MINIMAL
    if header.delimiter == "\t":
        body = list(body)
        quoting = _tsv_quoting(body, header, source)
    reader = csv.reader(
        body,
        delimiter=header.delimiter,
        skipinitialspace=header.has_space_after_delimiter,
        strict=True,
        quoting=quoting,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        cause = "a cell that starts with a double quote must end with one, and double those inside"
        raise InstarError(f"{source}, line {line}: {cause} ({error})") from None


def _tsv_quoting(body: list[str], header: _Header, source: str) -> int:
    """Spreadsheets quote the cells of a TSV file, and other tools take a quote for a character like any other."""
    tabs = header.width - 1
    each_line_is_a_row = tabs > 0 and all(line.count("\t") == tabs for line in body if line.strip())
    if not each_line_is_a_row:
        return csv.QUOTE_MINIMAL
    reader = csv.reader(body, delimiter="\t", strict=True)
    try:
        for rows_read, _ in enumerate(reader, 1):
            if reader.line_num != rows_read:
                line = header.line + rows_read
                raise InstarError(f"{source}, line {line}: a quote may or may not join rows; save the file as CSV")
    except csv.Error:
        return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _find_header(lines: list[str], source: str, column: str) -> _Header:
    """Returns the first line that names `column`, unless that line looks like a row of a table that began above."""
    for number, line in enumerate(lines, 1):
        delimiter = _header_delimiter(line, column)
        if delimiter is None:
            continue
        width = len(_names(line, delimiter))
        if _starts_with_wider_header(lines[number:], column, width):
            raise InstarError(f"{source}, line {number}: this line or the next could be the header")
        if _ends_in_a_table(lines[: number - 1], delimiter, width):
            hint = f"If line {number} is the header, put a blank line above it"
            raise InstarError(f"{_describe_missing_column(lines, source, column)}. {hint}")
        return _Header(number, delimiter, _cells(line, delimiter))
    raise InstarError(_describe_missing_column(lines, source, column))


def _header_delimiter(line: str, column: str) -> str | None:
    """Returns the delimiter that splits the line into the most names with `column` among them, if any does."""
    fitting = [delimiter for delimiter in _DELIMITERS if has_column(_names(line, delimiter), column)]
    return max(fitting, key=lambda delimiter: len(_names(line, delimiter)), default=None)


def _starts_with_wider_header(lines: list[str], column: str, width: int) -> bool:
    first_line = next((line for line in lines if line.strip()), "")
    delimiter = _header_delimiter(first_line, column)
    return delimiter is not None and len(_names(first_line, delimiter)) > width


def _ends_in_a_table(lines: list[str], delimiter: str, width: int) -> bool:
    rows_needed = 2 if width == 1 else 1  # a title is as wide as a single column
    last_lines = lines[-rows_needed:]
    return len(last_lines) == rows_needed and all(len(_names(line, delimiter)) == width for line in last_lines)


def _describe_missing_column(lines: list[str], source: str, column: str) -> str:
    """Takes the first line with the most names for the header."""
    header_line = 1
    header_names: list[str] = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            names = _names(line, delimiter)
            if len(names) > len(header_names):
                header_line = number
                header_names = names
    return f"{source}, line {header_line}: no column {column!r}; the header has {', '.join(header_names):.500}"


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter), [])
    return [cell.replace('"', "") for cell in cells]  # the reader leaves quotes in if a space precedes them


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in _cells(line, delimiter) if cell.strip()]

"""Matches the names of columns, whatever their case and the spaces around them."""

from collections.abc import Collection, Iterable

from instar_protocol.errors import InstarError


def same_name(name: object, other: str) -> bool:
    """Returns whether two names mean the same column."""
    return isinstance(name, str) and name.strip().casefold() == other.strip().casefold()


def has_column(names: Iterable[object], column: str) -> bool:
    """Returns whether any of the names means `column`."""
    return any(same_name(name, column) for name in names)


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

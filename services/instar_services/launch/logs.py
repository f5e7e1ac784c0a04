"""The form of a service's log, which the launcher reads back for warnings and for the cause of a stop."""

import logging
import re
from pathlib import Path

FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
ERROR_PREFIX = "instar: error: "
NEW_LIFE = "--- a new process starts ---\n"
_CONTINUED = "  | "
_WARNING = re.compile(r"\S+ \S+ WARNING instar\S*: (.*)")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).replace("\n", "\n" + _CONTINUED)


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(FORMAT))
    logging.getLogger().addHandler(handler)
    logging.getLogger("instar").setLevel(logging.INFO)


def warnings(lines: list[str]) -> list[str]:
    entries = "\0".join(lines).replace("\0" + _CONTINUED, "\n").split("\0")
    return [entry[match.start(1) :] for entry in entries if (match := _WARNING.match(entry))]


def has_error(path: Path) -> bool:
    return ERROR_PREFIX in _tail(path)


def cause(path: Path) -> str:
    """A service's own last words, or else the end of its log."""
    text = _tail(path)
    if ERROR_PREFIX in text:
        return ": " + text.rpartition(ERROR_PREFIX)[2]
    return ":\n" + "\n".join(text.splitlines()[-15:])


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 32768))
            return file.read().decode(errors="replace").rpartition(NEW_LIFE)[2].rstrip()
    except OSError:
        return ""

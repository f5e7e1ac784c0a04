"""The form of a service's log, from which the launcher shows warnings and the cause of a stop."""

import logging
import re
from pathlib import Path

from instar.records.terminal import escape_output

FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
ERROR_PREFIX = "instar: error: "
NEW_LIFE = "--- a new process starts ---\n"  # a restarted service appends to the same log
_CONTINUED = "  | "  # starts each further line of a message
_WARNING = re.compile(r"\S+ \S+ WARNING instar\S*: (.*)")
_TAIL_BYTES = 32768
_SHOWN_LINES = 15


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).replace("\n", "\n" + _CONTINUED)


def configure() -> None:
    """Sends this process's log to stderr, in the form that `warnings` reads. All its output stays plain text."""
    escape_output()
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(FORMAT))
    logging.getLogger().addHandler(handler)
    logging.getLogger("instar").setLevel(logging.INFO)


def warnings(lines: list[str]) -> list[str]:
    """Returns the whole text of each of Instar's own warnings in these lines of a log."""
    entries: list[str] = []
    for line in lines:
        if entries and line.startswith(_CONTINUED):
            entries[-1] += "\n" + line.removeprefix(_CONTINUED)
        else:
            entries.append(line)
    return [entry[match.start(1) :] for entry in entries if (match := _WARNING.match(entry))]


def cause(path: Path) -> str:
    """Returns the error that a service printed, or else the end of its log, to append to "NAME stopped"."""
    text = _tail(path)
    if ERROR_PREFIX in text:
        return ": " + text.rpartition(ERROR_PREFIX)[2]
    return ":\n" + "\n".join(text.splitlines()[-_SHOWN_LINES:])


def _tail(path: Path) -> str:
    """Returns the end of what the service's latest process wrote."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    return text.rpartition(NEW_LIFE)[2].rstrip()

"""A run's folder holds its metrics and its trajectories, so that reading them needs no bus."""

import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Message, StepEvent

METRICS = "metrics.jsonl"
FINDINGS = "check.json"
TRAJECTORIES = "trajectories.msgpack"
_LENGTH = struct.Struct("<Q")


def append_metrics(folder: Path, line: Mapping[str, float | None]) -> None:
    with (folder / METRICS).open("a") as file:
        file.write(json.dumps(line, allow_nan=False) + "\n")


def append_message(folder: Path, message: Group | StepEvent) -> None:
    data = encode(message)
    with (folder / TRAJECTORIES).open("ab") as file:
        file.write(_LENGTH.pack(len(data)) + data)


def read_messages(folder: Path) -> Iterator[Message]:
    """Stops before a message that is still being written."""
    try:
        file = (folder / TRAJECTORIES).open("rb")
    except (FileNotFoundError, NotADirectoryError):
        raise InstarError(f"{folder} holds no trajectories: it has no {TRAJECTORIES}") from None
    with file:
        while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
            (length,) = _LENGTH.unpack(header)
            if file.tell() + length > (folder / TRAJECTORIES).stat().st_size:
                return
            yield decode(file.read(length))


def trained_steps(folder: Path) -> int:
    if not (folder / METRICS).exists():
        return 0
    return sum('"reward"' in line for line in (folder / METRICS).read_text().splitlines())

"""A run's folder holds its metrics and its trajectories, so that reading them needs no bus."""

import contextlib
import fcntl
import json
import math
import os
import re
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, BinaryIO

from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Message, StepEvent

CONFIG = "config.toml"
METRICS = "metrics.jsonl"
VERSION = "version"  # the highest that any trainer of this run has begun to push
FINDINGS = "check.json"
TRAJECTORIES = "trajectories.msgpack"
CUTS = "cuts"  # each size to which the trajectories were cut back, for those who follow them
TOKENIZER = "tokenizer.json"
_LENGTH = struct.Struct("<Q")


def finite(line: Mapping[str, float | None]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in line.items()}


def append_metrics(folder: Path, line: Mapping[str, float | None]) -> None:
    with (folder / METRICS).open("a") as file:
        file.write(json.dumps(finite(line)) + "\n")


def append_message(folder: Path, message: Group | StepEvent) -> None:
    data = encode(message)
    with (folder / TRAJECTORIES).open("ab") as file:
        file.write(_LENGTH.pack(len(data)) + data)


def record_end(file: BinaryIO, start: int) -> int | None:
    """Leaves the file at the record's message. None for a record that is still being written."""
    file.seek(start)
    header = file.read(_LENGTH.size)
    end = start + _LENGTH.size + int.from_bytes(header, "little")
    return end if len(header) == _LENGTH.size and end <= os.fstat(file.fileno()).st_size else None


def read_messages(folder: Path, start: int = 0) -> Iterator[Message]:
    with (folder / TRAJECTORIES).open("rb") as file:
        while end := record_end(file, start):
            yield decode(file.read(end - file.tell()))
            start = end


def sizes(folder: Path) -> dict[str, int]:
    """Of the records, once they are safely on disk."""
    paths = [path for path in (folder / METRICS, folder / TRAJECTORIES) if path.exists()]
    for path in paths:
        sync(path)
    return {path.name: path.stat().st_size for path in paths}


def cut_back(folder: Path, earlier: Mapping[str, int]) -> None:
    """Drops what a run recorded after the checkpoint that it goes on from."""
    for name, size in sizes(folder).items():
        os.truncate(folder / name, min(size, earlier.get(name, 0)))
    if (folder / TRAJECTORIES).exists():
        with (folder / CUTS).open("a") as file:
            file.write(f"{(folder / TRAJECTORIES).stat().st_size}\n")


def replace_file(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """A reader finds the old content or the new, even if we die in between."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content.encode() if isinstance(content, str) else content)
    sync(partial)
    partial.replace(path)


def lock(path: Path, refusal: str) -> IO[str]:
    """Held until the file is closed."""
    file = path.open("w")
    for _ in range(20):  # a reader takes it for a moment, to see whether the run is live
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        time.sleep(0.02)
    raise InstarError(refusal)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def trained_steps(folder: Path) -> int:
    if not (folder / METRICS).exists():
        return 0
    return sum('"reward"' in line for line in (folder / METRICS).read_text().splitlines())


def checkpoints(folder: Path) -> list[Path]:
    """The whole checkpoints of a run, oldest first."""
    found = [path for path in folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

"""The files in a run's folder. It has the run's metrics and trajectories, so that reading them needs no bus.

The trajectory file is a series of records. Each is a length in 8 bytes, and then a message of that length.
"""

import contextlib
import fcntl
import functools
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
CUTS = "cuts"  # each size to which the trajectory file was cut back, for the subscribers that follow it
TOKENIZER = "tokenizer.json"
RUN_LOCK = "run.lock"  # held by the live launcher
TRAINER_LOCK = "trainer.lock"  # held by the live trainer

_RECORD_LENGTH = struct.Struct("<Q")
_LOCK_ATTEMPTS = 20
_LOCK_RETRY_SECONDS = 0.02


def finite(line: Mapping[str, float | None]) -> dict[str, float | None]:
    """Returns the metrics with None for NaN and infinity, which JSON lacks."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in line.items()}


def append_metrics(folder: Path, line: Mapping[str, float | None]) -> None:
    """Adds a line to the metrics file."""
    with (folder / METRICS).open("a") as file:
        file.write(json.dumps(finite(line)) + "\n")


def append_message(folder: Path, message: Group | StepEvent) -> None:
    """Adds a record to the trajectory file."""
    data = encode(message)
    with (folder / TRAJECTORIES).open("ab") as file:
        file.write(_RECORD_LENGTH.pack(len(data)) + data)


def record_end(file: BinaryIO, start: int) -> int | None:
    """Returns the offset after the record at `start`, and leaves the file at that record's message.

    Returns None at the end of the file, and for a record that is still being written.
    """
    file.seek(start)
    header = file.read(_RECORD_LENGTH.size)
    if len(header) < _RECORD_LENGTH.size:
        return None
    (length,) = _RECORD_LENGTH.unpack(header)
    end = start + _RECORD_LENGTH.size + length
    return end if end <= os.fstat(file.fileno()).st_size else None


def read_messages(folder: Path, start: int = 0) -> Iterator[Message]:
    """Yields the message of each whole record in the trajectory file, from the offset `start` on."""
    with (folder / TRAJECTORIES).open("rb") as file:
        while end := record_end(file, start):
            yield decode(file.read(end - file.tell()))
            start = end


def sizes(folder: Path) -> dict[str, int]:
    """Flushes the metrics file and the trajectory file to disk, and returns their sizes in bytes, by name."""
    paths = [path for path in (folder / METRICS, folder / TRAJECTORIES) if path.exists()]
    for path in paths:
        sync(path)
    return {path.name: path.stat().st_size for path in paths}


def cut_back(folder: Path, earlier: Mapping[str, int]) -> None:
    """Drops what a run recorded after the checkpoint that it resumes from. `earlier` is that checkpoint's `sizes`."""
    for name, size in sizes(folder).items():
        os.truncate(folder / name, min(size, earlier.get(name, 0)))
    trajectories = folder / TRAJECTORIES
    if trajectories.exists():
        with (folder / CUTS).open("a") as file:
            file.write(f"{trajectories.stat().st_size}\n")


def replace_file(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Writes a file so that a reader finds the old content or the new, even if this process dies in between."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with open(partial, "wb", opener=functools.partial(os.open, mode=mode)) as file:
        file.write(content.encode() if isinstance(content, str) else content)
    sync(partial)
    partial.replace(path)


def lock(path: Path, refusal: str) -> IO[str]:
    """Locks a file until the returned handle is closed. Raises InstarError with `refusal` if it is locked already."""
    file = path.open("w")
    for _ in range(_LOCK_ATTEMPTS):  # a reader takes the lock for a moment, to see whether the run is live
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        time.sleep(_LOCK_RETRY_SECONDS)
    raise InstarError(refusal)


def sync(path: Path) -> None:
    """Waits until a file or a folder's entries are safely on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def trained_steps(folder: Path) -> int:
    """Returns the number of training steps in the metrics file. Only their lines have a `reward`."""
    if not (folder / METRICS).exists():
        return 0
    lines = (folder / METRICS).read_text().splitlines()
    return sum('"reward"' in line for line in lines)


def checkpoints(folder: Path) -> list[Path]:
    """Returns the folders of a run's whole checkpoints, oldest first."""
    whole = [path for path in folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(whole, key=lambda path: int(path.name.removeprefix("step-")))

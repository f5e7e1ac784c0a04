"""The files in a run's folder. It has the run's metrics and trajectories, so that reading them needs no bus."""

import contextlib
import fcntl
import functools
import json
import logging
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from instar.records.metrics_file import Line, parse_metrics
from instar.records.trajectory_file import TrajectoryFile, to_record
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Message, StepEvent

log = logging.getLogger("instar.records")

CONFIG = "config.toml"
METRICS = "metrics.jsonl"
VERSION = "version"  # the highest that any trainer of this run has begun to push
LINEAGE = "lineage.json"  # the versions that no resume has rolled back
FINDINGS = "check.json"
TRAJECTORIES = "trajectories.msgpack"
CUTS = "cuts"  # each size to which the trajectory file was cut back, for the subscribers that follow it
TOKENIZER = "tokenizer.json"
RUN_LOCK = "run.lock"  # held by the live launcher
TRAINER_LOCK = "trainer.lock"  # held by the live trainer

_LOCK_ATTEMPTS = 20
_LOCK_RETRY_SECONDS = 0.02


def finite(line: Mapping[str, float | None]) -> dict[str, float | None]:
    """Returns the metrics with None for NaN and infinity, which JSON lacks."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in line.items()}


def append_metrics(folder: Path, line: Mapping[str, float | None]) -> None:
    """Adds a line to the metrics file."""
    with (folder / METRICS).open("a") as file:
        file.write(json.dumps(finite(line)) + "\n")


def append_message(folder: Path, message: Group | StepEvent, encoded: bytes = b"") -> None:
    """Adds a record to the trajectory file. `encoded` is the message as it arrived, if it did."""
    record = to_record(message, encoded)
    with (folder / TRAJECTORIES).open("ab") as file:
        file.writelines(record)


def read_metrics(folder: Path) -> Iterator[Line]:
    """Yields each whole entry of the metrics file, and then warns if the file has anything else."""
    damaged_lines = []
    for number, text in enumerate(_metrics_lines(folder), 1):
        entries, is_damaged = parse_metrics(text)
        yield from entries
        if is_damaged:
            damaged_lines.append(number)
    if damaged_lines:
        first, *others = damaged_lines
        lines = f"line {first} and {len(others)} more" if others else f"line {first}"
        log.warning("%s is damaged in %s. Only its whole entries are read", folder / METRICS, lines)


def _metrics_lines(folder: Path) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), (folder / METRICS).open(errors="replace") as file:
        yield from file


def open_trajectories(folder: Path) -> TrajectoryFile:
    """Opens the trajectory file for reading, or raises FileNotFoundError."""
    return TrajectoryFile(folder / TRAJECTORIES, cuts(folder))


def read_messages(folder: Path, start: int = 0) -> Iterator[Message]:
    """Yields the message of each whole record in the trajectory file, from the offset `start` on."""
    with contextlib.suppress(FileNotFoundError), open_trajectories(folder) as file:
        while entry := file.read(start):
            if entry.message:
                yield entry.message
            start = entry.next_position


def sizes(folder: Path) -> dict[str, int]:
    """Flushes the metrics file and the trajectory file to disk, and returns their sizes in bytes, by name."""
    paths = [path for path in (folder / METRICS, folder / TRAJECTORIES) if path.exists()]
    for path in paths:
        sync(path)
    return {path.name: path.stat().st_size for path in paths}


def cut_back(folder: Path, earlier: Mapping[str, int]) -> dict[str, int]:
    """Drops what a run recorded after the checkpoint that it resumes from. `earlier` is that checkpoint's `sizes`.

    A file that has lost its end since then is cut to its last whole record, with a warning. Returns the new sizes.
    """
    kept = {}
    for name in (METRICS, TRAJECTORIES):
        path = folder / name
        expected = earlier.get(name, 0)
        kept[name] = _whole_size(path, expected)
        if kept[name] < expected:
            log.warning(
                f"{path} is cut short: its whole records end at byte {kept[name]:,}, and at the checkpoint it had "
                f"{expected:,} bytes. The records in between are lost. Training does not depend on them, and goes on"
            )
        if path.exists():
            os.truncate(path, kept[name])
    if (folder / TRAJECTORIES).exists() or earlier.get(TRAJECTORIES):
        all_cuts = [*cuts(folder), kept[TRAJECTORIES]]
        replace_file(folder / CUTS, "".join(f"{size}\n" for size in all_cuts))
    return kept


def cuts(folder: Path) -> list[int]:
    """Returns each size to which `cut_back` has cut the trajectory file, oldest first."""
    try:
        whole_lines = (folder / CUTS).read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    return [int(line) for line in whole_lines if line.isdigit()]


def _whole_size(path: Path, limit: int) -> int:
    """Returns the offset after the last whole record in the first `limit` bytes of the metrics or trajectory file."""
    if not limit or not path.exists():
        return 0
    with path.open("rb") as file:
        file.seek(limit - 1)
        if any(file.read(1)):  # no record ends with a zero, which is what a crashed file system fills a file with
            return limit
    if path.name == METRICS:
        return path.read_bytes().rfind(b"\n", 0, limit) + 1
    with open_trajectories(path.parent) as trajectories:
        return trajectories.whole_size(limit)


def replace_file(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Writes a file so that a reader finds the old content or the new, even if this process dies in between."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb", opener=functools.partial(os.open, mode=mode)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def lock(path: Path, refusal: str) -> IO[str]:
    """Locks a file until the returned handle is closed. Raises InstarError with `refusal` if it is locked already."""
    file = path.open("w")
    for _ in range(_LOCK_ATTEMPTS):  # a reader takes the lock for a moment, to see whether the run is live
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        time.sleep(_LOCK_RETRY_SECONDS)
    raise InstarError(refusal)


def is_locked(path: Path) -> bool:
    """Returns whether any process holds the `lock` on a file."""
    with contextlib.suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def sync(path: Path) -> None:
    """Waits until a file or a folder's entries are safely on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def trained_steps(folder: Path) -> int:
    """Returns the number of the last training step in the metrics file, or 0. Only their lines have a `reward`."""
    for text in reversed(list(_metrics_lines(folder))):
        entries, _ = parse_metrics(text)
        if steps := [entry["step"] for entry in entries if "reward" in entry]:
            return steps[-1]
    return 0


def checkpoints(folder: Path) -> list[Path]:
    """Returns the folders of a run's whole checkpoints, oldest first."""
    whole = [path for path in folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(whole, key=lambda path: int(path.name.removeprefix("step-")))

"""Which settings made which of a run's steps.

`history/from-step-N/` has copies of `config.toml` and `inputs.json` as they were when the run went on to step N.
They hold until the next such folder. A start that changes nothing, or that trains nothing, adds no folder.
"""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from instar.records import run_files

INPUTS = "inputs.json"  # a digest of each model and file that the config names, by path
_HISTORY = "history"
_FILES = (run_files.CONFIG, INPUTS)
_ENTRY_NAME = re.compile(r"from-step-(\d+)")


@dataclass(frozen=True, order=True)
class Entry:
    """The settings from `first_step` on, whose files lie in `folder`."""

    first_step: int
    folder: Path


def entries(run_folder: Path) -> list[Entry]:
    """Returns a run's history, oldest first."""
    paths = run_folder.glob(f"{_HISTORY}/*")
    return sorted(Entry(int(match[1]), path) for path in paths if (match := _ENTRY_NAME.fullmatch(path.name)))


def folder_of_step(run_folder: Path, step: int) -> Path:
    """Returns the folder with the settings that made a step. For a run with no history, that is the run's own."""
    earlier = [entry for entry in entries(run_folder) if entry.first_step <= step]
    return earlier[-1].folder if earlier else run_folder


def record(run_folder: Path, first_step: int) -> None:
    """Notes that the folder's present settings make the steps from `first_step` on, unless its history says so."""
    files = _read(run_folder)
    so_far = entries(run_folder)
    if not files or (so_far and _read(so_far[-1].folder) == files):
        return
    partial = run_folder / _HISTORY / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    for name, content in files.items():
        run_files.replace_file(partial / name, content)
    partial.rename(partial.with_name(f"from-step-{first_step}"))


def cut_back(run_folder: Path, step: int) -> None:
    """Drops the entries of the steps after `step`, which a resume has rolled back."""
    for entry in reversed(entries(run_folder)):
        if entry.first_step > step:
            shutil.rmtree(entry.folder)


def restore_latest(run_folder: Path) -> None:
    """Puts back the settings of the latest steps, in place of any that a start brought and never trained with."""
    so_far = entries(run_folder)
    if not so_far:
        return
    latest = _read(so_far[-1].folder)
    present = _read(run_folder)
    for name in _FILES:
        if name not in latest:
            (run_folder / name).unlink(missing_ok=True)
        elif latest[name] != present.get(name):
            run_files.replace_file(run_folder / name, latest[name])


def _read(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in _FILES if (folder / name).exists()}

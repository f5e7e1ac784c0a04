"""Folders that all ranks write together, and that appear whole or not at all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError

from instar.records.run_files import sync
from instar.weights import ranks
from instar_protocol.errors import InstarError, describe


@contextlib.contextmanager
def atomic_folder(folder: Path, replace: bool = False) -> Iterator[Path]:
    """Yields a temporary folder for all ranks to fill, and renames it to `folder` once they all have."""
    exists = ranks.broadcast(folder.exists())
    if exists and not replace:
        raise InstarError(f"cannot save: {folder} already exists")
    partial = folder.with_name(folder.name + ".partial")
    if ranks.rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    _wait_for_all_ranks()
    try:
        yield partial
    except (OSError, SafetensorError, dcp.CheckpointException) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise InstarError(f"cannot write {folder}; the disk may be full: {describe(_root_cause(error))}") from None
    _wait_for_all_ranks()
    if ranks.rank() == 0:
        _move_into_place(partial, folder)
    _wait_for_all_ranks()


def _move_into_place(partial: Path, folder: Path) -> None:
    # Without the syncs, a power cut could leave the folder's name without its data.
    for path in (*partial.rglob("*"), partial):
        sync(path)
    old = folder.with_name(folder.name + ".old")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    partial.rename(folder)
    sync(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def _root_cause(error: BaseException) -> BaseException:
    """Returns the operating system's error if one lies behind `error`, and otherwise the first failure."""
    rank_failures = [failure for failure, _ in getattr(error, "failures", {}).values()]  # of a CheckpointException
    first = rank_failures[0] if rank_failures else error
    return first.__context__ if isinstance(first.__context__, OSError) else first


def _wait_for_all_ranks() -> None:
    ranks.gather(None)

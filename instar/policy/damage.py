"""Finds damage in a checkpoint before anything is loaded from it.

torch stores each tensor as a zip archive, with a CRC. It does not check those when it loads, so flipped or zeroed
bytes would become weights.
"""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch.distributed.checkpoint as dcp

from instar.weights import ranks
from instar_protocol.errors import InstarError, describe


class DamagedCheckpoint(InstarError):
    """A file of a checkpoint is missing, cut short or altered."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns a failure to parse a checkpoint's file into DamagedCheckpoint."""
    try:
        yield path
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path.parent} is damaged: {path.name} is missing") from None
    except (OSError, MemoryError):  # such as a network file system's hiccup, which says nothing about the file
        raise
    except Exception as error:
        problem = f"{path.name} is cut short or altered ({describe(error)})"
        raise DamagedCheckpoint(f"{path.parent} is damaged: {problem}") from None


def check_archive(data: bytes) -> None:
    """Raises BadZipFile unless these bytes are what `torch.save` wrote."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile("a checksum differs")


def check_shards(folder: Path) -> None:
    """Reads each tensor once, a share on each rank. Every rank must call, and raises the same DamagedCheckpoint."""
    damage = None
    try:
        with reading(folder / ".metadata"):
            items = dcp.FileSystemReader(folder).read_metadata().storage_data.values()
        for item in list(items)[ranks.rank() :: ranks.count()]:
            with reading(folder / item.relative_path) as path, path.open("rb") as file:
                file.seek(item.offset)
                check_archive(file.read(item.length))
    except DamagedCheckpoint as error:
        damage = error
    if found := [error for error in ranks.gather(damage) if error]:
        raise found[0]

"""Folders that appear whole or not at all, and the sharded checkpoints that go in them."""

import contextlib
import json
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError

from instar.policy.optimizer import OffloadedAdamW
from instar.records.run_files import sync
from instar.weights import ranks
from instar_protocol.errors import InstarError, describe

FORMAT = 1
_MANIFEST = "instar.json"

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one rank is no mistake


@contextlib.contextmanager
def new_folder(folder: Path, replace: bool = False) -> Iterator[Path]:
    """Yields a folder for all ranks to fill, and gives it its name once they have."""
    if ranks.broadcast(folder.exists()) and not replace:
        raise InstarError(f"cannot save: {folder} already exists")
    partial = folder.with_name(folder.name + ".partial")
    if ranks.rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    ranks.gather(None)
    try:
        yield partial
    except (OSError, SafetensorError, dcp.CheckpointException) as error:
        shutil.rmtree(partial, ignore_errors=True)
        failures = [failure for failure, _ in getattr(error, "failures", {}).values()] or [error]
        cause = failures[0].__context__ if isinstance(failures[0].__context__, OSError) else failures[0]
        raise InstarError(f"cannot write {folder}; the disk may be full: {describe(cause)}") from None
    ranks.gather(None)
    if ranks.rank() == 0:
        for path in (*partial.rglob("*"), partial):  # or a power cut could leave the name without the data
            sync(path)
        old = folder.with_name(folder.name + ".old")
        shutil.rmtree(old, ignore_errors=True)
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
        sync(folder.parent)
        shutil.rmtree(old, ignore_errors=True)
    ranks.gather(None)


def save(
    folder: Path, tensors: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer, files: dict[str, bytes]
) -> None:
    """Each rank writes its own shards, and rank 0 the other files."""
    moments = {name: state for name, tensor in tensors.items() if (state := optimizer.state.get(tensor))}
    with new_folder(folder) as partial:
        dcp.save({"model": _detached(tensors), "optimizer": moments}, checkpoint_id=partial)
        if ranks.rank() == 0:
            shapes = {name: {key: list(t.shape) for key, t in state.items()} for name, state in moments.items()}
            (partial / _MANIFEST).write_text(json.dumps({"format": FORMAT, "optimizer": shapes}))
            for name, data in files.items():
                (partial / name).write_bytes(data)


def load(folder: Path, tensors: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer | None) -> None:
    """Each rank reads the shards that it holds now, however many ranks wrote them."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
    except (FileNotFoundError, NotADirectoryError):
        raise InstarError(f"{folder} is not a checkpoint: it has no {_MANIFEST}") from None
    if manifest["format"] > FORMAT:
        raise InstarError(f"{folder} has format {manifest['format']}; this Instar reads up to {FORMAT}")
    stored: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    ours = {f"model.{name}": tensor.shape for name, tensor in tensors.items()}
    theirs = {key: entry.size for key, entry in stored.items() if key.startswith("model.")}
    if odd := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
        raise InstarError(f"{folder} is of another model or loader: {odd[0].removeprefix('model.')} differs")

    def blank(parameter: torch.Tensor, shape: list[int]) -> torch.Tensor:
        """Moments are sharded like their parameter. A step count is not."""
        if shape != [*parameter.shape]:
            return torch.zeros(shape, device=parameter.device)
        return torch.zeros_like(parameter).to("cpu" if isinstance(optimizer, OffloadedAdamW) else parameter.device)

    groups = optimizer.param_groups if optimizer else []
    trained = {id(parameter) for group in groups for parameter in group["params"]}
    moments = {
        name: {key: blank(tensors[name], shape) for key, shape in shapes.items()}
        for name, shapes in manifest["optimizer"].items()
        if id(tensors[name]) in trained
    }
    dcp.load({"model": _detached(tensors), "optimizer": moments}, checkpoint_id=folder)
    if optimizer:
        optimizer.state.clear()
        optimizer.state.update({tensors[name]: state for name, state in moments.items()})


def _detached(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.detach() for name, tensor in tensors.items()}

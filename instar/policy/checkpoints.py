"""Checkpoints of the weights and the optimizer's state, in the sharded format of torch.distributed.checkpoint.

Beside the shards lies a manifest with the shapes of the optimizer's state. Loading needs those shapes, because it
reads into tensors that exist already, and a new optimizer has none.

AutoModel's own classes name and fuse their tensors in their own way. Their checkpoints also say where each of the
model's usual tensors lies, so that the weights can be read on a machine that cannot run AutoModel.
"""

import json
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp

from instar.policy.atomic_folder import atomic_folder
from instar.policy.damage import DamagedCheckpoint, check_shards, reading
from instar.policy.optimizer import OffloadedAdamW
from instar.weights import ranks
from instar.weights.cuts import Cut
from instar.weights.table import WeightTable
from instar_protocol.errors import InstarError

FORMAT = 1
_MANIFEST = "instar.json"
_CUTS = "cuts.json"

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one rank is no mistake


def save(
    folder: Path, tensors: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer, files: dict[str, bytes]
) -> None:
    """Writes a checkpoint. Each rank writes its own shards, and rank 0 also writes the manifest and `files`."""
    states = {name: optimizer.state[tensor] for name, tensor in tensors.items() if optimizer.state.get(tensor)}
    optimizer_state = {name: _only_tensors(state) for name, state in states.items()}
    plain_state = {name: plain for name, state in states.items() if (plain := _only_plain_values(state))}
    with atomic_folder(folder) as partial:
        dcp.save({"model": _detached(tensors), "optimizer": optimizer_state}, checkpoint_id=partial)
        if ranks.rank() == 0:
            shapes = {name: _shapes(state) for name, state in optimizer_state.items()}
            manifest = {"format": FORMAT, "optimizer": shapes, "plain_optimizer_state": plain_state}
            (partial / _MANIFEST).write_text(json.dumps(manifest))
            for name, data in files.items():
                (partial / name).write_bytes(data)


def load(folder: Path, tensors: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer | None) -> None:
    """Reads a checkpoint into `tensors` and the optimizer. Each rank reads its shards, however many ranks wrote."""
    manifest = _read_manifest(folder)
    check_shards(folder)
    _check_same_model(folder, tensors)
    optimizer_state = _blank_optimizer_state(optimizer, tensors, manifest["optimizer"]) if optimizer else {}
    dcp.load({"model": _detached(tensors), "optimizer": optimizer_state}, checkpoint_id=folder)
    if optimizer:
        plain_state = manifest.get("plain_optimizer_state", {})
        optimizer.state.clear()
        for name, state in optimizer_state.items():
            optimizer.state[tensors[name]] = state | plain_state.get(name, {})


def cuts_file(table: WeightTable) -> dict[str, bytes]:
    """Returns the file with which `load_by_cuts` can read a checkpoint of the table's tensors."""
    return {_CUTS: msgspec.json.encode(table.cuts)}


def has_cuts(folder: Path) -> bool:
    """Returns whether a checkpoint has the file from `cuts_file`."""
    return (folder / _CUTS).exists()


def load_by_cuts(folder: Path, table: WeightTable) -> None:
    """Reads a checkpoint's weights into another implementation of the same model, one tensor at a time."""
    check_format(folder)
    check_shards(folder)
    with reading(folder / _CUTS) as path:
        cuts = msgspec.json.decode(path.read_bytes(), type=dict[str, Cut])
    if {name: cut.shape for name, cut in cuts.items()} != {name: cut.shape for name, cut in table.cuts.items()}:
        raise InstarError(f"{folder} is of another model")

    names_by_source = defaultdict(list)
    for name, cut in cuts.items():
        names_by_source[cut.source].append(name)
    entries: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    for source, names in names_by_source.items():
        entry = entries[f"model.{source}"]
        stored = torch.empty(entry.size, dtype=entry.properties.dtype)
        dcp.load({"model": {source: stored}}, checkpoint_id=folder)
        for name in names:
            table.write(name, cuts[name].view(stored))


def check_format(folder: Path) -> None:
    """Raises InstarError if a newer Instar wrote the checkpoint, whose files could pass for damaged."""
    _read_manifest(folder)


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / _MANIFEST).exists():
        raise DamagedCheckpoint(f"{folder} is not a checkpoint: it has no {_MANIFEST}")
    with reading(folder / _MANIFEST) as path:
        manifest = json.loads(path.read_text())
    if manifest["format"] > FORMAT:
        raise InstarError(f"{folder} has format {manifest['format']}; this Instar reads up to {FORMAT}")
    return manifest


def _check_same_model(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Refuses a checkpoint whose weights differ from `tensors` in their names or shapes."""
    entries: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    stored = {key: entry.size for key, entry in entries.items() if key.startswith("model.")}
    expected = {f"model.{name}": tensor.shape for name, tensor in tensors.items()}
    for key in sorted(expected | stored):
        if expected.get(key) != stored.get(key):
            raise InstarError(f"{folder} is of another model or loader: {key.removeprefix('model.')} differs")


def _blank_optimizer_state(
    optimizer: torch.optim.Optimizer, tensors: dict[str, torch.Tensor], stored_shapes: dict[str, dict[str, list[int]]]
) -> dict[str, dict[str, torch.Tensor]]:
    """Returns tensors to load the stored state into, for each parameter that this optimizer trains."""
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    is_offloaded = isinstance(optimizer, OffloadedAdamW)
    state = {}
    for name, shapes in stored_shapes.items():
        parameter = tensors[name]
        if id(parameter) in trained:
            state[name] = {key: _blank_tensor(parameter, shape, is_offloaded) for key, shape in shapes.items()}
    return state


def _blank_tensor(parameter: torch.Tensor, shape: list[int], is_offloaded: bool) -> torch.Tensor:
    """A moment has its parameter's shape, and is sharded like it. A step count is not sharded."""
    if shape != list(parameter.shape):
        return torch.zeros(shape, device=parameter.device)
    return torch.zeros_like(parameter).to("cpu" if is_offloaded else parameter.device)


def _only_tensors(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def _only_plain_values(state: dict[str, Any]) -> dict[str, Any]:
    """Some optimizers count their steps in an int, as Transformers' Adafactor does."""
    plain = {key: value for key, value in state.items() if not isinstance(value, torch.Tensor)}
    for key, value in plain.items():
        if not isinstance(value, int | float | str | None):
            raise InstarError(f"a checkpoint cannot hold the optimizer's {key!r}, which is a {type(value).__name__}")
    return plain


def _shapes(tensors: dict[str, torch.Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _detached(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.detach() for name, tensor in tensors.items()}

"""Reads and writes Hugging Face weight files, a tensor at a time."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

from instar.weights import ranks
from instar.weights.naming import CheckpointForm
from instar.weights.proof import some_of
from instar.weights.shards import Piece, plan_buckets, shapes_by_name, whole_tensors
from instar.weights.table import WeightTable
from instar_protocol.errors import InstarError
from instar_protocol.messages import TensorSpec

FILE_BYTES = 2**30  # the most that a written file takes, unless one tensor is larger
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


def stored_shapes(model_name: str) -> dict[str, list[int]]:
    """Returns the shape of each tensor in a model's safetensors files.

    It downloads nothing, so the result is empty if this machine has no such files.
    """
    shapes: dict[str, list[int]] = {}
    with contextlib.suppress(OSError, ValueError):
        for path in _weight_files(model_name, download=False):
            with safe_open(path, "pt") as stored:
                shapes |= {key: stored.get_slice(key).get_shape() for key in stored.keys()}  # noqa: SIM118
    return shapes


def checkpoint_table(model: Any) -> WeightTable:
    """Returns a Transformers model's weights, in the form of the files that it was loaded from."""
    return WeightTable(model, CheckpointForm(model, stored_shapes(model.config.name_or_path)))


def read_weights(model: Any, model_name: str) -> None:
    """Fills `model` from the safetensors files of `model_name`. Each rank takes only its share."""
    paths = _weight_files(model_name, download=True)
    if absent := [path for path in paths if not path.exists()]:
        raise InstarError(f"several ranks load safetensors files only, and {absent[0]} does not exist")
    table = WeightTable(model, CheckpointForm(model, stored_shapes(model_name)))
    missing = shapes_by_name(table.specs())
    for path in paths:
        with safe_open(path, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118
                if missing.get(key) == stored.get_slice(key).get_shape():
                    table.write(key, stored.get_tensor(key))
                    del missing[key]
    if missing:
        raise InstarError(f"the model {model_name!r} has no weights that fit {some_of(list(missing))}")


def write_weights(table: WeightTable, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Saves the weights as safetensors files. Every rank must call. Rank 0 writes, with one file in memory at once."""
    tensors = table.specs(dtype)
    files = _split_into_files(tensors)
    weight_map: dict[str, str] = {}
    for number, specs in enumerate(files, 1):
        file = _SINGLE_FILE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        weight_map |= {spec.name: file for spec in specs}
        if gathered := dict(whole_tensors(_pieces_on_rank_0(table, specs))):
            save_file(gathered, folder / file, {"format": "pt"})

    if len(files) > 1 and ranks.rank() == 0:
        total_size = sum(_tensor_bytes(spec) for spec in tensors)
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / _INDEX_FILE).write_text(json.dumps(index))


def _weight_files(model_name: str, download: bool) -> list[Path]:
    """Returns the paths that a model's safetensors files should have. They need not exist."""
    folder = Path(model_name)
    if not (model_name and folder.is_dir()):  # a model that was made from a config has no name
        patterns = ["model*.safetensors", _INDEX_FILE]
        folder = Path(snapshot_download(model_name, allow_patterns=patterns, local_files_only=not download))
    index = folder / _INDEX_FILE
    weight_map = json.loads(index.read_text())["weight_map"] if index.exists() else {}
    files = set(weight_map.values()) or {_SINGLE_FILE}
    return [folder / file for file in sorted(files)]


def _split_into_files(tensors: list[TensorSpec]) -> list[list[TensorSpec]]:
    files: list[list[TensorSpec]] = []
    file_bytes = 0
    for spec in tensors:
        if not files or file_bytes + _tensor_bytes(spec) > FILE_BYTES:
            files.append([])
            file_bytes = 0
        files[-1].append(spec)
        file_bytes += _tensor_bytes(spec)
    return files


def _tensor_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize


def _pieces_on_rank_0(table: WeightTable, specs: list[TensorSpec]) -> Iterator[tuple[Piece, torch.Tensor]]:
    """Gathers these tensors, and yields their pieces in host memory. The other ranks take part, and yield nothing."""
    for pieces in plan_buckets(specs):
        bucket = table.gather(pieces)
        if ranks.rank() == 0:
            for piece in pieces:
                yield piece, piece.view(bucket).cpu()

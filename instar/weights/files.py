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
from instar.weights.shards import Piece, plan_buckets, whole_tensors
from instar.weights.table import WeightTable
from instar_protocol.errors import InstarError
from instar_protocol.messages import TensorSpec

FILE_BYTES = 2**30
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def stored_shapes(model_name: str) -> dict[str, list[int]]:
    """Of each tensor in a model's safetensors files. Empty if this machine has none, for it downloads nothing."""
    shapes: dict[str, list[int]] = {}
    with contextlib.suppress(OSError, ValueError):
        for path in _weight_files(model_name, download=False):
            with safe_open(path, "pt") as stored:
                shapes |= {key: stored.get_slice(key).get_shape() for key in stored.keys()}  # noqa: SIM118
    return shapes


def read_weights(model: Any, model_name: str) -> None:
    """Each rank takes only its share."""
    paths = _weight_files(model_name, download=True)
    if absent := [path for path in paths if not path.exists()]:
        raise InstarError(f"several ranks load safetensors files only, and {absent[0]} does not exist")
    table = WeightTable(model, CheckpointForm(model, stored_shapes(model_name)))
    missing = {spec.name: spec.shape for spec in table.specs()}
    for path in paths:
        with safe_open(path, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118
                if missing.get(key) == stored.get_slice(key).get_shape():
                    table.write(key, stored.get_tensor(key))
                    del missing[key]
    if missing:
        raise InstarError(f"the model {model_name!r} has no weights that fit {some_of(list(missing))}")


def _weight_files(model_name: str, download: bool) -> list[Path]:
    folder = Path(model_name)
    if not (model_name and folder.is_dir()):  # a model that was made from a config has no name
        patterns = ["model*.safetensors", _INDEX]
        folder = Path(snapshot_download(model_name, allow_patterns=patterns, local_files_only=not download))
    index = json.loads((folder / _INDEX).read_text())["weight_map"] if (folder / _INDEX).exists() else {}
    return [folder / file for file in sorted(set(index.values()) or {_SINGLE})]


def write_weights(table: WeightTable, folder: Path) -> None:
    """Every rank must call. Rank 0 writes, and holds one file's tensors at a time."""
    files: list[list[TensorSpec]] = []
    size = total = 0
    for spec in table.specs():
        length = math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize
        if not files or size + length > FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(spec)
        size, total = size + length, total + length

    weight_map: dict[str, str] = {}
    for number, specs in enumerate(files, 1):
        file = _SINGLE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        weight_map |= dict.fromkeys((spec.name for spec in specs), file)
        if tensors := dict(whole_tensors(_pieces_on_rank_0(table, specs))):
            save_file(tensors, folder / file, {"format": "pt"})
    if len(files) > 1 and ranks.rank() == 0:
        (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))


def _pieces_on_rank_0(table: WeightTable, specs: list[TensorSpec]) -> Iterator[tuple[Piece, torch.Tensor]]:
    for pieces in plan_buckets(specs):
        bucket = table.gather(pieces)
        if ranks.rank() == 0:
            yield from ((piece, piece.view(bucket).cpu()) for piece in pieces)

"""Tells a peft adapter from a whole model, and finds the files of either. The launcher uses this, so it needs no torch.

In this file, `name` is a hub id or a folder.
"""

import functools
import json
from pathlib import Path
from typing import Any

from instar_protocol.errors import InstarError

ADAPTER_CONFIG = "adapter_config.json"
_WHOLE_MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def find_file(name: str, file_name: str) -> Path | None:
    """Returns the path of one of a model's files, or None if it has none. A hub model's file is fetched."""
    if not Path(name).is_dir():
        return _hub_file(name, file_name)
    path = Path(name, file_name)
    return path if path.is_file() else None


def adapter_settings(name: str) -> dict[str, Any] | None:
    """Returns the contents of an adapter's config, or None if `name` is no adapter."""
    path = find_file(name, ADAPTER_CONFIG)
    if path is None:
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InstarError(f"cannot read {path}: {error}") from None


def adapter_base(name: str) -> str | None:
    """Returns the model that an adapter was trained on, or None if `name` is no adapter."""
    settings = adapter_settings(name)
    if settings is None:
        return None
    if any(Path(name, file_name).exists() for file_name in _WHOLE_MODEL_FILES):
        raise InstarError(
            f"{name} holds both a whole model and an adapter, and nothing says whether the adapter is merged already. "
            "Give each a folder of its own"
        )
    base = settings.get("base_model_name_or_path")
    remedy = f"set base_model_name_or_path in its {ADAPTER_CONFIG}"
    if not isinstance(base, str) or not base:
        raise InstarError(f"the adapter {name} names no base model: {remedy}")
    if settings.get("revision"):
        raise InstarError(f"the adapter {name} needs a revision of {base}: download that, clear revision, and {remedy}")
    if find_file(base, ADAPTER_CONFIG):
        raise InstarError(f"the base of the adapter {name} is another adapter, {base}: merge that one, and {remedy}")
    if not find_file(base, "config.json"):
        raise InstarError(f"the adapter {name} needs the model {base!r}, which cannot be found: {remedy}")
    return base


def holder_of(name: str, *file_names: str) -> str:
    """Returns where to load such files from: `name`, or the base model of an adapter that has none of them."""
    base = adapter_base(name)
    if base is None or any(find_file(name, file_name) for file_name in file_names):
        return name
    return base


@functools.cache
def _hub_file(name: str, file_name: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file_name))
    except Exception:  # the hub's client raises many kinds, and loading the model will report any that matters
        return None

"""Loads a chat format in about a third of the time, for a command that loads no weights."""

import importlib
import logging
import sys
from typing import Any

from instar.models.adapters import adapter_base, find_file
from instar.tokens.chat import ChatFormat


def load_without_torch(name: str, **settings: Any) -> ChatFormat:
    """Works like `ChatFormat.load`, but where it can, it keeps Transformers from importing torch.

    Transformers then has no models for the rest of this process. So import the user's code first.
    """
    if sys.modules.keys().isdisjoint({"torch", "transformers"}) and not _may_see_images(name):
        _import_transformers_alone()
    return ChatFormat.load(name, **settings)


def _may_see_images(name: str) -> bool:
    """An image processor needs torch."""
    path = find_file(adapter_base(name) or name, "config.json")
    return path is None or b"vision_config" in path.read_bytes()


def _import_transformers_alone() -> None:
    """Transformers looks for torch once, as it is imported."""
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None
    logging.disable(logging.WARNING)  # it would warn that torch is missing
    try:
        importlib.import_module("transformers")
    finally:
        logging.disable(logging.NOTSET)
        del modules["torch"]

"""Writes a policy's LoRA adapters as a folder that peft loads."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from instar.models.loading import transformers_class
from instar.models.merging import Factors
from instar.models.settings import sees_images
from instar.policy.lora import ADAPTER
from instar.weights import ranks
from instar.weights.table import adapted_layers, whole


def save_adapters(model: Any, merged: dict[str, Factors], folder: Path) -> None:
    """Writes the model's adapters. Every rank must call this.

    `merged` has the factors of an adapter that the model started from. They are in its weights, but not in those of
    the base model, so the folder must have them too.
    """
    layers = adapted_layers(model)
    factors = {
        name: Factors(down=whole(layer.lora_A[ADAPTER].weight).cpu(), up=whole(layer.lora_B[ADAPTER].weight).cpu())
        for name, layer in layers.items()
    }
    if ranks.rank() != 0:
        return

    settings = _settings(model)
    if merged:
        scaled = {name: Factors(down, up * layers[name].scaling[ADAPTER]) for name, (down, up) in factors.items()}
        settings.r = settings.r + max(len(each.down) for each in merged.values())
        settings.lora_alpha = settings.r  # a scale of 1, since the factors have theirs in them
        factors = _stacked([merged, scaled], settings.r)
        settings.target_modules = sorted(factors)

    tensors = {}
    for name, (down, up) in factors.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = down
        tensors[f"base_model.model.{name}.lora_B.weight"] = up
    settings.save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _settings(model: Any) -> Any:
    """Returns peft's config, with what its auto classes need to find the base model."""
    settings = copy.deepcopy(model.peft_config[ADAPTER])
    settings.inference_mode = True
    base = model.config.name_or_path  # empty for a model that was made from a config
    if base:
        settings.base_model_name_or_path = str(Path(base).absolute()) if Path(base).is_dir() else base
    if sees_images(model.config):  # peft has no task for these
        model_class = transformers_class(model)
        settings.auto_mapping = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
    else:
        settings.task_type = "CAUSAL_LM"
    return settings


def _stacked(adapters: list[dict[str, Factors]], rank: int) -> dict[str, Factors]:
    """Returns one adapter of that rank that adds what all these add. Zeros fill up a layer that needs less."""
    stacked = {}
    for name in set().union(*adapters):
        parts = [adapter[name] for adapter in adapters if name in adapter]
        down = torch.cat([part.down for part in parts], 0)
        up = torch.cat([part.up for part in parts], 1)
        spare = rank - len(down)
        stacked[name] = Factors(
            torch.nn.functional.pad(down, (0, 0, 0, spare)), torch.nn.functional.pad(up, (0, spare))
        )
    return stacked

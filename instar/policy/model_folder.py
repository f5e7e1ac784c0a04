"""Writes a trained model as a folder that Transformers loads."""

from pathlib import Path
from typing import Any

import torch

from instar.models.saving import save_chat_settings, save_settings
from instar.policy.adapter_folder import save_adapters
from instar.policy.atomic_folder import atomic_folder
from instar.policy.backbone import Backbone
from instar.weights import ranks
from instar.weights.files import write_weights
from instar.weights.table import adapted_layers


def save_model_folder(
    folder: Path, backbone: Backbone, processor: Any, replace: bool, dtype: torch.dtype, files: dict[str, bytes]
) -> None:
    """Writes the weights, any LoRA adapters, the configs, the tokenizer and `files`. Every rank must call this."""
    model = backbone.model
    with atomic_folder(folder, replace) as partial:
        if adapted_layers(model) and backbone.merged_factors is not None:
            save_adapters(model, backbone.merged_factors, partial / "adapter")
            if ranks.rank() == 0:  # the base model may have another chat template
                save_chat_settings(getattr(model, "generation_config", None), processor, partial / "adapter")
        write_weights(backbone.weights, partial, dtype)
        if ranks.rank() == 0:
            save_settings(model, processor, partial, dtype)
            for name, data in files.items():
                (partial / name).write_bytes(data)

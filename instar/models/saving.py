"""Writes what a model's folder holds besides the weights: the configs and the tokenizer."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from instar_protocol.errors import InstarError, describe


def save_settings(model: Any, processor: Any, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Writes the configs and the tokenizer of a model whose weights are saved as `dtype`."""
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    generation_config = copy.deepcopy(getattr(model, "generation_config", None))
    # Older code sets these on the model's config, where Transformers refuses to save them.
    for key, value in config._get_generation_parameters().items():
        generation_config = generation_config or GenerationConfig.from_model_config(config)
        setattr(generation_config, key, value)
        delattr(config, key)

    config.save_pretrained(folder)
    save_chat_settings(generation_config, processor, folder)


def save_chat_settings(generation_config: Any, processor: Any, folder: Path) -> None:
    """Writes the files that hold the tokenizer, the chat template and the stop tokens."""
    if generation_config is not None:
        # `save_pretrained` refuses settings that load well, such as a temperature without `do_sample`.
        generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])
    if processor is not None:
        processor.save_pretrained(folder)


def check_settings_can_be_saved(model: Any, processor: Any) -> None:
    """Rehearses `save_settings`, and raises InstarError for what would otherwise fail after all the training."""
    with tempfile.TemporaryDirectory(prefix="instar-") as folder:
        try:
            save_settings(model, processor, Path(folder))
        except Exception as error:  # each of the library's savers raises its own kinds
            raise InstarError(f"this model's configs or tokenizer cannot be saved: {describe(error)}") from error

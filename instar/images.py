"""Images travel as the bytes of a file, with the span of token ids that stands for each."""

import io
from typing import Any

import PIL.Image
import torch

from instar_protocol.errors import InstarError
from instar_protocol.messages import Image


def open_image(image: Image) -> PIL.Image.Image:
    try:
        return PIL.Image.open(io.BytesIO(image.data)).convert("RGB")
    except (OSError, PIL.Image.DecompressionBombError) as error:
        raise InstarError(f"an image cannot be read: {error}") from None


def image_inputs(processor: Any, images: list[Image], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """What a model's forward pass takes, besides the ids, for one row that holds these images."""
    text, pictures = processor.image_token * len(images), [open_image(image) for image in images]
    inputs = dict(processor(text=[text], images=[pictures], return_tensors="pt"))
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in inputs:
            inputs[name] = torch.tensor(processor.create_mm_token_type_ids(input_ids.tolist()))
    return {
        name: t.to(input_ids.device)
        for name, t in inputs.items()
        if name not in ("input_ids", "attention_mask")
    }

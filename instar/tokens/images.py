"""Images travel as a file's bytes. In a chat message, one is the part {"type": "image", "image": bytes}."""

import base64
import hashlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image

from instar_protocol.errors import InstarError
from instar_protocol.messages import Image

if TYPE_CHECKING:
    import torch

PLACEHOLDER = "<image>"  # in a prompt's text, as data sets write it
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_UNREADABLE = (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError)


def open_image(data: bytes) -> PIL.Image.Image:
    try:
        return PIL.Image.open(io.BytesIO(data), formats=_FORMATS).convert("RGB")
    except _UNREADABLE as error:
        cause = f"it is no {', '.join(_FORMATS)} file" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise InstarError(f"an image cannot be read: {cause}") from None


def image_bytes(source: Any, folder: Path = Path()) -> bytes:
    """From a PIL image, bytes, a data URL or a path, or a map that holds one as data sets store it."""
    match source:
        case bytes():
            return source
        case PIL.Image.Image():
            source.convert("RGB").save(file := io.BytesIO(), "PNG")
            return file.getvalue()
        case str() if source.startswith("data:"):
            try:
                return base64.b64decode(source.split(";base64,", 1)[1])
            except (IndexError, ValueError):
                raise InstarError("an image's data URL must hold valid base64") from None
        case str() | Path():
            try:
                return (folder / source).read_bytes()
            except (OSError, ValueError) as error:
                raise InstarError(f"cannot read the image {source!s:.200}: {error}"[:400]) from None
        case {"bytes": bytes(found)} | {"path": str(found)} | {"url": str(found)}:
            return image_bytes(found, folder)
    raise InstarError(f"an image must be a PIL image, bytes, a data URL or a path, not {source!r:.100}")


def data_url(data: bytes) -> str:
    try:
        kind = PIL.Image.open(io.BytesIO(data), formats=_FORMATS).get_format_mimetype()
    except _UNREADABLE:
        kind = "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def images_in(messages: list[dict[str, Any]]) -> list[Any]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part.get("image") for content in contents for part in content if part.get("type") == "image"]


def map_images(messages: list[dict[str, Any]], change: Callable[[Any], dict[str, Any]]) -> list[dict[str, Any]]:
    """Replaces each image part, in our form or OpenAI's, by what `change` makes of its source."""

    def changed(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") not in ("image", "image_url"):
            return part
        return change(next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None))

    return [
        m | {"content": [*map(changed, m["content"])]} if isinstance(m.get("content"), list) else m for m in messages
    ]


def place_images(
    content: str | list[dict[str, Any]], images: Sequence[Any], folder: Path = Path()
) -> list[dict[str, Any]]:
    """Messages whose image parts hold bytes.

    `images` fill the placeholders and the empty image parts, in order. With neither, they open the first
    message that is not the system's.
    """

    def split(message: dict[str, Any]) -> dict[str, Any]:
        text = message.get("content")
        if not (images and isinstance(text, str) and PLACEHOLDER in text):
            return message
        parts = [p for piece in text.split(PLACEHOLDER) for p in ({"type": "image"}, {"type": "text", "text": piece})]
        return message | {"content": [part for part in parts[1:] if part.get("text") != ""]}

    messages = [*map(split, [{"role": "user", "content": content}] if isinstance(content, str) else content)]
    places = images_in(map_images(messages, lambda source: {"type": "image", "image": source})).count(None)
    if images and not places:
        index = next((i for i, message in enumerate(messages) if message["role"] != "system"), 0)
        old = messages[index].get("content") or []
        parts = [{"type": "text", "text": old}] if isinstance(old, str) else old
        messages[index] = messages[index] | {"content": [*[{"type": "image"}] * len(images), *parts]}
    elif places != len(images):
        raise InstarError(f"the messages have places for {places} images, and {len(images)} are given")
    given = iter(images)
    return map_images(
        messages,
        lambda source: {"type": "image", "image": image_bytes(next(given) if source is None else source, folder)},
    )


def node_keys(token_ids: np.ndarray, images: list[Image]) -> np.ndarray:
    """What makes inputs equal: their ids, but within an image a negative number that stands for it."""
    keys = token_ids.astype(np.int64)
    for image in images:
        digest = hashlib.blake2b(image.data, digest_size=7).digest()
        keys[image.start : image.end] = -1 - int.from_bytes(digest)
    return keys


def image_inputs(processor: Any, images: list[Image], input_ids: "torch.Tensor") -> dict[str, "torch.Tensor"]:
    """What a model's forward pass takes, besides the ids, for one row that holds these images."""
    text, pictures = processor.image_token * len(images), [open_image(image.data) for image in images]
    inputs = dict(processor(text=[text], images=[pictures], return_tensors="pt"))
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in inputs:
            types = input_ids.new_tensor(processor.create_mm_token_type_ids(input_ids.tolist()))
            inputs[name] = (types == 1).long()  # a video's placeholder that the model has sampled is only text
    return {name: t.to(input_ids.device) for name, t in inputs.items() if name not in ("input_ids", "attention_mask")}

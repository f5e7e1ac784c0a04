"""Images travel as a file's bytes. In a chat message, an image is the part {"type": "image", "image": bytes}."""

import base64
import hashlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image

from instar.tokens.messages import Message, Messages, Parts, as_messages, as_parts, image_part, text_part
from instar_protocol.errors import InstarError
from instar_protocol.messages import Image

if TYPE_CHECKING:
    import torch

PLACEHOLDER = "<image>"  # in a prompt's text, as data sets write it

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_UNREADABLE = (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError)
_PART_TYPES = ("image", "image_url")  # Transformers' and OpenAI's
_SOURCE_KEYS = ("image", "image_url", "url", "path")  # where an image part may hold its source
_MAX_ERROR_CHARACTERS = 400
_NODE_KEY_BYTES = 7  # so that the negated digest fits an int64
_IMAGE_TOKEN_TYPE = 1  # in a processor's token types; text is 0, and video 2


def open_image(data: bytes) -> PIL.Image.Image:
    """Decodes an image file to RGB."""
    try:
        return PIL.Image.open(io.BytesIO(data), formats=_FORMATS).convert("RGB")
    except PIL.UnidentifiedImageError:
        raise InstarError(f"an image cannot be read: it is no {', '.join(_FORMATS)} file") from None
    except _UNREADABLE as error:
        raise InstarError(f"an image cannot be read: {error}") from None


def image_bytes(source: Any, folder: Path = Path()) -> bytes:
    """Returns an image file's bytes.

    `source` is a PIL image, bytes, a data URL, a path relative to `folder`, or a dict that holds one of these as
    data sets store it.
    """
    match source:
        case bytes():
            return source
        case PIL.Image.Image():
            file = io.BytesIO()
            source.convert("RGB").save(file, "PNG")
            return file.getvalue()
        case str() if source.startswith("data:"):
            try:
                _, encoded = source.split(";base64,", 1)
                return base64.b64decode(encoded)
            except ValueError:
                raise InstarError("an image's data URL must hold valid base64") from None
        case str() | Path():
            try:
                return (folder / source).read_bytes()
            except (OSError, ValueError) as error:
                problem = f"cannot read the image {source!s:.200}: {error}"
                raise InstarError(problem[:_MAX_ERROR_CHARACTERS]) from None
        case {"bytes": bytes(found)} | {"path": str(found)} | {"url": str(found)}:
            return image_bytes(found, folder)
    raise InstarError(f"an image must be a PIL image, bytes, a data URL or a path, not {source!r:.100}")


def data_url(data: bytes) -> str:
    """Returns an image file as a base64 data URL."""
    try:
        media_type = PIL.Image.open(io.BytesIO(data), formats=_FORMATS).get_format_mimetype()
    except _UNREADABLE:
        media_type = "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def images_in(messages: Messages) -> list[Any]:
    """Returns what each image part of the messages holds, in order."""
    return [part.get("image") for part in _all_parts(messages) if part.get("type") == "image"]


def map_images(messages: Messages, make_part: Callable[[Any], dict[str, Any]]) -> Messages:
    """Returns the messages with each image part, in our form or OpenAI's, replaced by `make_part(its source)`.

    The source of an empty image part is None.
    """
    mapped = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            parts = [make_part(_source_of(part)) if _is_image(part) else part for part in content]
            message = message | {"content": parts}
        mapped.append(message)
    return mapped


def place_images(content: str | Messages, images: Sequence[Any], folder: Path = Path()) -> Messages:
    """Returns a prompt or an observation as messages whose image parts hold bytes.

    `images` fill the `<image>` placeholders and the empty image parts, in order. With neither, they open the first
    message that is not the system's. Paths are relative to `folder`.
    """
    messages = list(as_messages(content))
    if images:
        messages = [_placeholders_as_parts(message) for message in messages]
    places = sum(_is_image(part) and _source_of(part) is None for part in _all_parts(messages))
    if images and not places:
        index = _first_after_system(messages)
        messages[index] = _with_empty_image_parts(messages[index], len(images))
    elif places != len(images):
        raise InstarError(f"the messages have places for {places} images, and {len(images)} are given")

    unplaced = iter(images)

    def loaded_part(source: Any) -> dict[str, Any]:
        if source is None:
            source = next(unplaced)
        return image_part(image_bytes(source, folder))

    return map_images(messages, loaded_part)


def node_keys(token_ids: np.ndarray, images: list[Image]) -> np.ndarray:
    """Returns a key for each token, of shape [tokens], such that equal keys mean equal inputs to the model.

    A key is the token's id. Different images have the same ids, so within an image the key is a negative number
    that stands for that image.
    """
    keys = token_ids.astype(np.int64)
    for image in images:
        digest = hashlib.blake2b(image.data, digest_size=_NODE_KEY_BYTES).digest()
        keys[image.start : image.end] = -1 - int.from_bytes(digest)
    return keys


def image_inputs(processor: Any, images: list[Image], input_ids: "torch.Tensor") -> dict[str, "torch.Tensor"]:
    """Returns what a model's forward pass takes besides `input_ids`, of shape [1, tokens], which hold these images."""
    text = processor.image_token * len(images)
    pictures = [open_image(image.data) for image in images]
    inputs = dict(processor(text=[text], images=[pictures], return_tensors="pt"))
    # The processor saw only the placeholders, so whatever it says about each token is dropped or made anew.
    inputs.pop("input_ids", None)
    inputs.pop("attention_mask", None)
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in inputs:
            types = input_ids.new_tensor(processor.create_mm_token_type_ids(input_ids.tolist()))
            # A video's placeholder that the model has sampled is only text.
            inputs[name] = (types == _IMAGE_TOKEN_TYPE).long()
    return {name: tensor.to(input_ids.device) for name, tensor in inputs.items()}


def _all_parts(messages: Messages) -> Parts:
    """Returns the parts of the messages whose content is a list."""
    parts = []
    for message in messages:
        if isinstance(message.get("content"), list):
            parts += message["content"]
    return parts


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in _PART_TYPES


def _source_of(part: dict[str, Any]) -> Any:
    for key in _SOURCE_KEYS:
        if part.get(key):
            return part[key]
    return None


def _placeholders_as_parts(message: Message) -> Message:
    """Returns the message with an empty image part for each placeholder in its text."""
    content = message.get("content")
    if not isinstance(content, str) or PLACEHOLDER not in content:
        return message
    parts = []
    for index, text in enumerate(content.split(PLACEHOLDER)):
        if index > 0:
            parts.append(image_part(None))
        if text:
            parts.append(text_part(text))
    return message | {"content": parts}


def _first_after_system(messages: Messages) -> int:
    """Returns the index of the first message that is not the system's, or 0 if all are."""
    for index, message in enumerate(messages):
        if message["role"] != "system":
            return index
    return 0


def _with_empty_image_parts(message: Message, count: int) -> Message:
    empty_parts = [image_part(None)] * count
    own_parts = as_parts(message.get("content") or [])
    return message | {"content": [*empty_parts, *own_parts]}

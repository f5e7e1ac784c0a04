"""Gives vLLM a prompt with images under exactly the request's token ids."""

import asyncio
import dataclasses
import hashlib
from typing import Any

from vllm.inputs import TokensPrompt

from instar.tokens.images import open_image
from instar_protocol.errors import InstarError
from instar_protocol.messages import Generate, Image


async def prompt_with_images(renderer: Any, request: Generate, placeholder: int, salt: str) -> Any:
    """Returns vLLM's processed input for a request. Its caches share work only between prompts with the same `salt`.

    Given the text too, vLLM might change it: for Gemma 3 it merges the line breaks around an image. So vLLM gets the
    images alone, each as the token `placeholder`, and we move them to their places in the request.
    """
    token_ids = request.token_ids.tolist()
    separator = renderer.get_tokenizer().eos_token_id
    pictures = await asyncio.to_thread(_open_images, request.images)
    cache_keys = [f"{salt} {hashlib.sha256(image.data).hexdigest()}" for image in request.images]
    images_alone = TokensPrompt(
        prompt_token_ids=[placeholder, separator] * len(request.images),
        multi_modal_data={"image": pictures},
        multi_modal_uuids={"image": cache_keys},
        cache_salt=salt,
    )
    # vLLM's image cache takes an image for delivered once it is processed, and this request may yet be cancelled.
    (prompt,) = await renderer.render_cmpl_async([images_alone], skip_mm_cache=True)

    expected_ids: list[int] = []  # what `images_alone` should have been expanded to
    places = []
    for image, place in zip(request.images, prompt["mm_placeholders"]["image"], strict=True):
        offset_in_image = place.offset - len(expected_ids)
        places.append(dataclasses.replace(place, offset=image.start + offset_in_image))
        expected_ids += [*token_ids[image.start : image.end], separator]
    if prompt["prompt_token_ids"] != expected_ids:
        raise InstarError("vLLM expanded an image to other token ids than the request has")
    return prompt | {"prompt_token_ids": token_ids, "mm_placeholders": {"image": places}}


def _open_images(images: list[Image]) -> list[Any]:
    return [open_image(image.data) for image in images]

"""Gives vLLM a prompt with images under exactly the request's token ids."""

import asyncio
import dataclasses
import hashlib
from typing import Any

from vllm.inputs import TokensPrompt

from instar.tokens.images import open_image
from instar_protocol.errors import InstarError
from instar_protocol.messages import Generate


async def prompt_with_images(renderer: Any, request: Generate, placeholder: int, salt: str) -> Any:
    """vLLM's processed input. Its caches share work only between prompts with the same `salt`.

    Given the text too, vLLM might change it: for Gemma 3 it merges the line breaks around an image. So it gets the
    images alone, and we move them to their places.
    """
    token_ids = request.token_ids.tolist()
    separator = renderer.get_tokenizer().eos_token_id
    alone = TokensPrompt(
        prompt_token_ids=[placeholder, separator] * len(request.images),
        multi_modal_data={"image": await asyncio.to_thread(lambda: [open_image(i.data) for i in request.images])},
        multi_modal_uuids={"image": [f"{salt} {hashlib.sha256(i.data).hexdigest()}" for i in request.images]},
        cache_salt=salt,
    )
    # That cache takes an image for delivered once it is processed, and this request may yet be cancelled.
    (prompt,) = await renderer.render_cmpl_async([alone], skip_mm_cache=True)

    expected: list[int] = []
    places = []
    for image, place in zip(request.images, prompt["mm_placeholders"]["image"], strict=True):
        places.append(dataclasses.replace(place, offset=image.start + place.offset - len(expected)))
        expected += [*token_ids[image.start : image.end], separator]
    if prompt["prompt_token_ids"] != expected:
        raise InstarError("vLLM expanded an image to other token ids than the request has")
    return prompt | {"prompt_token_ids": token_ids, "mm_placeholders": {"image": places}}

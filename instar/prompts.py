"""Prompts from files, and the order in which a run takes them."""

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from instar.images import place_images
from instar_protocol.errors import InstarError
from instar_protocol.messages import Prompt


def read_prompts(path: str | Path, prompt_key: str = "prompt", label_key: str = "label") -> list[Prompt]:
    """Reads a JSON Lines file. A row's prompt is a string or chat messages; label and tools are optional."""
    try:
        lines = Path(path).read_bytes().splitlines()
    except OSError as error:
        raise InstarError(f"cannot read {path}: {error.strerror}") from None
    prompts = []
    for number, line in enumerate(lines, 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                prompts.append(_to_prompt(json.loads(text), prompt_key, label_key, Path(path).parent))
        except json.JSONDecodeError as error:
            raise InstarError(f"{path}, line {number}: not JSON: {error.msg} at column {error.colno}") from None
        except UnicodeError:
            raise InstarError(f"{path}, line {number}: not valid UTF-8 text") from None
        except (ValueError, InstarError) as error:
            raise InstarError(f"{path}, line {number}: {error}") from None
    if not prompts:
        raise InstarError(f"{path} holds no prompts")
    # Labels are optional, but a label_key that was given and matches nothing is a typo.
    if label_key != "label" and not any(label_key in prompt.row for prompt in prompts):
        raise InstarError(f"{path} has no column {label_key!r}; it has {', '.join(prompts[0].row)}")
    return prompts


def _to_prompt(row: Any, prompt_key: str, label_key: str, folder: Path) -> Prompt:
    if not isinstance(row, dict):
        raise ValueError("each line must be a JSON object")
    if prompt_key not in row:
        raise ValueError(f"no column {prompt_key!r}; this row has {', '.join(row) or 'none'}")
    msgspec.json.encode(row)  # a lone surrogate is valid JSON, but cannot be sent
    content, tools = row[prompt_key], row.get("tools")
    if not (content and isinstance(content, str)) and not is_messages(content):
        raise ValueError(f"{prompt_key!r} must be a non-empty string or a list of chat messages with roles")
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("'tools' must be a list of tool schemas")
    images = row.get("images") or []
    if images or not isinstance(content, str):
        content = place_images(content, images if isinstance(images, list) else [images], folder)
    return Prompt(content, row.get(label_key), tools or None, row)


def is_messages(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


def shuffled_epochs(prompts: Sequence[Prompt], seed: int) -> Iterator[Prompt]:
    """Every prompt once in a seeded order, then again in another, without end."""
    if not prompts:
        raise InstarError("there are no prompts to train on")
    for epoch in itertools.count():
        order = list(range(len(prompts)))
        random.Random(f"{seed}/{epoch}").shuffle(order)
        yield from (prompts[index] for index in order)

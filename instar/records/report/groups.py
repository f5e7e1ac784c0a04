"""Puts a group into the form that episodes.js reads."""

import base64
import contextlib
import io
import json
import re
from typing import Any

from instar.records.decoding import Decoder, prompt_line, to_text
from instar.records.subscription import Record
from instar.tokens.images import open_image
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Turn

View = dict[str, Any]  # JSON for the page

_MAX_FAILURES = 64  # of one group
_PROMPT_CHARACTERS = 500
_VALUE_CHARACTERS = 1000  # of a label or an episode's info
_ERROR_CHARACTERS = 8000
_ARGUMENTS_CHARACTERS = 300
_THUMBNAIL_SIZE = (384, 384)

_XML_TOOL_CALL = re.compile(r"<function=([\w.-]+)>")
_JSON_TOOL_CALL_START = re.compile(r'\{\s*"(name|arguments)"\s*:')


def group_view(record: Record, decoder: Decoder) -> View:
    """Returns a group with its tokens as text, its images as thumbnails, and its failures."""
    group = record.group
    image_numbers: dict[bytes, int] = {}  # episodes add their images, so that the page has each only once
    episodes = [_episode_view(episode, decoder, image_numbers) for episode in group.episodes]
    return {
        "id": group.task_id,
        "purpose": group.purpose,
        "source": group.prompt.source,
        "step": record.step_number,
        "dropped": record.dropped,
        "prompt": prompt_line(group.prompt)[:_PROMPT_CHARACTERS],
        "label": _short_text(group.prompt.label),
        "rewards": [episode.reward for episode in group.episodes],
        "mixed": any(len({episode.reward for episode in own.episodes}) > 1 for own in group.by_player()),
        "episodes": episodes,
        "failed": [
            {"id": failure.episode_id, "reason": failure.reason, "error": failure.error[-_ERROR_CHARACTERS:]}
            for failure in group.failed[:_MAX_FAILURES]
        ],
        "images": [_thumbnail_url(data) for data in image_numbers],
    }


def _episode_view(episode: Episode, decoder: Decoder, image_numbers: dict[bytes, int]) -> View:
    details = episode.info | episode.reward_parts
    return {
        "id": episode.episode_id,
        "player": episode.player,
        "reward": episode.reward,
        "stop": episode.stop_reason,
        "info": _short_text(details) if details else None,
        "segments": [_segment_view(episode, index, decoder, image_numbers) for index in range(len(episode.segments))],
    }


def _segment_view(episode: Episode, index: int, decoder: Decoder, image_numbers: dict[bytes, int]) -> View:
    segment = episode.segments[index]
    pieces = decoder.pieces(segment.token_ids.tolist())
    turns = [_turn_view(number, turn, pieces) for number, turn in enumerate(episode.turns, 1) if turn.segment == index]
    images = []
    for image in segment.images:
        number = image_numbers.setdefault(image.data, len(image_numbers))
        images.append([image.start, image.end, number])
    return {
        "pieces": pieces,
        "mask": segment.loss_mask.astype(int).tolist(),
        "logprobs": segment.logprobs.astype(float).round(2).tolist(),
        "versions": segment.versions.tolist(),
        "turns": turns,
        "images": images,
    }


def _turn_view(number: int, turn: Turn, pieces: list[str]) -> View:
    reply = "".join(pieces[turn.start : turn.end])
    return {
        "number": number,
        "start": turn.start,
        "end": turn.end,
        "finish": turn.finish,
        "reward": turn.reward,
        "calls": _tool_calls(reply),
    }


def _tool_calls(reply: str) -> list[str]:
    """Finds calls in the forms that most templates use. A trajectory has tokens, and not what an agent made of them."""
    calls = [f"{name}(…)" for name in _XML_TOOL_CALL.findall(reply)]
    for match in _JSON_TOOL_CALL_START.finditer(reply):
        with contextlib.suppress(ValueError, KeyError, RecursionError):
            call, _ = json.JSONDecoder().raw_decode(reply, match.start())
            arguments = call["arguments"] if "arguments" in call else call["parameters"]
            shown_arguments = json.dumps(arguments, ensure_ascii=False)[:_ARGUMENTS_CHARACTERS]
            text = f"{call['name']}({shown_arguments})"
            calls.append(text.encode(errors="replace").decode())  # the model may have written half a surrogate pair
    return calls


def _thumbnail_url(data: bytes) -> str:
    try:
        image = open_image(data)
    except InstarError:
        return ""
    image.thumbnail(_THUMBNAIL_SIZE)
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def _short_text(value: Any) -> str | None:
    text = to_text(value)
    return None if text is None else text[:_VALUE_CHARACTERS]

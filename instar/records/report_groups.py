"""Chooses the groups that fit into a report, and puts each into the form that report.js reads."""

import base64
import contextlib
import io
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from instar.records.decoding import Decoder, prompt_line, to_text
from instar.records.subscription import Record, subscribe
from instar.tokens.images import open_image
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Turn

View = dict[str, Any]  # JSON for report.js

_MAX_PAGE_BYTES = 10_000_000
_GROUPS_BYTES = _MAX_PAGE_BYTES * 0.6  # compressed, which leaves room for base64 and the curves
# A browser handles so many briskly.
_MAX_GROUPS = 2000
_MAX_TOKENS = 3_000_000
_MAX_GROUP_SHARE = 0.25  # of the page

_MAX_FAILURES = 64  # of one group
_PROMPT_CHARACTERS = 500
_VALUE_CHARACTERS = 1000  # of a label, an episode's info or an error
_ARGUMENTS_CHARACTERS = 300
_THUMBNAIL_SIZE = (384, 384)

_XML_TOOL_CALL = re.compile(r"<function=([\w.-]+)>")
_JSON_TOOL_CALL_START = re.compile(r'\{\s*"(name|arguments)"\s*:')


@dataclass(frozen=True)
class GroupSample:
    """An even sample of a run's groups."""

    groups: list[View]
    total: int  # how many groups the run has


@dataclass(frozen=True)
class _FittedGroup:
    view: View
    share: float  # of the page


def sample_groups(folder: Path) -> GroupSample:
    """Returns every group of the run, or every second, or every fourth: whichever fits the page."""
    decoder = None  # a run with no groups may have no tokenizer yet
    kept = []
    used_share = 0.0
    stride = 1
    total = 0
    for record in subscribe(folder, follow=False):
        if total % stride == 0:
            if decoder is None:
                decoder = Decoder(folder)
            group = _fit(_group_view(record, decoder))
            kept.append(group)
            used_share += group.share
            while used_share > 1:
                kept = kept[::2]
                stride *= 2
                used_share = sum(each.share for each in kept)
        total += 1
    return GroupSample([group.view for group in kept], total)


def _fit(group: View) -> _FittedGroup:
    """Halves a group's episodes until it fits its share of the page. Its images go with the last episode."""
    share = _page_share(group)
    while share >= _MAX_GROUP_SHARE and (group["episodes"] or group["images"]):
        group["episodes"] = group["episodes"][: len(group["episodes"]) // 2]
        if not group["episodes"]:
            group["images"] = []
        share = _page_share(group)
    return _FittedGroup(group, min(share, _MAX_GROUP_SHARE))


def _page_share(group: View) -> float:
    """Returns the group's share of whichever of the page's limits it uses most."""
    tokens = 0
    for episode in group["episodes"]:
        tokens += sum(len(segment["pieces"]) for segment in episode["segments"])
    size = len(zlib.compress(msgspec.json.encode(group), level=1))
    return max(size / _GROUPS_BYTES, tokens / _MAX_TOKENS, 1 / _MAX_GROUPS)


def _group_view(record: Record, decoder: Decoder) -> View:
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
            {"reason": failure.reason, "error": failure.error[-_VALUE_CHARACTERS:]}
            for failure in group.failed[:_MAX_FAILURES]
        ],
        "images": [_thumbnail_url(data) for data in image_numbers],
    }


def _episode_view(episode: Episode, decoder: Decoder, image_numbers: dict[bytes, int]) -> View:
    details = episode.info | episode.reward_parts
    return {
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

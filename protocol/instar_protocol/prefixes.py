"""Stores the prefixes that a group's segments share only once.

An episode that rewrites its history has a segment for each turn, and each segment repeats most of the one before.
So a string of a segment (an array's bytes, an image file or a grammar) may be written as a reference,
`[source, count, rest]`. That stands for the first `count` bytes of the group's string number `source`, and then `rest`.

Each string finds its own source. Nothing is assumed from the ids, since equal ids can have other log-probs or experts.
`share` and `restore` work in place on segments as plain maps, which the codec makes and validates.
"""

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np

from instar_protocol.messages import Group

FIRST_FORMAT = 2  # that has references
MAX_SHARED_BYTES = 2**31  # the most that a group's references may copy, so that a small message cannot fill the memory
_MIN_SHARED_BYTES = 32  # a shorter prefix is not worth a reference
_ARRAYS = ("token_ids", "loss_mask", "logprobs", "versions", "temperatures", "experts")

Map = dict[str, Any]


def is_worth_sharing(group: Group) -> bool:
    """Whether the group may repeat enough to pay for the search. Plain episodes of one segment do not."""
    for episode in group.episodes:
        if len(episode.segments) > 1:
            return True
        for segment in episode.segments:
            if segment.images or any(reply.sampling.grammar for reply in segment.shaped):
                return True
    return False


def share(episodes: list[Map]) -> None:
    """Replaces each string that starts like an earlier one with a reference, until MAX_SHARED_BYTES are shared."""
    # These stay whole, for readers that take each episode's first ids and know nothing of references.
    first_ids = {id(episode["segments"][0]["token_ids"]) for episode in episodes if episode["segments"]}
    earlier: list[tuple[bytes, int]] = []  # each string and its number, sorted
    room = MAX_SHARED_BYTES
    for number, (holder, key) in enumerate(_strings(episodes)):
        string = _as_bytes(holder[key])
        place = bisect.bisect(earlier, (string, number))
        neighbours = earlier[max(place - 1, 0) : place + 1]  # one of them has the longest prefix in common
        earlier.insert(place, (string, number))
        if not neighbours or id(holder) in first_ids:
            continue
        count, source = max((_common_length(string, other), source) for other, source in neighbours)
        if _MIN_SHARED_BYTES <= count <= room:
            holder[key] = [source, count, string[count:]]
            room -= count


def restore(episodes: list[Map]) -> None:
    """Replaces each reference with its string. Raises ValueError for a bad reference, before it copies anything."""
    places = list(_strings(episodes))
    _check_references([holder[key] for holder, key in places])
    strings: list[bytes] = []
    for holder, key in places:
        if isinstance(holder[key], list):
            source, count, rest = holder[key]
            string = b"".join([memoryview(strings[source])[:count], rest])  # copies the prefix only once
            holder[key] = string.decode() if key == "grammar" else string
        else:
            string = _as_bytes(holder[key])
        strings.append(string)


def _strings(episodes: list[Map]) -> Iterator[tuple[Map, str]]:
    """Yields the map and the key of each string. This order numbers them, so it is part of the format."""
    for episode in episodes:
        for segment in episode["segments"]:
            for name in _ARRAYS:
                if segment[name] is not None:
                    yield segment[name], "data"
            for image in segment["images"]:
                yield image, "data"
            for reply in segment["shaped"]:
                yield reply["sampling"], "grammar"


def _check_references(values: list[Any]) -> None:
    lengths: list[int] = []
    shared = 0
    for number, value in enumerate(values):
        match value:
            case bytes() | str():
                lengths.append(len(_as_bytes(value)))
            case [int(source), int(count), bytes(rest)] if 0 <= source < number and 0 <= count <= lengths[source]:
                lengths.append(count + len(rest))
                shared += count
            case _:
                raise ValueError(f"string {number} is neither whole nor a reference to a prefix of an earlier string")
    if shared > MAX_SHARED_BYTES:
        raise ValueError(f"its references copy {shared:,} bytes, and the limit is {MAX_SHARED_BYTES:,}")


def _as_bytes(string: bytes | str) -> bytes:
    return string.encode() if isinstance(string, str) else string


def _common_length(first: bytes, second: bytes) -> int:
    """Returns the length of the longest common prefix."""
    length = min(len(first), len(second))
    if first.startswith(second) or second.startswith(first):
        return length
    differs = np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)
    return int(differs.argmax())

"""A finished episode's journal, as its `Episode` keeps it for forks and for `instar regrade`.

The segments have the replies that train already. So `Episode.journal` only points to those, and it is empty if the
agent was given nothing else. That is also how an episode of format 1 reads.
"""

from collections import Counter, defaultdict, deque

from msgspec.structs import replace

from instar.agents.journal.digests import context_key, entry_id
from instar_protocol.messages import Episode, JournalEntry, Tokens

MAX_STORED_RESULT_BYTES = 16 * 2**20  # in an episode. A fork or a regrade runs the calls of later results again.


def to_store(delivered: list[JournalEntry], episode: Episode) -> list[JournalEntry]:
    """Returns the episode's `journal`, from the entries that its agent was given."""
    turns = _turn_entries(episode)
    has_more_than_turns = any(entry.reply and entry.reply.top_logprobs for entry in delivered)
    if not has_more_than_turns and list(map(entry_id, delivered)) == list(map(entry_id, turns)):
        return []

    numbers = defaultdict[bytes, deque[int | None]](deque)  # of the turns with the same context and reply
    for turn in turns:
        numbers[entry_id(replace(turn, occurrence=0))].append(turn.turn)
    stored = []
    for entry in compact(delivered):
        if entry.reply and (equal_turns := numbers[entry_id(replace(entry, occurrence=0))]):
            entry.turn = equal_turns.popleft()
            entry.reply = entry.reply if entry.reply.top_logprobs else None
        stored.append(entry)
    return stored


def compact(delivered: list[JournalEntry]) -> list[JournalEntry]:
    """Returns copies of the entries, without what only training needs."""
    entries = []
    result_bytes = 0
    for entry in delivered:
        result_bytes += len(entry.value)
        if entry.reply:
            reply = replace(entry.reply, request_id="", experts=None, supports=[], seconds=0.0, engine="")
            entries.append(JournalEntry(entry.kind, entry.key, entry.occurrence, reply=reply))
        elif result_bytes <= MAX_STORED_RESULT_BYTES:
            entries.append(replace(entry, attempt=0))
    return entries


def entries_of(episode: Episode) -> list[JournalEntry]:
    """Returns all that the episode's agent was given, in order. A reply that trains has its `turn`."""
    turns = _turn_entries(episode)
    if all(entry.turn is None for entry in episode.journal):  # any entries are from the scoring of the group
        return turns + episode.journal
    return [
        entry if entry.turn is None else replace(entry, reply=entry.reply or turns[entry.turn].reply)
        for entry in episode.journal
    ]


def _turn_entries(episode: Episode) -> list[JournalEntry]:
    entries = []
    occurrences = Counter[bytes]()
    for number, turn in enumerate(episode.turns):
        segment = episode.segments[turn.segment]
        images = [image for image in segment.images if image.end <= turn.start]
        key = context_key(segment.token_ids[: turn.start], images)
        span = slice(turn.start, turn.end)
        columns = (segment.token_ids[span].tolist(), segment.logprobs[span].tolist(), segment.versions[span].tolist())
        reply = Tokens("", 0, *columns, finish=turn.finish, checksum=turn.checksum)
        entries.append(JournalEntry("reply", key, occurrences[key], reply=reply, turn=number))
        occurrences[key] += 1
    return entries

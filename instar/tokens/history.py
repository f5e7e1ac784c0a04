"""Finds the exchange that a rendered conversation goes on from, so that only what is new is tokenized.

All is decided on the template's own output. So an edit by the client, a change of tools and a template that
rewrites old turns are one case: the text no longer starts as it did.
"""

import functools
import hashlib
import operator
import re
from dataclasses import dataclass
from typing import NamedTuple

from instar.tokens.chat import ChatFormat, Gallery, any_of, visible
from instar.tokens.messages import Messages, Tools
from instar.tokens.replies import Parser, Reply
from instar.tokens.token_tree import Context, Exchange
from instar_protocol.errors import InstarError

_LOOK_BACK = 2048  # characters of a prompt that are enough to parse its reply


@dataclass(frozen=True)
class _Entry:
    """An exchange, and what it takes to recognise it in a later prompt."""

    exchange: Exchange
    reply: Reply
    prompt_length: int  # in characters
    prompt_digest: bytes  # the prompts themselves would take quadratic memory


class History:
    """The token tree of an agent that sends its whole conversation with each request."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._entries: list[_Entry] = []

    @property
    def exchanges(self) -> list[Exchange]:
        """The tree's nodes, in the order in which they were added."""
        return [entry.exchange for entry in self._entries]

    def add(self, prompt: str, exchange: Exchange, reply: Reply) -> None:
        """Adds an exchange to the tree, with the rendered prompt that it answered and its reply as text."""
        digest = hashlib.blake2b(prompt.encode()).digest()
        self._entries.append(_Entry(exchange, reply, len(prompt), digest))

    def context(self, prompt: str, tools: Tools | None, gallery: Gallery) -> Context:
        """Tokenizes a rendered prompt. The ids of the longest exchange that the prompt starts with are reused.

        Of two exchanges with the same text, the later is taken. If none matches, the context is a new root.
        """
        for entry in reversed(self._entries_that_start(prompt)):
            new_text = after_reply(self._chat, prompt, entry.prompt_length, entry.reply, tools)
            if new_text is not None:
                return self._chat.encode(new_text, gallery, entry.exchange)
        return self._chat.encode(prompt, gallery)

    def _entries_that_start(self, prompt: str) -> list[_Entry]:
        """Returns the entries whose own prompt is a prefix of this one: shortest first, and then oldest first."""
        matches = []
        prefix_hash = hashlib.blake2b()  # it grows from entry to entry, so the prompt is hashed only once
        hashed_length = 0
        for entry in sorted(self._entries, key=operator.attrgetter("prompt_length")):
            prefix_hash.update(prompt[hashed_length : entry.prompt_length].encode())
            hashed_length = entry.prompt_length
            if prefix_hash.digest() == entry.prompt_digest:
                matches.append(entry)
        return matches


def after_reply(chat: ChatFormat, text: str, start: int, reply: Reply, tools: Tools | None) -> str | None:
    """Returns the text that must follow the reply's sampled ids, or None if `text[start:]` does not open with it.

    The template may lay the reply out anew, for example its JSON, so long as it parses to the same message.
    """
    closer = _turn_closers(chat).search(text, start)
    if closer is None:
        # The turn is still open. That matches only if the client asks for more of a reply that was cut off.
        continues_reply = reply.raw and text[start:] == reply.raw and not reply.stop_token
        return "" if continues_reply else None

    closing = closer.group()
    if reply.stop_token and reply.stop_token != closing:
        return None
    turn = visible(text[start : closer.start()])
    if turn not in (reply.before_stop, reply.raw):
        parser = Parser(chat, text[max(0, start - _LOOK_BACK) : start], tools)
        if parser.parse(turn + closing).message() != parser.parse(reply.before_stop + closing).message():
            return None
    if reply.stop_token:
        return text[closer.end() :]

    # The model did not close its turn, so the closer is new text, with any white space that the template puts first.
    padding = turn.removeprefix(turn.rstrip())
    if reply.before_stop.endswith(padding):
        padding = ""
    return padding + text[closer.start() :]


class WrittenReply(NamedTuple):
    """A rendered conversation, cut where the model would start to sample its last message."""

    prompt: str
    reply: str  # with the stop token that ends it


def written_reply(chat: ChatFormat, messages: Messages, tools: Tools | None, gallery: Gallery) -> WrittenReply:
    """Returns the prompt for the last message, and that message as the model would write it."""
    prompt = chat.render(messages[:-1], tools, gallery)
    opened = False
    whole = chat.render(messages, tools, gallery, opened)
    start = _shared_length(prompt, whole)  # not len(prompt): some templates drop how they opened a reply
    closers = _turn_closers(chat)
    closer = closers.search(whole, start)
    if closer:
        return WrittenReply(whole[:start], whole[start : closer.end()])

    # In this template, the next message's opening is what ends a turn.
    next_role = "tool" if messages[-1].get("tool_calls") else "user"
    followed = chat.render([*messages, {"role": next_role, "content": "next"}], tools, gallery)
    before_next, _, _ = followed.rpartition("next")
    closings = closers.findall(before_next)
    if not closings:
        raise InstarError("the chat template ends the assistant's turn with nothing that would stop a reply")
    return WrittenReply(whole[:start], whole[start:] + closings[-1])


def _shared_length(first: str, second: str) -> int:
    """Returns the length of the longest common prefix."""
    for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return index
    return min(len(first), len(second))


@functools.cache
def _turn_closers(chat: ChatFormat) -> re.Pattern[str]:
    """Returns a pattern for what closes the assistant's turn in rendered text.

    Usually that is a stop token. A template that ends turns with none of them has plain text for it.
    """
    probe = [
        {"role": "user", "content": "probe 0"},
        {"role": "assistant", "content": "probe 1"},
        {"role": "user", "content": "probe 2"},
    ]
    _, _, after_turn = chat.template.render(probe).partition("probe 1")
    between_turns, _, _ = after_turn.partition("probe 2")
    separator = between_turns.strip()
    stop_tokens = any_of(chat.turn_ends)
    if not separator or stop_tokens.search(separator):
        return stop_tokens
    return any_of([*chat.turn_ends, separator])

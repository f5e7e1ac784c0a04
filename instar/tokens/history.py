"""Finds the exchange that a rendered conversation goes on from, so that only what is new is tokenized.

All is decided on the template's own output. So an edit by the client, a change of tools and a template that
rewrites old turns are one case: the text no longer starts as it did.
"""

import contextlib
import functools
import hashlib
import re
from dataclasses import dataclass

from instar.tokens.chat import ChatFormat, Gallery, any_of, visible
from instar.tokens.replies import Parser, Reply
from instar.tokens.template import PROBE_CALL, PROBE_TOOLS, PROBE_TURNS, Messages
from instar.tokens.token_tree import Context, Exchange
from instar_protocol.errors import InstarError

_LOOK_BACK = 2048  # characters of a prompt that are enough to parse its reply


@dataclass(frozen=True)
class _Entry:
    exchange: Exchange
    reply: Reply
    prompt_length: int
    prompt_digest: bytes  # the prompts themselves would take quadratic memory


class History:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._entries: list[_Entry] = []

    @property
    def exchanges(self) -> list[Exchange]:
        return [entry.exchange for entry in self._entries]

    def add(self, prompt: str, exchange: Exchange, reply: Reply) -> None:
        self._entries.append(_Entry(exchange, reply, len(prompt), hashlib.blake2b(prompt.encode()).digest()))

    def context(self, prompt: str, tools: Messages | None, gallery: Gallery) -> Context:
        """Of two exchanges with the same text, it takes the later."""
        candidates, running, hashed = [], hashlib.blake2b(), 0
        for entry in sorted(self._entries, key=lambda entry: entry.prompt_length):
            running.update(prompt[hashed : entry.prompt_length].encode())
            hashed = entry.prompt_length
            if running.digest() == entry.prompt_digest:
                candidates.append(entry)
        for entry in reversed(candidates):
            if (new := after_reply(self._chat, prompt, entry.prompt_length, entry.reply, tools)) is not None:
                return self._chat.encode(new, gallery, entry.exchange)
        return self._chat.encode(prompt, gallery)


def after_reply(chat: ChatFormat, text: str, start: int, reply: Reply, tools: Messages | None) -> str | None:
    """What follows the reply's sampled ids, or None if the text at `start` is not that reply.

    The template may lay the reply out anew, for example its JSON, so long as it parses to the same message.
    """
    closer = _turn_closers(chat).search(text, start)
    if closer is None:  # the client asks for more of a reply that was cut off
        return "" if reply.raw and text[start:] == reply.raw and not reply.stop_token else None
    if reply.stop_token not in ("", closer[0]):
        return None
    turn = visible(text[start : closer.start()])
    if turn not in (reply.said, reply.raw):
        parser = Parser(chat, text[max(0, start - _LOOK_BACK) : start], tools)
        if _meaning(parser, turn + closer[0]) != _meaning(parser, reply.said + closer[0]):
            return None
    if reply.stop_token:
        return text[closer.end() :]
    padding = turn[len(turn.rstrip()) :]
    return ("" if reply.said.endswith(padding) else padding) + text[closer.start() :]


def written_reply(chat: ChatFormat, messages: Messages, tools: Messages | None, gallery: Gallery) -> tuple[str, str]:
    """The prompt for the last message, and that message as the model would write it, with its turn's end."""
    prompt, whole = chat.render(messages[:-1], tools, gallery), chat.render(messages, tools, gallery, False)
    start, closers = _shared_length(prompt, whole), _turn_closers(chat)  # some drop how they opened a reply
    if closer := closers.search(whole, start):
        return whole[:start], whole[start : closer.end()]
    # In this template, it is the next message's opening that ends a turn.
    follower = {"role": "tool" if messages[-1].get("tool_calls") else "user", "content": "next"}
    if found := closers.findall(chat.render([*messages, follower], tools, gallery).rpartition("next")[0]):
        return whole[:start], whole[start:] + found[-1]
    raise InstarError("the chat template ends the assistant's turn with nothing that would stop a reply")


def _shared_length(first: str, second: str) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@functools.cache
def parses_calls(chat: ChatFormat) -> bool:
    """Whether a call that the model writes as its template does would be recognised."""
    with contextlib.suppress(InstarError):
        whole = chat.template.render(PROBE_TURNS, PROBE_TOOLS)
        turn = whole.partition("First probe")[2].partition("Second probe")[0]
        return Parser(chat, "", PROBE_TOOLS).parse(turn)[1][-1:] == [PROBE_CALL]
    return False


def _meaning(parser: Parser, text: str) -> object:
    return Reply(text, text, "", None, *parser.parse(text)).message()


@functools.cache
def _turn_closers(chat: ChatFormat) -> re.Pattern[str]:
    """The stop tokens. A template that ends turns with none of them has plain text for it."""
    turns = [{"role": role, "content": f"probe {n}"} for n, role in enumerate(("user", "assistant", "user"))]
    between = chat.template.render(turns).partition("probe 1")[2].partition("probe 2")[0].strip()
    stops = any_of(chat.turn_ends)
    return stops if stops.search(between) or not between else any_of([*chat.turn_ends, between])

"""From sampled ids to reasoning, text and tool calls, with the same result whether or not they stream."""

import bisect
import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from instar.tokens.chat import ChatFormat, any_of
from instar.tokens.template import COMMON_TAGS, Messages
from instar_protocol.messages import Tokens

_BROKEN = (ValueError, KeyError, TypeError, RecursionError)  # a policy that is still learning writes anything
_START = "\ufdd4"


@dataclass(frozen=True)
class Piece:
    """A stretch of a reply, or more of the stretch with that index."""

    index: int
    kind: Literal["reasoning", "text"]
    text: str


@dataclass
class Reply:
    raw: str  # all of it but its stop token, with special tokens kept
    said: str  # the same, up to its stop string
    stop_token: str
    stop_string: str | None
    pieces: list[Piece] = field(default_factory=list)
    calls: Messages = field(default_factory=list)  # each has a name and arguments

    def text(self, kind: str = "text") -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)

    def message(self) -> dict[str, Any]:
        calls = [{"type": "function", "function": call} for call in self.calls]
        extras = {"reasoning_content": self.text("reasoning"), "tool_calls": calls}
        return {"role": "assistant", "content": self.text().strip(), **{k: v for k, v in extras.items() if v}}


@dataclass(frozen=True)
class Parser:
    """For the replies to one prompt, which may itself have opened the reasoning."""

    chat: ChatFormat
    prompt: str
    tools: Messages | None
    accepts: Callable[[dict[str, Any]], bool] = bool  # judges each call
    prefill: str = ""  # the prompt's end, where that is the start of the reply

    def parse(self, text: str) -> tuple[list[Piece], Messages]:
        """If a call is broken, all calls stay text. So does a reply of which the template knows no part."""
        for with_calls in (True, False):
            with contextlib.suppress(*_BROKEN):
                stream = self.stream(with_calls)
                events = stream.feed(text) + stream.finalize()[1]
                pieces, calls = self.pieces(events, final=True), self._calls(events)
                if events:
                    return pieces, calls
        return self.pieces([{"type": "region_chunk", "field": "content", "text": text}], final=True), []

    def stream(self, with_calls: bool = True) -> Any:
        template, prefix = self.chat.response_template, self.prompt
        if template is None:
            template = {"start_anchor": _START, "fields": COMMON_TAGS}
            thinking = prefix.removesuffix(self.prefill).rstrip().endswith("<think>")
            prefix = _START + "<think>" * thinking + self.prefill
        fields = dict(template["fields"])
        if not self.chat.template.writes_calls:
            fields["tool_calls"] = COMMON_TAGS["tool_calls"]
        if not (with_calls and self.tools):
            fields.pop("tool_calls", None)
        return self.chat.tokenizer.get_response_parser(template | {"fields": fields}, prefix=prefix, tools=self.tools)

    def pieces(self, events: Messages, final: bool) -> list[Piece]:
        """Until it is final, only what no later text can change."""
        regions: list[tuple[str, list[str]]] = []
        for event in events:
            if not regions or regions[-1][0] != event["field"]:
                regions.append((event["field"], []))
            regions[-1][1].append(event.get("text", ""))
        pieces: list[Piece] = []
        for number, (name, chunks) in enumerate(regions, 1):
            if name == "tool_calls":
                if final:
                    continue
                break
            text, last = "".join(chunks), number == len(regions)
            if last and not final:
                text = _without_start_of(text, tuple(self.chat.special_texts))
            text = self.chat.specials.sub("", text)
            # White space next to a tag is layout. A plain reply keeps its own.
            text = text if name == "content" and number == 1 else text.lstrip()
            text = text if name == "content" and last and final else text.rstrip()
            kind: Literal["reasoning", "text"] = "text" if name == "content" else "reasoning"
            if text:
                pieces.append(Piece(len(pieces), kind, "\n" * any(p.kind == kind for p in pieces) + text))
        return pieces

    def _calls(self, events: Messages) -> Messages:
        values = [e["value"] for e in events if e["type"] == "region_close" and e["field"] == "tool_calls"]
        found = [call["function"] for value in values for call in (value if isinstance(value, list) else [value])]
        calls = [{"name": call["name"], "arguments": dict(call).get("arguments", {})} for call in found]
        json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()  # or no wire could carry them
        for call in calls:
            if not (isinstance(call["name"], str) and isinstance(call["arguments"], dict) and self.accepts(call)):
                raise ValueError
        return calls


class Reader:
    """Follows one reply. With no parser, it is all text, special tokens included."""

    def __init__(self, chat: ChatFormat, parser: Parser | None, stop: Sequence[str] = ()) -> None:
        self._chat = chat
        self._parser = parser
        self._stop = tuple(stop)
        self._stream: Any = None
        self._events: Messages = []
        self._undecoded: list[int] = []
        self._text = ""
        self._fed = 0
        self._sent: list[Piece] = []
        self._stuck = False

    def feed(self, ids: list[int]) -> list[Piece]:
        """Takes a chunk that is not the last, and returns what can be shown of it."""
        self._undecoded += ids
        text = self._chat.decode_more(self._undecoded)
        if self._stuck or text.endswith("\ufffd"):  # the next token may complete the character
            return []
        self._text, self._undecoded = self._text + text, []
        safe = _without_start_of(any_of(self._stop).split(self._text, 1)[0], self._stop)
        if self._parser is None:
            return self._news([Piece(0, "text", safe)])
        try:
            self._stream = self._stream or self._parser.stream()
            self._events += self._stream.feed(safe[self._fed :])
        except _BROKEN:
            self._stuck = True
        self._fed = max(self._fed, len(safe))
        return self._news(self._parser.pieces(self._events, final=False))

    def finish(self, whole: Tokens) -> tuple[Reply, list[Piece]]:
        """Returns the reply, and what has not been shown of it."""
        cut = len(whole.token_ids) - (whole.finish == "stop_token")
        raw, stop_token = (self._chat.decode_more(whole.token_ids[:cut]), self._chat.decode(whole.token_ids[cut:]))
        stop = any_of(self._stop).search(raw)
        said = raw[: stop.start()] if stop else raw
        pieces, calls = self._parser.parse(said + stop_token) if self._parser else ([Piece(0, "text", said)], [])
        news = self._news(pieces)
        return Reply(raw, said, stop_token, stop[0] if stop else None, self._sent, calls), news

    def _news(self, pieces: list[Piece]) -> list[Piece]:
        news = []
        for piece in pieces[max(0, len(self._sent) - 1) :]:
            old = "".join(sent.text for sent in self._sent[piece.index :])
            if piece.text != old and piece.text.startswith(old):
                news.append(Piece(piece.index, piece.kind, piece.text[len(old) :]))
                self._sent[piece.index :] = [piece]
        return news


def reasoning_tokens(chat: ChatFormat, ids: list[int], reply: Reply) -> int:
    """How many of the sampled ids it takes to reach the end of the reasoning."""
    reasoning = reply.text("reasoning")
    if not reasoning:
        return 0
    end = max(reply.raw.find(reasoning), 0) + len(reasoning)
    return bisect.bisect_left(range(len(ids)), end, key=lambda count: len(chat.decode_more(ids[:count])))


def _without_start_of(text: str, endings: tuple[str, ...]) -> str:
    """Holds back an end that may yet become one of these."""
    starts, longest = _starts(endings)
    return text[: next((i for i in range(max(0, len(text) - longest), len(text)) if text[i:] in starts), None)]


@functools.lru_cache(64)
def _starts(texts: tuple[str, ...]) -> tuple[set[str], int]:
    return {text[:n] for text in texts for n in range(1, len(text))}, max(map(len, texts), default=0)

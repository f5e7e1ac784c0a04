"""From sampled ids to reasoning, text and tool calls, with the same result whether or not they stream.

A `Parser` splits a reply's text into those three. A `Reader` decodes the ids as they arrive, and hands out only
text that no later token can change.
"""

import bisect
import contextlib
import functools
import itertools
import json
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from instar.tokens.chat import ChatFormat, any_of
from instar.tokens.messages import Message, Tools
from instar.tokens.template import COMMON_TAGS, PROBE_CALL, PROBE_TOOLS, PROBE_TURNS
from instar.tokens.tool_schemas import with_argument_types
from instar_protocol.errors import InstarError
from instar_protocol.messages import Tokens

SHIELD_MARK = "\ufdd6"  # a Unicode noncharacter, which keeps the tag that it stands in from being parsed

PieceKind = Literal["reasoning", "text"]
_Events = list[dict[str, Any]]  # from Transformers' response parser; each belongs to a "field" of the reply

_PARSE_ERRORS = (ValueError, KeyError, TypeError, RecursionError)  # a policy that is still learning writes anything
_REPLY_START = "\ufdd4"  # a Unicode noncharacter, which tells the response parser where the reply begins
_INCOMPLETE_CHARACTER = "\ufffd"  # what a tokenizer decodes a part of a UTF-8 character to
_CACHED_PREFIX_SETS = 64
_CALL_TEXT = "call_text"  # the field of a tool call that stays text
_NAMED_GROUP = re.compile(r"\(\?P<\w+>")


@dataclass(frozen=True)
class Piece:
    """A stretch of reasoning or of text in a reply. In a stream, it is more of the stretch with that index."""

    index: int
    kind: PieceKind
    text: str


@dataclass
class Parsed:
    """What a reply means.

    Attributes:
        pieces: Its reasoning and text, in order, without tags and special tokens.
        calls: Its tool calls. Each has a `name` and a dict of `arguments`.
    """

    pieces: list[Piece]
    calls: list[dict[str, Any]]

    def text(self, kind: PieceKind = "text") -> str:
        """Returns all pieces of one kind, joined."""
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)

    def message(self) -> Message:
        """Returns the reply as a chat message, with `reasoning_content` and `tool_calls` only if it has them."""
        message: Message = {"role": "assistant", "content": self.text().strip()}
        reasoning = self.text("reasoning")
        if reasoning:
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = [{"type": "function", "function": call} for call in self.calls]
        return message


@dataclass
class Reply(Parsed):
    """A finished reply: what it means, and its exact text.

    Attributes:
        raw: The text of all sampled ids but the stop token, with other special tokens kept.
        before_stop: `raw` up to the stop string, or all of it if there is none.
        stop_token: The text of the token that ended the reply, or "" if something else ended it.
        stop_string: The stop string that `raw` holds, if any.
    """

    raw: str
    before_stop: str
    stop_token: str
    stop_string: str | None

    @property
    def with_stop_token(self) -> str:
        """The text of all sampled ids."""
        return self.raw + self.stop_token


class CallCheck(Protocol):
    """Judges the tool calls that a model writes."""

    def accepts(self, call: dict[str, Any]) -> bool:
        """Returns whether a call, with its `name` and `arguments`, is valid."""


@dataclass(frozen=True)
class Parser:
    """Parses the replies to one prompt.

    Attributes:
        chat: The model's format. Without a response template, replies are read in `COMMON_TAGS`.
        prompt: The rendered prompt, which may itself have opened the reasoning.
        tools: The tools on offer. With none, a call stays text as the model wrote it, for the agent to parse.
        call_check: A further check of each call. A call that fails it counts as broken.
        prefill: The end of the prompt, where that is the start of the reply.
        shield: For a reply within a grammar, a `Shield`. A `Reader` applies it, and the parser removes its marks.
    """

    chat: ChatFormat
    prompt: str
    tools: Tools | None
    call_check: CallCheck | None = None
    prefill: str = ""
    shield: Callable[[str, bool], str] | None = None

    def shielded(self, text: str, final: bool = True) -> str:
        """Returns a reply's text, without its stop token, as it is to be parsed."""
        return self.shield(text, final) if self.shield else text

    def parse(self, text: str) -> Parsed:
        """Parses a whole reply. If one call is broken, all calls stay text."""
        for with_calls in (True, False):
            with contextlib.suppress(*_PARSE_ERRORS):
                stream = self.stream(with_calls)
                events = stream.feed(text)
                _, last_events = stream.finalize()
                events = events + last_events
                if events:
                    return Parsed(self.pieces(events, final=True), self._calls(events))
        # The response template knows no part of this reply, so all of it is text.
        as_text = [{"type": "region_chunk", "field": "content", "text": text}]
        return Parsed(self.pieces(as_text, final=True), [])

    def stream(self, with_calls: bool = True) -> Any:
        """Returns a new response parser of Transformers', which turns the text that it is fed into events."""
        template = self.chat.response_template
        prefix = self.prompt
        if template is None:
            template = {"start_anchor": _REPLY_START, "fields": COMMON_TAGS}
            opens_reasoning = self.prompt.removesuffix(self.prefill).rstrip().endswith("<think>")
            opening = "<think>" if opens_reasoning else ""
            prefix = _REPLY_START + opening + self.prefill

        fields = dict(template["fields"])
        if not self.chat.template.writes_calls:  # then the model was told to call tools in the common tags
            fields["tool_calls"] = COMMON_TAGS["tool_calls"]
        if not (with_calls and self.tools):
            call_field = fields.pop("tool_calls", None)
            if call_field and _opening(fields.get("content", {})):  # then the parser drops all text outside a field
                fields[_CALL_TEXT] = {"open_pattern": f"(?={_opening(call_field)})", "content": "text"}
        tools = with_argument_types(self.tools) if self.tools else None
        return self.chat.tokenizer.get_response_parser(template | {"fields": fields}, prefix=prefix, tools=tools)

    def pieces(self, events: _Events, final: bool) -> list[Piece]:
        """Returns the reasoning and text in the events. Unless `final`, only what no later text can change."""
        regions = _regions(events)
        if regions and self.prefill:
            regions[0].text = regions[0].text.removeprefix(self._held_prefill)
        pieces: list[Piece] = []
        for region in regions:
            if region.field == "tool_calls":
                if not final:
                    break  # a broken call would yet turn this call into text
                continue
            text = self._clean_text(region, is_first=region is regions[0], is_last=region is regions[-1], final=final)
            if not text:
                continue
            kind: PieceKind = "text" if region.field in ("content", _CALL_TEXT) else "reasoning"
            if any(piece.kind == kind for piece in pieces):
                text = "\n" + text
            pieces.append(Piece(len(pieces), kind, text))
        return pieces

    @functools.cached_property
    def _held_prefill(self) -> str:
        """What the response parser holds back of the prefill, and so hands out with the reply.

        It holds text back where only a later `</think>` would show it to be reasoning.
        """
        try:
            _, events = self.stream().finalize()
        except _PARSE_ERRORS:
            return ""
        return "".join(event.get("text", "") for event in events)

    def _clean_text(self, region: "_Region", *, is_first: bool, is_last: bool, final: bool) -> str:
        """Returns a region's text without layout, and without special tokens but those of a call that stays text."""
        text = region.text
        if is_last and not final:
            text = _without_partial_match(text, tuple(self.chat.special_texts))
        hidden = self.chat.specials if self.tools else _specials_outside_calls(self.chat)
        text = hidden.sub("", text).replace(SHIELD_MARK, "")
        # White space next to a tag is layout. At the two ends of a reply, plain text keeps its own.
        is_plain = region.field == "content"
        if not (is_plain and is_first):
            text = text.lstrip()
        if not (is_plain and is_last and final):
            text = text.rstrip()
        return text

    def _calls(self, events: _Events) -> list[dict[str, Any]]:
        """Returns the tool calls in the events. Raises one of `_PARSE_ERRORS` if any call is broken."""
        calls = []
        for event in events:
            if event["type"] != "region_close" or event["field"] != "tool_calls":
                continue
            written = event["value"] if isinstance(event["value"], list) else [event["value"]]
            for call in written:
                function = call["function"]
                calls.append({"name": function["name"], "arguments": dict(function).get("arguments", {})})

        as_json = json.dumps(calls, allow_nan=False, ensure_ascii=False)
        as_json.encode()  # these two raise on what no API could carry
        if SHIELD_MARK in as_json:
            calls = json.loads(as_json.replace(SHIELD_MARK, ""))
        for call in calls:
            if not isinstance(call["name"], str) or not isinstance(call["arguments"], dict):
                raise ValueError("a call needs a name and a dict of arguments")
            if self.call_check and not self.call_check.accepts(call):
                raise ValueError("a call does not pass its check")
        return calls


class Finished(NamedTuple):
    """What a `Reader` has at the end of a reply."""

    reply: Reply
    unsent: list[Piece]  # what `feed` has not returned of the reply


class Reader:
    """Follows one reply: `feed` it each chunk of a stream but the last, and `finish` it with the whole reply.

    With no parser, the reply is all text, special tokens included. Text from the first of the `stop` strings on is
    left out.
    """

    def __init__(self, chat: ChatFormat, parser: Parser | None, stop: Sequence[str] = ()) -> None:
        self._chat = chat
        self._parser = parser
        self._stop_strings = tuple(stop)
        self._stop_pattern = any_of(stop)
        self._undecoded: list[int] = []  # ids that end inside a character
        self._text = ""  # of all ids before those
        self._stream: Any = None  # the response parser, from the first chunk on
        self._fed_length = 0  # how much of the text the response parser has had
        self._events: _Events = []  # what it has made of that
        self._parsing_failed = False  # if so, the rest waits for `finish`
        self._sent: list[Piece] = []  # all that has been returned, with each stretch as one piece

    def feed(self, ids: list[int]) -> list[Piece]:
        """Takes the next ids, and returns what can be shown now."""
        self._undecoded += ids
        decoded = self._chat.decode_more(self._undecoded)
        if self._parsing_failed or decoded.endswith(_INCOMPLETE_CHARACTER):  # the next token may complete it
            return []
        self._text += decoded
        self._undecoded = []

        before_stop = self._stop_pattern.split(self._text, maxsplit=1)[0]
        certain = _without_partial_match(before_stop, self._stop_strings)
        if self._parser is None:
            return self._take_unsent([Piece(0, "text", certain)])
        certain = self._parser.shielded(certain, final=False)
        try:
            if self._stream is None:
                self._stream = self._parser.stream()
            self._events += self._stream.feed(certain[self._fed_length :])
        except _PARSE_ERRORS:
            self._parsing_failed = True
        self._fed_length = max(self._fed_length, len(certain))
        return self._take_unsent(self._parser.pieces(self._events, final=False))

    def finish(self, whole: Tokens) -> Finished:
        """Takes all of the reply's tokens, also those that were fed, and returns the reply."""
        length = len(whole.token_ids)
        if whole.finish == "stop_token":
            length -= 1
        raw = self._chat.decode_more(whole.token_ids[:length])
        stop_token = self._chat.decode(whole.token_ids[length:])
        stop = self._stop_pattern.search(raw)
        before_stop = raw[: stop.start()] if stop else raw

        if self._parser:
            parsed = self._parser.parse(self._parser.shielded(before_stop) + stop_token)
        else:
            parsed = Parsed([Piece(0, "text", before_stop)], [])
        unsent = self._take_unsent(parsed.pieces)
        reply = Reply(
            pieces=self._sent,
            calls=parsed.calls,
            raw=raw,
            before_stop=before_stop,
            stop_token=stop_token,
            stop_string=stop.group() if stop else None,
        )
        return Finished(reply, unsent)

    def _take_unsent(self, pieces: list[Piece]) -> list[Piece]:
        """Returns what the pieces add to those that were sent, and counts that as sent."""
        unsent = []
        open_index = max(0, len(self._sent) - 1)  # earlier pieces can no longer grow
        for piece in pieces[open_index:]:
            sent_text = "".join(sent.text for sent in self._sent[piece.index :])
            if piece.text != sent_text and piece.text.startswith(sent_text):
                unsent.append(Piece(piece.index, piece.kind, piece.text.removeprefix(sent_text)))
                self._sent[piece.index :] = [piece]
        return unsent


def reasoning_tokens(chat: ChatFormat, ids: list[int], reply: Reply) -> int:
    """Returns how many of the sampled ids it takes to reach the end of the reply's reasoning."""
    reasoning = reply.text("reasoning")
    if not reasoning:
        return 0
    start = max(reply.raw.find(reasoning), 0)

    def text_length(token_count: int) -> int:
        return len(chat.decode_more(ids[:token_count]))

    return bisect.bisect_left(range(len(ids)), start + len(reasoning), key=text_length)


@functools.cache
def parses_calls(chat: ChatFormat) -> bool:
    """Returns whether a tool call would be recognised if the model wrote it as its chat template does."""
    try:
        rendered = chat.template.render(PROBE_TURNS, PROBE_TOOLS)
        _, _, after_question = rendered.partition(PROBE_TURNS[0]["content"])
        turn, _, _ = after_question.partition(PROBE_TURNS[-1]["content"])
        calls = Parser(chat, "", PROBE_TOOLS).parse(turn).calls
    except InstarError:
        return False
    return calls[-1:] == [PROBE_CALL]


@functools.cache
def _specials_outside_calls(chat: ChatFormat) -> re.Pattern[str]:
    """Returns a pattern for the special tokens, but for those that the response template looks for in a tool call."""
    fields = chat.response_template["fields"] if chat.response_template else COMMON_TAGS
    call_syntax = json.dumps(fields.get("tool_calls"), ensure_ascii=False).replace("\\", "")  # patterns escape them
    return any_of([text for text in chat.special_texts if text in chat.turn_ends or text not in call_syntax])


def _opening(field: dict[str, Any]) -> str:
    """Returns a pattern for what opens a field of a response template, or "" for a field that needs no opening."""
    if literals := field.get("open"):
        return any_of([literals] if isinstance(literals, str) else literals).pattern
    return _NAMED_GROUP.sub("(?:", field.get("open_pattern", ""))  # the parser refuses a name that nothing uses


@dataclass
class _Region:
    """The text of consecutive events of one field, such as "content" or "tool_calls"."""

    field: str
    text: str


def _regions(events: _Events) -> list[_Region]:
    regions = []
    for field, group in itertools.groupby(events, operator.itemgetter("field")):
        chunks = [event.get("text", "") for event in group]
        regions.append(_Region(field, "".join(chunks)))
    return regions


def _without_partial_match(text: str, targets: tuple[str, ...]) -> str:
    """Returns the text without an end that more text could complete to one of the targets."""
    prefixes = _prefixes(targets)
    for start in range(max(0, len(text) - prefixes.length_limit), len(text)):
        if text[start:] in prefixes.texts:
            return text[:start]
    return text


@dataclass(frozen=True)
class _Prefixes:
    texts: set[str]
    length_limit: int  # none is longer


@functools.lru_cache(_CACHED_PREFIX_SETS)
def _prefixes(targets: tuple[str, ...]) -> _Prefixes:
    """Returns each start of a target that is neither empty nor the whole target."""
    texts: set[str] = set()
    for target in targets:
        texts.update(target[:length] for length in range(1, len(target)))
    return _Prefixes(texts, max(map(len, targets), default=0))

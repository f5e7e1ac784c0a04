"""Finds out how a model lays out a reply: the tags around its reasoning, and the way that it writes tool calls.

The chat template renders small conversations, and the markup is what stands around their known words. Markup counts
only if the reply parser reads it back, so that a reply which a grammar allows is also understood.
"""

import functools
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from instar.tokens.chat import ChatFormat
from instar.tokens.messages import Message, Tools, tool_call
from instar.tokens.replies import Parser
from instar.tokens.template import COMMON_TAGS
from instar_protocol.errors import InstarError

_QUESTION = {"role": "user", "content": "Probe question"}
_ANSWER = "Zanswer"
_REASONING = "Zreasoning"
_NAME = "probe_tool"
_NUMBERS = {"probe_a": 1111, "probe_b": 2222}
_TYPES = {"probe_a": "integer", "probe_b": "integer", "probe_c": "string", "probe_d": "boolean"}
_PROPERTIES = {key: {"type": kind, "description": "A"} for key, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES}
_LAYOUT_IN_PATTERN = re.compile(r"\\s\*|\\n\?")  # optional white space, as response templates write it


@dataclass(frozen=True)
class ReasoningSyntax:
    """The markup around reasoning.

    Attributes:
        open: What starts the reasoning.
        close: What ends it.
        after: What stands between `close` and the rest of the reply, but for line breaks.
        answer_open: What starts an answer that is text, for a model that marks it.
    """

    open: str
    close: str
    after: str
    answer_open: str


@dataclass(frozen=True)
class JsonArguments:
    """A call's arguments are a JSON object."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument is `open`, its name, `middle`, its value and `close`. A string is bare, and any other value JSON.

    `python_booleans` says that the template writes True and False.
    """

    open: str
    middle: str
    close: str
    python_booleans: bool


@dataclass(frozen=True)
class BareKeyArguments:
    """The arguments are like JSON, but a key has no quotes, and a string stands between two of `quote`."""

    quote: str


Arguments = JsonArguments | TaggedArguments | BareKeyArguments


@dataclass(frozen=True)
class CallSyntax:
    """The markup around tool calls. One call is `open`, the tool's name, `middle`, the arguments and `close`.

    Attributes:
        between: What stands between one call's arguments and the next name, or None if a reply has one call at most.
        stop_token_ids: The stop tokens after which the parser finds the calls.
    """

    open: str
    middle: str
    arguments: Arguments
    close: str
    between: str | None
    stop_token_ids: tuple[int, ...]

    @property
    def trigger(self) -> str:
        """The start of `open` that tells a call from text: its first tag, or else all of it."""
        tag = re.match(r"<[^<>]+>", self.open)
        return tag[0] if tag else self.open


@functools.cache
def reasoning_syntax(chat: ChatFormat) -> ReasoningSyntax:
    """Returns the markup that the reply parser takes for reasoning. The model may never write it."""
    fields = chat.response_template["fields"] if chat.response_template else COMMON_TAGS
    common = COMMON_TAGS["reasoning_content"]
    field = next((field for name, field in fields.items() if name not in ("content", "tool_calls")), common)
    close = _tag(field, "close") or common["close"]
    answer_open = _tag(fields.get("content", {}), "open")

    rendered = _render(chat, {"content": _ANSWER, "reasoning_content": _REASONING})
    found = re.search(f"{_REASONING}.*?{re.escape(close)}(.*){_ANSWER}", rendered, re.DOTALL)
    after = found[1].removesuffix(answer_open).strip() if found else ""
    return ReasoningSyntax(_tag(field, "open") or common["open"], close, after, answer_open)


@functools.cache
def call_syntax(chat: ChatFormat) -> CallSyntax | None:
    """Returns the markup of the model's tool calls, or None if no grammar can be written for them."""
    written = _written_calls(chat, _NUMBERS)
    opening, _, after_name = written.partition(_NAME)
    found = _split_arguments(chat, after_name)
    if not (found and opening.strip()):
        return None
    middle, arguments, close = found

    stops = zip(chat.stop_token_ids, chat.turn_ends, strict=False)  # which leaves out an image's placeholder
    call = {"name": _NAME, "arguments": _NUMBERS}
    stop_token_ids = tuple(token_id for token_id, text in stops if _parse(chat, written + text, _NAME) == [call])
    if not stop_token_ids:
        return None

    between = None
    twice = _written_calls(chat, _NUMBERS, count=2)
    if _parse(chat, twice + chat.decode(stop_token_ids[:1]), _NAME) == [call, call]:
        between = twice.removeprefix(written.removesuffix(close)).removesuffix(_NAME + after_name)
    return CallSyntax(opening.lstrip("\n"), middle, arguments, close, between, stop_token_ids)


def written_name(syntax: CallSyntax, name: str) -> str:
    """Returns a tool's name as it stands in a call."""
    return json.dumps(name, ensure_ascii=False)[1:-1] if syntax.open.endswith('"') else name


def can_call(chat: ChatFormat, syntax: CallSyntax, name: str) -> bool:
    """Returns whether the parser reads this name back from a call."""
    no_arguments = "" if isinstance(syntax.arguments, TaggedArguments) else "{}"
    call = syntax.open + written_name(syntax, name) + syntax.middle + no_arguments + syntax.close
    return _parse(chat, call + chat.decode(syntax.stop_token_ids[:1]), name) == [{"name": name, "arguments": {}}]


def _split_arguments(chat: ChatFormat, after_name: str) -> tuple[str, Arguments, str] | None:
    """Splits a probe's call, from its name on, into what precedes the arguments, their kind, and what follows them."""
    if found := re.fullmatch(r'(.*)\{"probe_a": ?1111, ?"probe_b": ?2222\}(.*)', after_name, re.DOTALL):
        return found[1], JsonArguments(), found[2]

    others = _written_calls(chat, {"probe_c": _ANSWER, "probe_d": True})
    if found := re.fullmatch(r"(.*)\{probe_a:1111,probe_b:2222\}(.*)", after_name, re.DOTALL):
        quote = re.search(rf"\{{probe_c:(.+){_ANSWER}\1,probe_d:true\}}", others)
        return (found[1], BareKeyArguments(quote[1]), found[2]) if quote else None

    if found := re.fullmatch(r"(.*)probe_a(.+)1111(.+)probe_b\2(?:2222)(.*)", after_name, re.DOTALL):
        before_first, middle, after_first, after_last = found.groups()
        shared = _shared_start(after_first, after_last)
        close = shared[: shared.rfind(">") + 1]
        opening = after_first.removeprefix(close)
        has_bare_strings = f"probe_c{middle}{_ANSWER}{close}" in others
        if close and has_bare_strings and before_first.endswith(opening):
            arguments = TaggedArguments(opening, middle, close, python_booleans=f"{middle}True" in others)
            return before_first.removesuffix(opening), arguments, after_last.removeprefix(close)
    return None


def _written_calls(chat: ChatFormat, arguments: dict[str, Any], count: int = 1) -> str:
    """Returns what the template writes for a reply that only makes calls, without its header and its stop token."""
    calls = [tool_call(f"call0000{index}", _NAME, arguments) for index in range(count)]
    with_calls = _render(chat, {"content": "", "tool_calls": calls}, _tools(_NAME))
    with_text = _render(chat, {"content": _ANSWER}, _tools(_NAME))
    written = with_calls.removeprefix(_shared_start(with_calls, with_text))
    for stop in chat.turn_ends:
        written = written.partition(stop)[0]
    return written


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071  (these are texts, and no paths)


def _render(chat: ChatFormat, reply: Message, tools: Tools | None = None) -> str:
    """Returns the text from the end of a question on, with the reply. It is empty if the template refuses."""
    try:
        rendered = chat.template.render([_QUESTION, {"role": "assistant", **reply}], tools, False)
    except InstarError:
        return ""
    return rendered.partition(_QUESTION["content"])[2]


def _parse(chat: ChatFormat, reply: str, name: str) -> list[dict[str, Any]]:
    """Returns the calls in a reply, or none if the reply has text besides."""
    parsed = Parser(chat, "", _tools(name)).parse(reply)
    return [] if parsed.text().strip() else parsed.calls


def _tools(name: str) -> Tools:
    return [{"type": "function", "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS}}]


def _tag(field: dict[str, Any], side: str) -> str:
    """Returns the text that opens or closes a field of a response template, or "" if that is no fixed text."""
    if literals := field.get(side):
        return literals if isinstance(literals, str) else literals[0]
    regex = field.get(f"{side}_pattern", "")
    text = _LAYOUT_IN_PATTERN.sub("", regex).replace("\\", "")
    return text if re.fullmatch(regex, text) else ""

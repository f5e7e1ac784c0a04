"""Keeps a tag that a constrained reply merely spells, as in `{"note": "<think>"}`, from being parsed as markup.

The reply parser reads text, and finds a tag anywhere. But within a grammar it is known where markup can stand: nowhere
in the answer, and in no JSON string of a call. There, a mark goes into whatever could start a tag.
"""

import contextlib
import json
import re
from dataclasses import dataclass

from instar.tokens.replies import SHIELD_MARK
from instar.tokens.reply_syntax import CallSyntax, ReasoningSyntax, TaggedArguments

_TAG_START = re.compile(r"[<\[]")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


@dataclass(frozen=True)
class Shield:
    """Marks the replies within one grammar.

    Attributes:
        reasoning: The markup around reasoning.
        is_reasoning: Whether the prompt has opened the reasoning.
        may_reason: Whether the reply may open it.
        has_answer: Whether a reply that makes no calls is a constrained answer.
        calls: The markup of calls, or None if the reply can make none.
    """

    reasoning: ReasoningSyntax
    is_reasoning: bool
    may_reason: bool
    has_answer: bool
    calls: CallSyntax | None

    def __call__(self, text: str, final: bool) -> str:
        """Returns a reply with its marks. Unless `final`, only as much as is known to be markup, reasoning or text."""
        syntax = self.reasoning
        opening = syntax.open.strip()
        start = 0  # of what follows the reasoning
        if self.is_reasoning or (self.may_reason and text.lstrip("\n").startswith(opening)):
            if syntax.close not in text:
                return text
            start = text.index(syntax.close) + len(syntax.close)

        rest = text[start:].lstrip("\n")
        after = syntax.after if start else ""
        answer_open = after + syntax.answer_open
        call_open = (after + self.calls.open) if self.calls else ""
        if not final and any(markup.startswith(rest) for markup in (opening, answer_open, call_open)):
            return text[:start]

        if self.has_answer and not (call_open and rest.startswith(call_open)):
            answer = rest.removeprefix(answer_open)
            return text.removesuffix(answer) + _marked(answer)
        calls_start = text.find(self.calls.trigger, start) if self.calls else -1
        if not self.calls or calls_start < 0:
            return text
        if not final:  # a stream shows no call before the end
            return text[:calls_start]
        return text[:calls_start] + _with_marked_values(text[calls_start:], self.calls)


def _with_marked_values(calls: str, syntax: CallSyntax) -> str:
    """Returns calls with marks in the strings of each JSON object or array that is a value or the arguments."""
    before_value = syntax.arguments.middle if isinstance(syntax.arguments, TaggedArguments) else syntax.middle
    done = ""
    while found := re.search(rf"{re.escape(before_value)}(?=[{{\[])", calls):
        done += calls[: found.end()]
        calls = calls[found.end() :]
        length = 1
        with contextlib.suppress(ValueError, RecursionError):  # a bare string, or a call that was cut
            _, length = json.JSONDecoder().raw_decode(calls)
        done += _JSON_STRING.sub(lambda string: _marked(string[0]), calls[:length])
        calls = calls[length:]
    return done + calls


def _marked(text: str) -> str:
    return _TAG_START.sub(rf"\g<0>{SHIELD_MARK}", text)

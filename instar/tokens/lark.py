"""Writes a grammar in llguidance's Lark, part by part. Each method returns a part, from which larger ones are joined.

Two facts about llguidance shape the code. A control token, such as `<think>`, matches only by its id, and never as
text. And text is cut into terminals greedily, with no going back, so free text and the tag that ends it must be one
terminal.
"""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

import llguidance

from instar.sampling.grammar import GrammarError, Grammars
from instar.tokens.chat import ChatFormat, any_of
from instar.tokens.grammar_limits import check_size

ANY_TEXT = "/(?s:.*)/"

# At most one space, so that a reply cannot spend its tokens on white space.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def quoted(text: str) -> str:
    """Returns a part for exactly this text. No character in it has a meaning, and it holds no control token."""
    return json.dumps(text)


def pattern(regex: str) -> str:
    """Returns a part for the text that a regular expression matches as a whole."""
    backslashes = len(regex) - len(regex.rstrip("\\"))
    if backslashes % 2:  # llguidance would drop the last one
        raise GrammarError("a regex cannot end with a lone backslash")
    return f"/{llguidance.regex_to_lark(regex)}/"


def either(parts: Iterable[str]) -> str:
    """Returns a part for any one of the parts."""
    return f"({' | '.join(parts)})"


def one_of_tokens(token_ids: Iterable[int]) -> str:
    """Returns a part for any one of the tokens."""
    return f"<[{','.join(map(str, token_ids))}]>"


class Lark:
    """Collects the named parts of one grammar, for one model."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._control_tokens, self._control_pattern = _control_tokens(chat)
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by the line's options and body
        self._spells_control_token = False

    def finish(self, start: str) -> str:
        """Returns the grammar whose whole text is the part `start`. Raises GrammarError if no reply can follow it."""
        # Where only one text can follow, llguidance allows only the tokens that the tokenizer makes of that text.
        # It would make a control token of a spelled one, and then refuse it.
        options = ['%llguidance {"no_forcing": true}'] if self._spells_control_token else []
        grammar = "\n".join([*options, f"start: {start}", *self._lines])
        check_size(len(grammar))
        _grammars(self._chat).start(grammar, self._chat.stop_token_ids).allowed()
        return grammar

    def rule(self, body: str) -> str:
        """Returns a name for a part."""
        return self._define("rule", f": {body}")

    def terminal(self, body: str) -> str:
        """Returns a name for a part that is all text. llguidance matches it as one regular expression."""
        return self._define("TEXT", f": {body}")

    def define(self, name: str, body: str) -> None:
        """Adds a rule under a name that its own body may use."""
        self._lines.append(f"{name}: {body}")

    def note(self, users_text: str) -> None:
        """Takes note of a user's text or pattern that the grammar holds."""
        if self._control_pattern.search(users_text.replace("\\", "")):
            self._spells_control_token = True

    def json(self, schema: Any) -> str:
        """Returns a part for the JSON that fits a schema."""
        if isinstance(schema, dict) or schema is True:
            schema = ({} if schema is True else schema) | {"x-guidance": _JSON_LAYOUT}
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        self.note(text)
        return self.rule(f"%json {text}")

    def markup(self, text: str) -> str:
        """Returns a part for a chat template's own text, with its control tokens."""
        pieces = re.split(f"({self._control_pattern.pattern})", text)
        return " ".join(self._piece(piece) for piece in pieces if piece)

    def without(self, *tags: str, text: str = ANY_TEXT) -> str:
        """Returns a terminal for what the terminal `text` matches, unless that spells one of the tags."""
        return self.terminal(f"{text} & ~({ANY_TEXT} {either(map(quoted, tags))} {ANY_TEXT})")

    def then_markup(self, text: str, markup: str, *, wins: bool = False) -> str:
        """Returns a part for the terminal `text` with markup after it.

        If `wins`, a reply that has spelled this much cannot go on as some other part that allows the same text.
        """
        spelled = self._control_pattern.split(markup, maxsplit=1)[0]
        body = f"{text} {quoted(spelled)}"
        first = self._define("rule", f"[lazy]: {body}") if wins and spelled else self.terminal(body)
        return f"{first} {self.markup(markup.removeprefix(spelled))}"

    def _piece(self, piece: str) -> str:
        return one_of_tokens([self._control_tokens[piece]]) if piece in self._control_tokens else quoted(piece)

    def _define(self, kind: str, definition: str) -> str:
        key = kind + definition
        if key not in self._names:
            self._names[key] = f"{kind}_{len(self._names)}"
            self._lines.append(self._names[key] + definition)
        return self._names[key]


@functools.cache
def _control_tokens(chat: ChatFormat) -> tuple[dict[str, int], re.Pattern[str]]:
    """Returns the tokens that llguidance never takes as text, as ids by their text and as a pattern.

    They are the special tokens, and any other added token in angle brackets.
    """
    ids = {
        token.content: token_id
        for token_id, token in chat.tokenizer.added_tokens_decoder.items()
        if token.special or (token.content.startswith("<") and token.content.endswith(">"))
    }
    return ids, any_of(list(ids))


@functools.cache
def _grammars(chat: ChatFormat) -> Grammars:
    return Grammars(chat.tokenizer)

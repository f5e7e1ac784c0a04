"""Turns what is asked of a reply into the grammar of the whole reply, in the model's own format.

A reply is free reasoning, if the model reasons, and then an answer or tool calls. `reply_syntax` finds the model's
markup, `call_grammar` writes the calls, and `lark` spells the grammar out.
"""

import json

from instar.sampling.grammar import GrammarError
from instar.tokens.call_grammar import CallGrammar, ToolRule
from instar.tokens.chat import ChatFormat, visible
from instar.tokens.grammar_limits import check_regex_size, check_schema_size, check_size
from instar.tokens.lark import ANY_TEXT, Lark, either, pattern, quoted
from instar.tokens.replies import Parser
from instar.tokens.reply_syntax import call_syntax, reasoning_syntax
from instar.tokens.shield import Shield
from instar_protocol.messages import Constraint

__all__ = ["ToolRule", "check_constraint", "needs_grammar", "reply_grammar", "reply_shield"]

_LINE_BREAKS = r"/\n{0,2}/"


def needs_grammar(constraint: Constraint | None, tools: ToolRule | None) -> bool:
    """Returns False if the reply is free for certain."""
    return bool(constraint or (tools and (tools.required or tools.strict)))


def reply_grammar(
    chat: ChatFormat, prompt: str, constraint: Constraint | None, tools: ToolRule | None = None, prefill: str = ""
) -> str:
    """Returns the grammar of a reply to the rendered prompt, or "" if the reply is free.

    With both a constraint and tools, the reply is either the answer or calls. `prefill` is the end of the prompt, where
    that is the start of the reply. Raises GrammarError, with the reason, for what no engine could follow.
    """
    if not needs_grammar(constraint, tools):
        return ""
    try:
        return _ReplyGrammar(chat, visible(prompt), visible(prefill)).write(constraint, tools)
    except GrammarError:
        if constraint or (tools and tools.required):
            raise
        return ""  # strict tools alone ask for nothing that cannot be checked afterwards
    except UnicodeError:
        raise GrammarError("a constraint holds half of a surrogate pair, which is no text") from None


def reply_shield(
    chat: ChatFormat, prompt: str, constraint: Constraint | None, tools: ToolRule | None = None, prefill: str = ""
) -> Shield | None:
    """Returns what a `Parser` needs for a reply within the grammar that `reply_grammar` writes of these arguments."""
    if not needs_grammar(constraint, tools):
        return None
    return _ReplyGrammar(chat, visible(prompt), visible(prefill)).shield(constraint, tools)


def check_constraint(chat: ChatFormat, constraint: Constraint) -> None:
    """Raises GrammarError if no answer of this model's could follow the constraint."""
    lark = Lark(chat)
    lark.finish(_constraint_part(lark, constraint))


class _ReplyGrammar:
    """Writes the grammar of the reply to one prompt."""

    def __init__(self, chat: ChatFormat, prompt: str, prefill: str) -> None:
        self._chat = chat
        self._prompt = prompt
        self._lark = Lark(chat)
        self._syntax = syntax = reasoning_syntax(chat)

        # The template of a model that reasons names the tags. Any other model reasons if the prompt asks it to.
        mentions = f"{chat.tokenizer.chat_template}{prompt}"
        self._model_reasons = syntax.open.strip() in mentions or syntax.close in mentions
        self._is_reasoning = self._prompt_ends_in_reasoning(prefill)
        self._said = "" if self._is_reasoning else prefill  # what the prefill has of the answer
        if syntax.close in self._said:
            self._said = self._said.rpartition(syntax.close)[2].lstrip()
        self._has_marked_answer = bool(syntax.answer_open) and prompt.removesuffix(prefill).endswith(syntax.answer_open)

    def write(self, constraint: Constraint | None, tools: ToolRule | None) -> str:
        """Returns the whole grammar."""
        answer = ""
        if constraint and not (tools and tools.required):
            answer = self._answer(constraint)
        calls = ""
        if tools and (tools.tools or tools.required) and not (answer and self._said):
            calls = self._calls(tools, is_text_free=not (answer or tools.required))

        replies = []
        if self._is_reasoning or self._may_start_reasoning():
            replies.append(f"{self._reasoning()} {either(filter(None, [answer, calls]))}")
        if not self._is_reasoning:
            # Some templates turn reasoning off with a closing tag, and leave the line break after it to the model.
            follows_tag = self._prompt.endswith(self._syntax.close)
            if answer:
                replies.append(f"{_LINE_BREAKS} {answer}" if follows_tag and self._drops_line_breaks() else answer)
            if calls:
                replies.append(f"{_LINE_BREAKS} {calls}" if follows_tag or self._said else calls)
        return self._lark.finish(" | ".join(replies))

    def shield(self, constraint: Constraint | None, tools: ToolRule | None) -> Shield:
        """Returns the shield for the same replies."""
        has_answer = bool(constraint) and not (tools and tools.required)
        calls = call_syntax(self._chat) if tools and tools.tools else None
        return Shield(self._syntax, self._is_reasoning, self._may_start_reasoning(), has_answer, calls)

    def _prompt_ends_in_reasoning(self, prefill: str) -> bool:
        syntax = self._syntax
        _, tag, since = self._prompt.rpartition(syntax.open.strip())
        if not tag or syntax.close in since or self._chat.specials.search(since):
            return False
        # The prompt may merely speak of the tag.
        parsed = Parser(self._chat, self._prompt, None, prefill=prefill).parse(f"x{syntax.close}")
        return parsed.text("reasoning").endswith("x")

    def _may_start_reasoning(self) -> bool:
        is_past_reasoning = self._said or self._has_marked_answer or self._prompt.rstrip().endswith(self._syntax.close)
        return self._model_reasons and not is_past_reasoning

    def _drops_line_breaks(self) -> bool:
        """Returns whether the parser takes a line break at the start of the reply as layout, and not as text."""
        return Parser(self._chat, self._prompt, None).parse("\nx").text() == "x"

    def _reasoning(self) -> str:
        lark = self._lark
        syntax = self._syntax
        opening = ""
        if not self._is_reasoning:
            line_break = quoted("") if self._prompt.endswith("\n") else r"/\n?/"
            opening = lark.then_markup(line_break, syntax.open, wins=True)
        thought = lark.then_markup(lark.without(syntax.close), syntax.close)
        return f"{opening} {thought} {lark.markup(syntax.after) or _LINE_BREAKS}"

    def _answer(self, constraint: Constraint) -> str:
        spelled = " ".join([constraint.regex, *constraint.choices]).replace("\\", "")
        for tag in (self._syntax.open.strip(), self._syntax.close):
            if self._model_reasons and tag in spelled:
                raise GrammarError(f"a constraint is for what follows the reasoning, so it cannot hold {tag}")
        if self._said:
            constraint = _after_prefill(constraint, self._said)
        check_constraint(self._chat, constraint)  # by itself, since free reasoning would hide a dead end after it
        opening = "" if self._has_marked_answer else self._lark.markup(self._syntax.answer_open)
        return f"{opening} {_constraint_part(self._lark, constraint)}"

    def _calls(self, rule: ToolRule, is_text_free: bool) -> str:
        """Returns a part for calls. If `is_text_free`, any text may stand before them or in their place."""
        syntax = call_syntax(self._chat)
        if syntax is None:
            raise GrammarError("no grammar can be written for the way in which this model's chat template calls tools")
        if not rule.tools:
            raise GrammarError("a call is required, but there is no tool to call")
        if syntax.trigger in self._said:
            raise GrammarError("a prefill that has begun a tool call cannot go on within a grammar")
        if self._has_marked_answer:
            if rule.required:
                raise GrammarError("this model cannot call a tool after a prefill")
            return ANY_TEXT

        grammar = CallGrammar(self._lark, self._chat, syntax, rule)
        if not is_text_free:
            return grammar.calls()
        if self._syntax.answer_open:  # then a reply has text or calls, and not both
            return either([f"{self._lark.markup(self._syntax.answer_open)} {ANY_TEXT}", grammar.calls()])
        return grammar.text_and_calls()


def _after_prefill(constraint: Constraint, said: str) -> Constraint:
    """Returns the constraint on the rest of an answer that starts with `said`."""
    if not constraint.choices:
        raise GrammarError("a prefill that has begun the answer cannot go on within a JSON schema or a regex")
    rests = [choice.removeprefix(said) for choice in constraint.choices if choice.startswith(said)]
    if not rests:
        raise GrammarError(f"none of the choices starts with the prefill {said!r:.100}")
    return Constraint(choices=rests)


def _constraint_part(lark: Lark, constraint: Constraint) -> str:
    check_size(len(constraint.json_schema) + len(constraint.regex) + sum(map(len, constraint.choices)))
    if constraint.json_schema:
        try:
            schema = json.loads(constraint.json_schema)
            check_schema_size(schema)
            return lark.json(schema)
        except (ValueError, RecursionError) as error:
            raise GrammarError(f"the schema cannot be read: {error}") from None
    check_regex_size(len(constraint.regex))
    lark.note(" ".join([constraint.regex, *constraint.choices]))
    return lark.terminal(pattern(constraint.regex) if constraint.regex else either(map(quoted, constraint.choices)))

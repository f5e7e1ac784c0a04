"""The part of a grammar for a reply's tool calls."""

import functools
import json
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jsonschema
import referencing
from referencing.exceptions import Unresolvable

from instar.sampling.grammar import GrammarError
from instar.tokens.argument_grammar import arguments_part
from instar.tokens.chat import ChatFormat
from instar.tokens.grammar_limits import check_schema_size, check_size
from instar.tokens.lark import Lark, either, one_of_tokens, quoted
from instar.tokens.messages import Tools
from instar.tokens.reply_syntax import CallSyntax, can_call, written_name
from instar.tokens.tool_schemas import Schema

log = logging.getLogger("instar.chat")

_CACHED_TOOLS = 1024
_BAD_SCHEMA = (GrammarError, ValueError, TypeError, AttributeError, RecursionError)  # a request may hold anything
_JSON_TERMINAL = re.compile(r'"(?:[^"\\]|\\.)*"|[:,] ?|.', re.DOTALL)


@dataclass(frozen=True)
class ToolRule:
    """Which tool calls a reply may make.

    Attributes:
        tools: The tools that it may call.
        required: Whether it must call one.
        strict: The names of the tools whose arguments must fit their schema.
        parallel: Whether it may make several calls.
    """

    tools: Tools
    required: bool = False
    strict: Collection[str] = ()
    parallel: bool = True

    @classmethod
    def offering(cls, tools: Tools) -> "ToolRule":
        """Returns the rule for tools that a reply is free to call. Those that say `"strict": true` are strict."""
        return cls(tools, strict=[function.get("name", "") for function in _functions(tools) if function.get("strict")])

    def accepts(self, call: dict[str, Any]) -> bool:
        """Returns False for a call that breaks a strict schema, as a model without a grammar for calls can write."""
        if call["name"] not in self.strict:
            return True
        schemas = {function.get("name", ""): function.get("parameters") or {} for function in _functions(self.tools)}
        # An empty registry fetches no $ref.
        validator = jsonschema.Draft202012Validator(schemas[call["name"]], registry=referencing.Registry())
        try:
            return validator.is_valid(call["arguments"])
        except Unresolvable:
            return False


class CallGrammar:
    """Writes the parts for the calls that a rule allows. Raises GrammarError for a tool that no grammar can call."""

    def __init__(self, lark: Lark, chat: ChatFormat, syntax: CallSyntax, rule: ToolRule) -> None:
        self._lark = lark
        self._syntax = syntax
        self._arguments: dict[str, str] = {}  # each tool's part, by its name as a call has it
        for index, function in enumerate(_functions(rule.tools)):
            name = function.get("name", "")
            schema_text = json.dumps(function.get("parameters") or {})
            schema = _usable_schema(chat, syntax, name, schema_text, name in rule.strict, rule.required)
            lark.note(name)
            self._arguments[written_name(syntax, name)] = arguments_part(lark, syntax, schema, f"tool_{index}")

        middle = lark.markup(syntax.middle)
        self._call = lark.rule(either(f"{quoted(name)} {middle} {part}" for name, part in self._arguments.items()))
        more = f"({lark.markup(syntax.between)} {self._call})*" if rule.parallel and syntax.between else ""
        any_stop_serves = list(syntax.stop_token_ids) == chat.stop_token_ids
        stop = "" if any_stop_serves else one_of_tokens(syntax.stop_token_ids)
        self._rest = f"{more} {lark.markup(syntax.close)} {stop}"  # what follows the first call's arguments

    def calls(self) -> str:
        """Returns a part for one call or more."""
        syntax = self._syntax
        if not syntax.open.startswith("{"):
            return f"{self._lark.markup(syntax.open)} {self._call} {self._rest}"
        # A JSON answer may start like this call. To keep both open, the call must be cut into the same terminals.
        calls = []
        for name, arguments in self._arguments.items():
            terminals = _JSON_TERMINAL.findall(syntax.open + name + syntax.middle)
            calls.append(" ".join([*map(quoted, terminals), arguments]))
        return f"{either(calls)} {self._rest}"

    def text_and_calls(self) -> str:
        """Returns a part for free text, after which calls may follow."""
        text = self._lark.without(self._syntax.trigger)
        return either([text, f"{self._lark.then_markup(text, self._syntax.open)} {self._call} {self._rest}"])


@functools.lru_cache(_CACHED_TOOLS)
def _usable_schema(
    chat: ChatFormat, syntax: CallSyntax, name: str, schema_text: str, is_strict: bool, is_required: bool
) -> Schema:
    """Returns a tool's schema if a grammar can follow it, and else one for any arguments.

    A strict tool's call is also checked after sampling, and stays text if it fails. So it cannot be a required call.
    """
    if not can_call(chat, syntax, name):
        raise GrammarError(f"this model's calls cannot hold the tool name {name!r:.100}")
    try:
        check_size(len(schema_text))
        schema = json.loads(schema_text)
        check_schema_size(schema)
        lark = Lark(chat)
        lark.finish(f"{arguments_part(lark, syntax, schema, 'tool')} {lark.markup(syntax.close)}")
    except _BAD_SCHEMA as error:
        if is_strict and is_required:
            raise GrammarError(f"the strict schema of {name} cannot be used: {error}") from None
        if is_strict:
            log.warning("calls of %s are only checked after sampling, as no grammar fits its schema: %s", name, error)
        return {}
    return schema


def _functions(tools: Tools) -> list[dict[str, Any]]:
    return [tool.get("function", tool) for tool in tools]

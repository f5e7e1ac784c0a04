"""A model's chat template, and what it takes to get any conversation through it.

Templates differ in what they can write. Each ability is found by trying it, and what a template lacks is
written as plain text in the tags that most open models use.
"""

import inspect
import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from instar.tokens.messages import (
    DEFAULT_CALL_ID,
    Content,
    Message,
    Messages,
    Tools,
    as_parts,
    joined,
    to_json,
    tool_call,
    with_dict_arguments,
    with_json_arguments,
)
from instar_protocol.errors import InstarError

# The tags that most open models use, as the fields of a Transformers response template.
COMMON_TAGS: dict[str, Any] = {
    "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
    "tool_calls": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "content": {"content": "text"},
}
NO_TEMPLATE = (
    "chat messages need a chat template, and this model's tokenizer has none: "
    "set model.chat_template to a Jinja file, or to another model"
)
THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables that turn reasoning on and off
_HOW_TO_CALL = '\nTo call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'

# A small conversation with a tool call. What a template makes of it shows what that template can write.
PROBE_CALL: dict[str, Any] = {"name": "probe_tool", "arguments": {"city": "Probeville"}}
PROBE_TOOLS: Tools = [
    {
        "type": "function",
        "function": {
            "name": "probe_tool",
            "description": "A probe.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "A"}}},
        },
    }
]
PROBE_TURNS: Messages = [
    {"role": "user", "content": "First probe"},
    {"role": "assistant", "content": "", "tool_calls": [tool_call(DEFAULT_CALL_ID, **PROBE_CALL)]},
    {"role": "tool", "content": "Second probe", "tool_call_id": DEFAULT_CALL_ID, "name": "probe_tool"},
]


@dataclass
class _Abilities:
    """What a template can take or write by itself."""

    string_content: bool = True  # content that is a string, and not a list of parts
    first_system: bool = True  # a system message at the start
    late_system: bool = True  # a system message after other messages
    consecutive_users: bool = True  # two user messages in a row
    tool_list: bool = True  # the tools' schemas
    calls: bool = True  # the assistant's tool calls
    dict_arguments: bool = True  # a call's arguments as a dict, and not as JSON text
    results: bool = True  # a tool's result after a call that the template wrote
    results_without_call: bool = True  # a tool's result after plain text


class Template:
    """Renders messages with a tokenizer's chat template, after it has rewritten what that template cannot take."""

    def __init__(self, tokenizer: Any, reply_fields: dict[str, Any] | None, arguments: dict[str, Any]) -> None:
        """`reply_fields` are those of the model's response template, if it has one. Each render gets `arguments`."""
        self._tokenizer = tokenizer
        self._arguments = arguments
        self._source = str(tokenizer.chat_template)
        self._reserved_names = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self._check_names(arguments)
        self._reasoning_key = _reasoning_key(reply_fields)
        self._takes_reasoning = reply_fields is not None or self.reads(self._reasoning_key)
        self._abilities = _Abilities()
        self._probe_abilities()

    @property
    def writes_calls(self) -> bool:
        """Whether the template has its own form for tool calls. If not, they are written in the common tags."""
        return self._abilities.calls

    def reads(self, variable: str) -> bool:
        """Returns whether the template's source names the variable."""
        return re.search(rf"\b{re.escape(variable)}\b", self._source) is not None

    def can_stop_reasoning(self) -> bool:
        """Returns False if the template asks for reasoning, and no switch changes that."""
        question = PROBE_TURNS[:1]
        switched_on = self.render(question, **dict.fromkeys(THINKING_SWITCHES, True))
        switched_off = self.render(question, **dict.fromkeys(THINKING_SWITCHES, False))
        if switched_on != switched_off:
            return True
        asks_for_reasoning = self.reads("reasoning_effort") or switched_on.rstrip().endswith("<think>")
        return not asks_for_reasoning

    def render(self, messages: Messages, tools: Tools | None = None, opened: bool = True, /, **arguments: Any) -> str:
        """Returns the conversation as text, and if `opened` with the start of the assistant's next turn."""
        if not self._tokenizer.chat_template:
            raise InstarError(NO_TEMPLATE)
        self._check_names(arguments)
        try:
            return self._tokenizer.apply_chat_template(
                self._fit(messages, tools),
                tools=tools if self._abilities.tool_list else None,
                tokenize=False,
                add_generation_prompt=opened,
                **(self._arguments | arguments),
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InstarError(f"the model's chat template refuses these messages: {error}") from None

    def _check_names(self, arguments: dict[str, Any]) -> None:
        """Refuses a template argument that `apply_chat_template` would take as a parameter of its own."""
        taken = arguments.keys() & self._reserved_names
        if taken:
            raise InstarError(f"{min(taken)} cannot be passed to the chat template")

    def _probe_abilities(self) -> None:
        """Renders small conversations to find out what the template can write.

        The order matters. Each probe runs with the answers before it in force, and with those after it still True.
        """
        abilities = self._abilities
        question, call, result = PROBE_TURNS
        rule = {"role": "system", "content": "Rule"}
        other_rule = {"role": "system", "content": "A"}
        answer = {"role": "assistant", "content": "Said"}

        abilities.string_content = self._shows("First probe", [question])
        abilities.first_system = self._shows("Rule", [rule, question])
        abilities.consecutive_users = self._shows("First probe", [question, question])
        abilities.late_system = self._shows("Rule", [other_rule, question, answer, rule, question], after="Said")
        abilities.tool_list = self._shows("probe_tool", [question], PROBE_TOOLS)

        shows_arguments = self._shows("Probeville", [question, call], PROBE_TOOLS)
        shows_python_dict = self._shows("{'city'", [question, call], PROBE_TOOLS)
        abilities.dict_arguments = shows_arguments and not shows_python_dict
        abilities.calls = self._shows("Probeville", [question, call], PROBE_TOOLS)
        abilities.results = self._shows("Second probe", [question, call, result], PROBE_TOOLS)
        abilities.results_without_call = self._shows("Second probe", [question, answer, result], PROBE_TOOLS)

    def _shows(self, text: str, messages: Messages, tools: Tools | None = None, after: str = "") -> bool:
        """Returns whether the messages render, with `text` somewhere after the text `after`."""
        try:
            rendered = self.render(messages, tools)
        except InstarError:
            return False
        return text in rendered[rendered.find(after) :]

    def _fit(self, messages: Messages, tools: Tools | None) -> Messages:
        """Returns the same conversation in a form that the template can write."""
        messages = [self._fit_message(message) for message in messages]
        messages = _merge_leading_system_messages(messages)
        if tools and not self._abilities.tool_list:
            messages = self._list_tools_as_text(messages, tools)
        messages = self._fit_roles(messages)
        if not self._abilities.string_content:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        return messages

    def _fit_message(self, message: Message) -> Message:
        """Returns a copy in which reasoning and tool calls have the template's own form, or else are text."""
        message = dict(message)
        content = message.get("content") or ""
        if isinstance(content, list) and all(part.get("type") == "text" for part in content):
            content = "\n".join(part["text"] for part in content)

        reasoning = message.pop("reasoning_content", None)
        if reasoning and self._takes_reasoning:
            message[self._reasoning_key] = reasoning
        elif reasoning:
            content = joined(f"<think>{reasoning}</think>", content, "\n")

        given_calls = message.pop("tool_calls", None) or ()
        calls = [with_dict_arguments(call) for call in given_calls]
        if not self._abilities.calls:
            for call in calls:
                content = joined(content, f"<tool_call>{to_json(call['function'])}</tool_call>", "\n")
        elif calls and self._abilities.dict_arguments:
            message["tool_calls"] = calls
        elif calls:
            message["tool_calls"] = [with_json_arguments(call) for call in calls]

        message["content"] = content
        return message

    def _list_tools_as_text(self, messages: Messages, tools: Tools) -> Messages:
        """Returns the messages with the tools' schemas at the end of the opening system message."""
        schemas = "\n".join(to_json(tool.get("function", tool)) for tool in tools)
        listing = f"You can use these tools:\n{schemas}"
        if not self._abilities.calls:
            listing += _HOW_TO_CALL
        rules = ""
        if messages[0]["role"] == "system":
            rules = messages[0]["content"]
            messages = messages[1:]
        return [{"role": "system", "content": joined(rules, listing, "\n\n")}, *messages]

    def _fit_roles(self, messages: Messages) -> Messages:
        """Recasts as the user's each system or tool message that the template cannot write where it stands.

        A recast message merges with the user messages next to it. Two real user messages merge only if the template
        cannot take them in a row.
        """
        fitted: Messages = []
        last_was_recast = False
        after_call = False  # whether a tool's result would follow a call that the template wrote
        for message in messages:
            role = message["role"]
            content = message["content"]
            after_call = "tool_calls" in message or (after_call and role == "tool")
            recast = not self._writes_role(role, is_first=not fitted, after_call=after_call)
            if recast and role == "tool":
                content = _in_response_tags(content)

            must_merge = recast
            if role == "user":
                must_merge = last_was_recast or not self._abilities.consecutive_users
            if must_merge and fitted and fitted[-1]["role"] == "user":
                fitted[-1] = {"role": "user", "content": joined(fitted[-1]["content"], content, "\n\n")}
            elif recast:
                fitted.append({"role": "user", "content": content})
            else:
                fitted.append(message)
            last_was_recast = recast
        return fitted

    def _writes_role(self, role: str, *, is_first: bool, after_call: bool) -> bool:
        if role == "system":
            return self._abilities.first_system if is_first else self._abilities.late_system
        if role == "tool":
            return self._abilities.results if after_call else self._abilities.results_without_call
        return True


def _reasoning_key(reply_fields: dict[str, Any] | None) -> str:
    """Returns the key under which this model's messages hold their reasoning."""
    for name in reply_fields or ():
        if name not in ("content", "tool_calls"):
            return name
    return "reasoning_content"


def _merge_leading_system_messages(messages: Messages) -> Messages:
    while len(messages) > 1 and messages[0]["role"] == messages[1]["role"] == "system":
        content = joined(messages[0]["content"], messages[1]["content"], "\n\n")
        messages = [{"role": "system", "content": content}, *messages[2:]]
    return messages


def _in_response_tags(content: Content) -> Content:
    opened = joined("<tool_response>", content, "\n")
    return joined(opened, "</tool_response>", "\n")

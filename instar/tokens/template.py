"""A model's chat template, and what it takes to get any conversation through it.

Templates differ in what they can write. Each ability is found by trying it, and what a template lacks is
written as plain text in the tags that most open models use.
"""

import inspect
import json
import re
from typing import Any

from jinja2 import TemplateError

from instar_protocol.errors import InstarError

Messages = list[dict[str, Any]]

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
THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables that turn reasoning on and off
_HOW_TO_CALL = '\nTo call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'

PROBE_CALL = {"name": "probe_tool", "arguments": {"city": "Probeville"}}
PROBE_TOOLS = [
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
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00000", "type": "function", "function": PROBE_CALL}],
    },
    {"role": "tool", "content": "Second probe", "tool_call_id": "call00000", "name": "probe_tool"},
]


class Template:
    def __init__(self, tokenizer: Any, reply_fields: dict[str, Any] | None, arguments: dict[str, Any]) -> None:
        """`reply_fields` are those of the model's response template, if it has one."""
        self._tokenizer = tokenizer
        self._arguments = arguments
        self._source = str(tokenizer.chat_template)
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self._check(arguments)
        names = (name for name in reply_fields or () if name not in ("content", "tool_calls"))
        self._reasoning_key = next(names, "reasoning_content")
        self._takes_reasoning = reply_fields is not None or self.reads(self._reasoning_key)

        # Each probe runs with the answers before it in force, and supposes the best of those after it.
        self._takes_text = self._takes_system = self._lists_tools = True
        self.writes_calls = self._takes_argument_maps = self._writes_results = True
        self._takes_late_system = self._takes_two_users = self._writes_bare_results = True
        first, call, result = PROBE_TURNS
        rule, said = {"role": "system", "content": "Rule"}, {"role": "assistant", "content": "Said"}
        self._takes_text = self._shows("First probe", [first])
        self._takes_system = self._shows("Rule", [rule, first])
        self._takes_two_users = self._shows("First probe", [first, first])
        self._takes_late_system = self._shows("Rule", [rule | {"content": "A"}, first, said, rule, first], after="Said")
        self._lists_tools = self._shows("probe_tool", [first], PROBE_TOOLS)
        shown, as_python = (self._shows(text, [first, call], PROBE_TOOLS) for text in ("Probeville", "{'city'"))
        self._takes_argument_maps = shown and not as_python
        self.writes_calls = self._shows("Probeville", [first, call], PROBE_TOOLS)
        self._writes_results = self._shows("Second probe", PROBE_TURNS, PROBE_TOOLS)
        self._writes_bare_results = self._shows("Second probe", [first, said, result], PROBE_TOOLS)

    def reads(self, variable: str) -> bool:
        return re.search(rf"\b{re.escape(variable)}\b", self._source) is not None

    def can_stop_reasoning(self) -> bool:
        """False if it asks for reasoning, and no switch changes that."""
        on, off = (self.render(PROBE_TURNS[:1], **dict.fromkeys(THINKING_SWITCHES, x)) for x in (True, False))
        return on != off or not (self.reads("reasoning_effort") or on.rstrip().endswith("<think>"))

    def render(
        self, messages: Messages, tools: Messages | None = None, opened: bool = True, /, **arguments: Any
    ) -> str:
        """The conversation, and if `opened` the start of the assistant's next turn."""
        if not self._tokenizer.chat_template:
            raise InstarError("chat messages need a chat template, and this model's tokenizer has none")
        self._check(arguments)
        try:
            return self._tokenizer.apply_chat_template(
                self._fit(messages, tools),
                tools=tools if self._lists_tools else None,
                tokenize=False,
                add_generation_prompt=opened,
                **self._arguments | arguments,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InstarError(f"the model's chat template refuses these messages: {error}") from None

    def _check(self, arguments: dict[str, Any]) -> None:
        if taken := arguments.keys() & self._reserved:
            raise InstarError(f"{min(taken)} cannot be passed to the chat template")

    def _shows(self, text: str, messages: Messages, tools: Messages | None = None, after: str = "") -> bool:
        try:
            rendered = self.render(messages, tools)
            return text in rendered[rendered.find(after) :]
        except InstarError:
            return False

    def _fit(self, messages: Messages, tools: Messages | None) -> Messages:
        messages = [self._fit_message(message) for message in messages]
        while len(messages) > 1 and messages[0]["role"] == messages[1]["role"] == "system":
            content = joined(messages[0]["content"], messages[1]["content"], "\n\n")
            messages[:2] = [{"role": "system", "content": content}]
        if tools and not self._lists_tools:
            schemas = "\n".join(_json(tool.get("function", tool)) for tool in tools)
            listing = f"You can use these tools:\n{schemas}{'' if self.writes_calls else _HOW_TO_CALL}"
            rules = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
            messages.insert(0, {"role": "system", "content": joined(rules, listing, "\n\n")})

        fitted: Messages = []
        posing = False  # whether the last message only poses as the user's, so that another may join it
        called = False  # whether results would follow calls that the template wrote
        for message in messages:
            role, content = message["role"], message["content"]
            called = "tool_calls" in message or (called and role == "tool")
            fits = {
                "system": self._takes_late_system if fitted else self._takes_system,
                "tool": self._writes_results if called else self._writes_bare_results,
            }
            poses = not fits.get(role, True)
            if poses and role == "tool":
                content = joined(joined("<tool_response>", content, "\n"), "</tool_response>", "\n")
            if (
                (poses or (role == "user" and (posing or not self._takes_two_users)))
                and fitted
                and fitted[-1]["role"] == "user"
            ):
                fitted[-1] = {"role": "user", "content": joined(fitted[-1]["content"], content, "\n\n")}
            else:
                fitted.append({"role": "user", "content": content} if poses else message)
            posing = poses
        return fitted if self._takes_text else [m | {"content": as_parts(m["content"])} for m in fitted]

    def _fit_message(self, message: dict[str, Any]) -> dict[str, Any]:
        message = dict(message)
        content = message.get("content") or ""
        if isinstance(content, list) and all(part.get("type") == "text" for part in content):
            content = "\n".join(part["text"] for part in content)
        reasoning, calls = message.pop("reasoning_content", None), message.pop("tool_calls", None)
        calls = [*map(_with_argument_map, calls or ())]
        if reasoning and self._takes_reasoning:
            message[self._reasoning_key] = reasoning
        elif reasoning:
            content = joined(f"<think>{reasoning}</think>", content, "\n")
        if calls and not self.writes_calls:
            for call in calls:
                content = joined(content, f"<tool_call>{_json(call['function'])}</tool_call>", "\n")
        elif calls:
            message["tool_calls"] = calls if self._takes_argument_maps else list(map(with_json_arguments, calls))
        return message | {"content": content}


def with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else _json(arguments)
    return call | {"function": {"name": name, "arguments": text}}


def _with_argument_map(call: dict[str, Any]) -> dict[str, Any]:
    """Data sets hold calls in OpenAI's form, or as just a name and arguments."""
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {
        "id": call.get("id", "call00000"),
        "type": "function",
        "function": {"name": function["name"], "arguments": parsed},
    }


def as_parts(content: str | Messages) -> Messages:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(first: str | Messages, second: str | Messages, separator: str) -> str | Messages:
    """Two contents as one."""
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + separator + second
    return [*as_parts(first), *as_parts(separator), *as_parts(second)]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

"""The one form that every wire's requests are read into, and its answers written from."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec

from instar.sampling_params import SamplingParams
from instar.tokens.replies import Piece, Reply
from instar.tokens.template import Messages, joined
from instar_protocol.errors import InstarError

T = TypeVar("T")
Event = dict[str, Any] | str  # one server-sent event

POLICY, UNTRAINED, FROZEN = "instar-policy", "instar-untrained", "instar-frozen"

# Of the OpenAI wires. None has an effect on what is sampled.
OPENAI_HINTS = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",  # a wish about style, which only OpenAI's own models know
}


class ApiError(InstarError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


@dataclass
class Call:
    model: str
    messages: Messages  # as Transformers' templates take them; an image part holds its URL
    sampling: SamplingParams
    stream: bool = False
    tools: Messages = field(default_factory=list)
    strict: dict[str, Any] = field(default_factory=dict)  # the schemas that calls must fit, by tool
    parallel_calls: bool = True
    prefill: bool = False  # whether the reply goes on from a last message of the assistant's
    seed: int | None = None
    thinking: bool | None = None
    effort: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)

    def add_tool(self, name: str, description: str | None, parameters: Any, strict: bool | None) -> None:
        schema = parameters or {"type": "object", "properties": {}}
        function = {"name": name, "description": description or "", "parameters": schema}
        self.tools.append({"type": "function", "function": function})
        if strict:
            self.strict[name] = schema

    def add_assistant(self, content: str = "", reasoning: str = "", calls: Messages | None = None) -> None:
        """Joins the last message, if that is the assistant's too."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        last = self.messages[-1]
        self.messages[-1] = last | {
            "content": joined(last["content"], content, ""),
            "reasoning_content": last.get("reasoning_content", "") + reasoning,
            "tool_calls": [*last.get("tool_calls", ()), *(calls or ())],
        }

    def add_result(self, call_id: str, content: str | Messages) -> None:
        asked = (call for message in reversed(self.messages) for call in message.get("tool_calls", ()))
        name = next((call["function"]["name"] for call in asked if call["id"] == call_id), "tool")
        self.messages.append({"role": "tool", "content": content, "tool_call_id": call_id, "name": name})


@dataclass(frozen=True)
class Answer:
    id: str
    reply: Reply
    calls: Messages  # the reply's that the client gets, each with its id
    cut_off: bool  # by the limit on its tokens
    reply_tokens: int
    reasoning_tokens: int


class Wire(Protocol):
    """One request. Making it reads the request's body; its methods write the answer."""

    call: Call

    def begin(self, answer_id: str, prompt_tokens: int) -> list[Event]: ...

    def more(self, piece: Piece) -> list[Event]: ...

    def end(self, answer: Answer) -> list[Event]: ...

    def whole(self, answer: Answer) -> dict[str, Any]: ...

    def broke_off(self, error: ApiError) -> Event: ...


def read(body: Any, kind: type[T], ignored: Collection[str], neutral: Mapping[str, Collection[Any]]) -> T:
    """The fields of `kind` are honoured. Any other must be ignored, null, or at a neutral value."""
    if not isinstance(body, dict):
        raise ApiError("the request must be a JSON object")
    body = {name: value for name, value in body.items() if value is not None}
    for name in body.keys() - {*kind.__struct_fields__, *ignored}:  # type: ignore[attr-defined]
        require(name, body[name], neutral.get(name, ()))
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).replace("`", "").partition(" - at $.")
        raise ApiError(f"{place}: {problem}" if place else problem, place or None) from None


def require(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value is not None and value not in allowed:
        only = f", except as {' or '.join(map(json.dumps, allowed))}" if allowed else ""
        raise ApiError(f"Instar does not support the parameter {name}{only}", name, code="unsupported_parameter")


def tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    try:
        parsed = msgspec.json.decode(arguments or "{}", type=dict) if isinstance(arguments, str) else arguments
    except (msgspec.DecodeError, RecursionError):
        raise ApiError(f"the arguments of the call to {name} must be a JSON object", "arguments") from None
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image", "image": url}


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

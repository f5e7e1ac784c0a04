"""OpenAI's Chat Completions API: POST /v1/chat/completions."""

import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from instar.agents.chat.calls import Answer, ApiError, Call, Event
from instar.agents.chat.common_fields import ANY_OBJECT, REFUSED_FIELDS, CommonFields
from instar.agents.chat.openai_common import (
    OPENAI_HINTS,
    ObjectFormat,
    TextFormat,
    TopLogprobs,
    openai_error,
    openai_logprobs,
)
from instar.agents.chat.request_fields import Unread, read_request, read_tool_call
from instar.tokens.messages import Content, image_part, text_part, with_json_arguments
from instar.tokens.replies import Piece

MAX_CHOICES = 128

_UNREAD = Unread(
    hints={*OPENAI_HINTS, "cache_control", "prediction"},
    refused_fields=REFUSED_FIELDS
    | {
        "audio": [],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "messages.audio": [],
        "messages.function_call": [],
        "modalities": [["text"]],
    },
    refused_types={"audio_url", "file", "input_audio", "video_url"},
)


# The request's schema.


class _Url(Struct):
    url: str


class _Text(Struct, tag="text"):
    text: str


class _Image(Struct, tag="image_url"):
    image_url: _Url | str


class _Arguments(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(Struct):
    function: _Arguments
    id: str = ""


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text | _Image] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct, tag="function"):
    function: _Function


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _AllowedTools


class _JsonSchema(Struct):
    schema: dict[str, Any]
    name: str = ""
    strict: bool = False  # the answer fits the schema either way


class _SchemaFormat(Struct, tag="json_schema"):
    json_schema: _JsonSchema


class _Request(CommonFields, Struct):
    messages: list[_Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    response_format: TextFormat | ObjectFormat | _SchemaFormat | None = None
    stream_options: dict[str, Any] = {}
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool | _AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None


class CompletionsAdapter:
    """The `ApiAdapter` for Chat Completions."""

    def __init__(self, body: Any) -> None:
        request = read_request(body, _Request, _UNREAD)
        self.call = _to_call(request)
        self._streams_usage = bool(request.stream_options.get("include_usage"))
        self._header: dict[str, Any] = {}  # the fields that the response and all chunks share

    def begin(self, answer_id: str, prompt_tokens: int) -> list[Event]:
        """Starts the answer, and returns for each choice the chunk that names the role."""
        self._header = {"id": f"chatcmpl-{answer_id}", "created": int(time.time()), "model": self.call.model}
        return [self._chunk(choice, {"role": "assistant", "content": ""}) for choice in range(self.call.replies)]

    def piece_events(self, piece: Piece, choice: int) -> list[Event]:
        """Returns a chunk of text or reasoning."""
        key = "content" if piece.kind == "text" else "reasoning_content"
        return [self._chunk(choice, {key: piece.text})]

    def keep_alive_event(self) -> Event:
        """Returns a chunk with an empty delta."""
        return self._chunk(0, {})

    def end_events(self, answers: list[Answer]) -> list[Event]:
        """Returns a chunk for each tool call, one that ends each choice, and the usage if the client wants it."""
        events: list[Event] = []
        for choice, answer in enumerate(answers):
            for index, call in enumerate(answer.calls):
                events.append(self._chunk(choice, {"tool_calls": [{"index": index, **with_json_arguments(call)}]}))
            events.append(self._chunk(choice, {}, **_ending(answer)))
        if self._streams_usage:
            events.append(self._chunk(0, {}) | {"choices": [], "usage": _usage(answers)})
        events.append("[DONE]")
        return events

    def error_event(self, error: ApiError) -> Event:
        """Returns the error's body, which the SDK raises when it meets it in a stream."""
        return openai_error(error)

    def response_body(self, answers: list[Answer]) -> dict[str, Any]:
        """Returns the answer as a `chat.completion` object."""
        choices = [{"index": index, "message": _message(each), **_ending(each)} for index, each in enumerate(answers)]
        return self._header | {"object": "chat.completion", "choices": choices, "usage": _usage(answers)}

    def _chunk(self, choice: int, delta: dict[str, Any], **ending: Any) -> dict[str, Any]:
        fields = {"index": choice, "delta": delta, "finish_reason": None} | ending
        return self._header | {"object": "chat.completion.chunk", "choices": [fields]}


def _to_call(request: _Request) -> Call:
    max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    call = request.new_call(max_tokens, request.stop)
    call.effort = request.reasoning_effort
    call.replies = request.n
    call.logprobs = request.logprobs or request.top_logprobs > 0
    call.top_logprobs = request.top_logprobs
    match request.response_format:
        case ObjectFormat():
            call.constrain("response_format", json_schema=ANY_OBJECT)
        case _SchemaFormat(given):
            call.constrain("response_format", json_schema=given.schema)
    _add_tools(call, request)
    for message in request.messages:
        _add_message(call, message)
    return call


def _add_tools(call: Call, request: _Request) -> None:
    for tool in request.tools:
        function = tool.function
        call.add_tool(function.name, function.description, function.parameters, function.strict)
    match request.tool_choice:
        case _Tool(named):
            call.choose_tools("required", [named.name])
        case _AllowedChoice(allowed):
            call.choose_tools(allowed.mode, [tool.function.name for tool in allowed.tools])
        case str(mode):
            call.choose_tools(mode)
    call.parallel_calls = request.parallel_tool_calls


def _add_message(call: Call, message: _Message) -> None:
    content = _to_content(message.content or "")
    if message.role == "tool":
        call.add_result(message.tool_call_id or "", content)
    elif message.role == "assistant":
        reasoning = message.reasoning_content or message.reasoning or ""
        given_calls = message.tool_calls or ()
        tool_calls = [read_tool_call(each.id, each.function.name, each.function.arguments) for each in given_calls]
        call.add_message("assistant", content)
        call.extend_assistant(reasoning=reasoning, calls=tool_calls)
    elif message.role == "user":
        call.add_message("user", content)
    else:  # "developer" is another name for "system"
        call.add_message("system", content)
    if message.name:
        call.messages[-1]["name"] = message.name


def _to_content(content: str | list[_Text | _Image]) -> Content:
    if isinstance(content, str):
        return content
    return [_to_part(part) for part in content]


def _to_part(part: _Text | _Image) -> dict[str, Any]:
    if isinstance(part, _Text):
        return text_part(part.text)
    if isinstance(part.image_url, str):
        return image_part(part.image_url)
    return image_part(part.image_url.url)


def _message(answer: Answer) -> dict[str, Any]:
    text = answer.reply.text()
    reasoning = answer.reply.text("reasoning")
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if answer.calls:
        message["content"] = text or None
        message["tool_calls"] = [with_json_arguments(call) for call in answer.calls]
    return message


def _ending(answer: Answer) -> dict[str, Any]:
    """Returns the fields of a choice that a stream gives in its last chunk."""
    fields: dict[str, Any] = {"finish_reason": _finish_reason(answer)}
    if answer.logprobs:
        fields["logprobs"] = {"content": openai_logprobs(answer.logprobs), "refusal": None}
    return fields


def _finish_reason(answer: Answer) -> str:
    if answer.cut_off:
        return "length"
    if answer.calls:
        return "tool_calls"
    return "stop"


def _usage(answers: list[Answer]) -> dict[str, Any]:
    prompt_tokens = answers[0].prompt_tokens
    reply_tokens = sum(answer.reply_tokens for answer in answers)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": reply_tokens,
        "total_tokens": prompt_tokens + reply_tokens,
        "completion_tokens_details": {"reasoning_tokens": sum(answer.reasoning_tokens for answer in answers)},
    }

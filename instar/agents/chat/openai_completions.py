"""OpenAI's Chat Completions API: POST /v1/chat/completions."""

import time
from typing import Any, Literal

from msgspec import Struct

from instar.agents.chat.calls import Answer, ApiError, Call, Event
from instar.agents.chat.openai_common import OPENAI_HINTS, TOOL_CHOICES, openai_error
from instar.agents.chat.request_fields import read_request, read_tool_call, require_one_of
from instar.sampling_params import SamplingParams
from instar.tokens.messages import Content, image_part, text_part, with_json_arguments
from instar.tokens.replies import Piece

# Parameters that Instar does not have, and the values at which they change nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "top_k": [0, -1],
    "min_p": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}
_IGNORED = {*OPENAI_HINTS, "prediction"}


# The request's schema. A field of the type None is refused unless it is null.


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
    function_call: None = None
    audio: None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


class _Request(Struct):
    messages: list[_Message]
    model: str = ""
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}
    tools: list[_Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class CompletionsAdapter:
    """The `ApiAdapter` for Chat Completions."""

    def __init__(self, body: Any) -> None:
        request = read_request(body, _Request, _IGNORED, _NEUTRAL)
        self.call = _to_call(request)
        self._streams_usage = bool(request.stream_options.get("include_usage"))
        self._header: dict[str, Any] = {}  # the fields that the response and all chunks share

    def begin(self, answer_id: str, prompt_tokens: int) -> list[Event]:
        """Starts the answer, and returns the chunk that names the role."""
        self._header = {"id": f"chatcmpl-{answer_id}", "created": int(time.time()), "model": self.call.model}
        return [self._chunk({"role": "assistant", "content": ""})]

    def piece_events(self, piece: Piece) -> list[Event]:
        """Returns a chunk of text or reasoning."""
        key = "content" if piece.kind == "text" else "reasoning_content"
        return [self._chunk({key: piece.text})]

    def keep_alive_event(self) -> Event:
        """Returns a chunk with an empty delta."""
        return self._chunk({})

    def end_events(self, answer: Answer) -> list[Event]:
        """Returns a chunk for each tool call, one with the finish reason, and the usage if the client wants it."""
        events: list[Event] = []
        for index, call in enumerate(answer.calls):
            events.append(self._chunk({"tool_calls": [{"index": index, **with_json_arguments(call)}]}))
        events.append(self._chunk({}, _finish_reason(answer)))
        if self._streams_usage:
            events.append(self._chunk({}) | {"choices": [], "usage": _usage(answer)})
        events.append("[DONE]")
        return events

    def error_event(self, error: ApiError) -> Event:
        """Returns the error's body, which the SDK raises when it meets it in a stream."""
        return openai_error(error)

    def response_body(self, answer: Answer) -> dict[str, Any]:
        """Returns the answer as a `chat.completion` object."""
        text = answer.reply.text()
        reasoning = answer.reply.text("reasoning")
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if reasoning:
            message["reasoning_content"] = reasoning
        if answer.calls:
            message["content"] = text or None
            message["tool_calls"] = [with_json_arguments(call) for call in answer.calls]
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
        return self._header | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._header | {"object": "chat.completion.chunk", "choices": [choice]}


def _to_call(request: _Request) -> Call:
    require_one_of("tool_choice", request.tool_choice, TOOL_CHOICES)
    max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    call = Call(
        model=request.model,
        sampling=SamplingParams(max_tokens, request.temperature, request.top_p, request.stop),
        stream=request.stream,
        parallel_calls=request.parallel_tool_calls,
        seed=request.seed,
        effort=request.reasoning_effort,
        template_args=request.chat_template_kwargs,
    )
    if request.tool_choice == "auto":
        for tool in request.tools:
            function = tool.function
            call.add_tool(function.name, function.description, function.parameters, function.strict)
    for message in request.messages:
        _add_message(call, message)
    return call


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


def _finish_reason(answer: Answer) -> str:
    if answer.cut_off:
        return "length"
    if answer.calls:
        return "tool_calls"
    return "stop"


def _usage(answer: Answer) -> dict[str, Any]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.reply_tokens,
        "total_tokens": answer.prompt_tokens + answer.reply_tokens,
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }

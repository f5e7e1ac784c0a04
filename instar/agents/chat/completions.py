"""The wire of OpenAI's Chat Completions."""

import time
from typing import Any, Literal

from msgspec import Struct

from instar.agents.chat import calls
from instar.agents.chat.calls import Answer, ApiError, Call, Event
from instar.sampling_params import SamplingParams
from instar.tokens.replies import Piece
from instar.tokens.template import with_json_arguments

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


class Completions:
    def __init__(self, body: Any) -> None:
        request = calls.read(body, _Request, {*calls.OPENAI_HINTS, "prediction"}, _NEUTRAL)
        calls.require("tool_choice", request.tool_choice, ["auto", "none"])
        limit = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
        self.call = call = Call(
            request.model,
            [],
            SamplingParams(limit, request.temperature, request.top_p, request.stop),
            request.stream,
            parallel_calls=request.parallel_tool_calls,
            seed=request.seed,
            effort=request.reasoning_effort,
            template_args=request.chat_template_kwargs,
        )
        for tool in request.tools if request.tool_choice == "auto" else ():
            call.add_tool(tool.function.name, tool.function.description, tool.function.parameters, tool.function.strict)
        for message in request.messages:
            self._add(message)
        self._streams_usage = bool(request.stream_options.get("include_usage"))

    def _add(self, message: _Message) -> None:
        given = message.content or ""
        content = given if isinstance(given, str) else [*map(_part, given)]
        if message.role == "tool":
            self.call.add_result(message.tool_call_id or "", content)
        elif message.role == "assistant":
            self.call.messages.append({"role": "assistant", "content": content})
            asked = [calls.tool_call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
            self.call.add_assistant("", message.reasoning_content or message.reasoning or "", asked)
        else:
            self.call.messages.append({"role": "user" if message.role == "user" else "system", "content": content})
        if message.name:
            self.call.messages[-1]["name"] = message.name

    def begin(self, answer_id: str, prompt_tokens: int) -> list[Event]:
        self._head = {"id": f"chatcmpl-{answer_id}", "created": int(time.time()), "model": self.call.model}
        self._prompt_tokens = prompt_tokens
        return [self._chunk({"role": "assistant", "content": ""})]

    def more(self, piece: Piece) -> list[Event]:
        return [self._chunk({"content" if piece.kind == "text" else "reasoning_content": piece.text})]

    def end(self, answer: Answer) -> list[Event]:
        events: list[Event] = [
            self._chunk({"tool_calls": [{"index": index, **with_json_arguments(call)}]})
            for index, call in enumerate(answer.calls)
        ]
        events.append(self._chunk({}, _finish_reason(answer)))
        if self._streams_usage:
            events.append(self._chunk({}) | {"choices": [], "usage": self._usage(answer)})
        return [*events, "[DONE]"]

    def whole(self, answer: Answer) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": answer.reply.text()}
        if reasoning := answer.reply.text("reasoning"):
            message["reasoning_content"] = reasoning
        if answer.calls:
            message |= {"content": message["content"] or None, "tool_calls": [*map(with_json_arguments, answer.calls)]}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage(answer)}

    def broke_off(self, error: ApiError) -> Event:
        return calls.openai_error(error)

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _usage(self, answer: Answer) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": answer.reply_tokens,
            "total_tokens": self._prompt_tokens + answer.reply_tokens,
            "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        }


def _part(part: _Text | _Image) -> dict[str, Any]:
    if isinstance(part, _Text):
        return calls.text_part(part.text)
    return calls.image_part(part.image_url if isinstance(part.image_url, str) else part.image_url.url)


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.cut_off else "tool_calls" if answer.calls else "stop"

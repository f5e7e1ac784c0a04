"""The wire of Anthropic's Messages."""

from typing import Any, Literal

from msgspec import Struct

from instar.agents.chat import calls
from instar.agents.chat.calls import Answer, ApiError, Call, Event
from instar.sampling_params import SamplingParams
from instar.tokens.replies import Piece
from instar.tokens.template import Messages, joined, with_json_arguments

_HINTS = {
    "cache_control",
    "diagnostics",
    "inference_geo",
    "metadata",
    "service_tier",
    "speed",
    "user_profile_id",
    "workspace_id",
}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty


class _Text(Struct, tag="text"):
    text: str


class _Base64(Struct, tag="base64"):
    data: str


class _Url(Struct, tag="url"):
    url: str


class _Image(Struct, tag="image"):
    source: _Base64 | _Url


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image] | None = None
    is_error: bool | None = None


class _User(Struct, tag_field="role", tag="user"):
    content: str | list[_Text | _Image | _ToolResult]


class _Assistant(Struct, tag_field="role", tag="assistant"):
    content: str | list[_Text | _Thinking | _ToolUse]


class _System(Struct, tag_field="role", tag="system"):
    content: str | list[_Text]


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None
    input_examples: None = None
    defer_loading: Literal[False] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _OutputConfig(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: None = None


class _Request(Struct):
    messages: list[_User | _Assistant | _System]
    model: str = ""
    system: str | list[_Text] = ""
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: list[_Tool] = []
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] = {}


class AnthropicMessages:
    def __init__(self, body: Any) -> None:
        request = calls.read(body, _Request, _HINTS, {"top_k": [0]})
        choice, thinking = request.tool_choice or _ToolChoice(), request.thinking
        # The one way to keep the thinking within its budget is to keep the whole reply within it.
        limits = [n for n in (request.max_tokens, thinking and thinking.budget_tokens) if isinstance(n, int)]
        self.call = call = Call(
            request.model,
            [{"role": "system", "content": _content(request.system)}] if request.system else [],
            SamplingParams(min(limits, default=None), request.temperature, request.top_p, request.stop_sequences),
            request.stream,
            parallel_calls=not choice.disable_parallel_tool_use,
            prefill=True,
            thinking=thinking.type != "disabled" if thinking else None,
            effort=request.output_config.effort if request.output_config else None,
            template_args=request.chat_template_kwargs,
        )
        for tool in request.tools if choice.type == "auto" else ():
            call.add_tool(tool.name, tool.description, tool.input_schema, tool.strict)
        for message in request.messages:
            self._add(message)
        self._open: Piece | None = None

    def _add(self, message: _User | _Assistant | _System) -> None:
        call, blocks = (self.call, [_Text(message.content)] if isinstance(message.content, str) else message.content)
        if isinstance(message, _Assistant):
            call.add_assistant(
                "".join(block.text for block in blocks if isinstance(block, _Text)),
                "".join(block.thinking for block in blocks if isinstance(block, _Thinking)),
                [calls.tool_call(b.id, b.name, b.input) for b in blocks if isinstance(b, _ToolUse)],
            )
            return
        for result in (block for block in blocks if isinstance(block, _ToolResult)):
            content = _content(result.content or "")
            call.add_result(result.tool_use_id, joined("Error:", content, " ") if result.is_error else content)
        if rest := [block for block in blocks if isinstance(block, _Text | _Image)]:
            role = "user" if isinstance(message, _User) else "system"
            before = call.messages.pop()["content"] if call.messages and call.messages[-1]["role"] == role else []
            call.messages.append({"role": role, "content": [*before, *_content(rest)]})

    def begin(self, answer_id: str, prompt_tokens: int) -> list[Event]:
        self._head = {"id": f"msg_{answer_id}", "type": "message", "role": "assistant", "model": self.call.model}
        self._prompt_tokens = prompt_tokens
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0)}
        return [{"type": "message_start", "message": self._head | empty}]

    def more(self, piece: Piece) -> list[Event]:
        events: list[Event] = []
        if self._open is None or self._open.index != piece.index:
            events += self._close_piece()
            events.append(_block_event("start", piece.index, content_block=_block(Piece(0, piece.kind, ""))))
            self._open = piece
        name = "text" if piece.kind == "text" else "thinking"
        return [*events, _block_event("delta", piece.index, delta={"type": f"{name}_delta", name: piece.text})]

    def end(self, answer: Answer) -> list[Event]:
        events, message = self._close_piece(), self.whole(answer)
        for index, call in enumerate(answer.calls, len(answer.reply.pieces)):
            arguments = with_json_arguments(call)["function"]["arguments"]
            events += [
                _block_event("start", index, content_block=message["content"][index] | {"input": {}}),
                _block_event("delta", index, delta={"type": "input_json_delta", "partial_json": arguments}),
                _block_event("stop", index),
            ]
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        return [*events, {"type": "message_delta", "delta": delta, "usage": message["usage"]}, {"type": "message_stop"}]

    def whole(self, answer: Answer) -> dict[str, Any]:
        uses = [
            {"type": "tool_use", "id": c["id"], "name": c["function"]["name"], "input": c["function"]["arguments"]}
            for c in answer.calls
        ]
        stop = None if uses else answer.reply.stop_string
        reason = "max_tokens" if answer.cut_off else "tool_use" if uses else "stop_sequence" if stop else "end_turn"
        return self._head | {
            "content": [*map(_block, answer.reply.pieces), *uses],
            "stop_reason": reason,
            "stop_sequence": stop,
            "usage": self._usage(answer.reply_tokens),
        }

    def broke_off(self, error: ApiError) -> Event:
        return anthropic_error(error)

    def _close_piece(self) -> list[Event]:
        if self._open is None:
            return []
        signing = _block_event("delta", self._open.index, delta={"type": "signature_delta", "signature": _SIGNATURE})
        return [*[signing] * (self._open.kind == "reasoning"), _block_event("stop", self._open.index)]

    def _usage(self, reply_tokens: int) -> dict[str, int]:
        return {"input_tokens": self._prompt_tokens, "output_tokens": reply_tokens}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _content(blocks: str | list[_Text] | list[_Text | _Image]) -> Messages:
    def part(block: _Text | _Image) -> dict[str, Any]:
        if isinstance(block, _Text):
            return calls.text_part(block.text)
        source = block.source
        return calls.image_part(source.url if isinstance(source, _Url) else f"data:;base64,{source.data}")

    return [*map(part, [_Text(blocks)] if isinstance(blocks, str) else blocks)]


def _block(piece: Piece) -> dict[str, Any]:
    if piece.kind == "text":
        return {"type": "text", "text": piece.text}
    return {"type": "thinking", "thinking": piece.text, "signature": _SIGNATURE if piece.text else ""}


def _block_event(stage: str, index: int, **fields: Any) -> Event:
    return {"type": f"content_block_{stage}", "index": index, **fields}

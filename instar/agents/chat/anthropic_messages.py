"""Anthropic's Messages API: POST /v1/messages."""

from typing import Any, Literal

from msgspec import Struct

from instar.agents.chat.calls import Answer, ApiError, Call, Event
from instar.agents.chat.common_fields import REFUSED_FIELDS, CommonFields
from instar.agents.chat.notices import warn_left_out
from instar.agents.chat.request_fields import Unread, read_request
from instar.tokens.messages import Content, Parts, image_part, joined, text_part, to_json, tool_call
from instar.tokens.replies import Piece, PieceKind

# Parameters that have no effect on what is sampled.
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
_UNREAD = Unread(
    hints=_HINTS,
    refused_fields=REFUSED_FIELDS | {"compaction": [], "thread": [{"type": "create"}]},
    refused_types={"compaction", "container_upload", "document", "search_result"},
)
_TOOL_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty


# The request's schema.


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
    name: str = ""
    input_schema: dict[str, Any] | None = None
    type: str = "custom"  # any other is a tool whose schema only Anthropic's own models know
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Struct):
    type: str
    budget_tokens: int | None = None


class _Format(Struct, tag="json_schema"):
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Request(CommonFields, Struct):
    messages: list[_User | _Assistant | _System]
    system: str | list[_Text] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] = []
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the older place of output_config.format


class MessagesAdapter:
    """The `ApiAdapter` for Messages. Each piece of the reply is a content block, and each tool call another."""

    def __init__(self, body: Any) -> None:
        self.call = _to_call(read_request(body, _Request, _UNREAD))
        self._header: dict[str, Any] = {}  # the message's fields that are known from the start
        self._open_piece: Piece | None = None  # the start of the block that is streaming

    def begin(self, answer_id: str, prompt_tokens: int) -> list[Event]:
        """Starts the answer, and returns the event with its empty message."""
        self._header = {"id": f"msg_{answer_id}", "type": "message", "role": "assistant", "model": self.call.model}
        message: dict[str, Any] = self._header | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": 0},
        }
        return [{"type": "message_start", "message": message}]

    def piece_events(self, piece: Piece, choice: int) -> list[Event]:
        """Returns a delta for the piece, after the events that move on to its block if that is new."""
        events: list[Event] = []
        if self._open_piece is None or self._open_piece.index != piece.index:
            events += self._close_block()
            events.append(_block_event("start", piece.index, content_block=_text_block(piece.kind, "")))
            self._open_piece = piece
        key = "text" if piece.kind == "text" else "thinking"
        events.append(_block_event("delta", piece.index, delta={"type": f"{key}_delta", key: piece.text}))
        return events

    def keep_alive_event(self) -> Event:
        """Returns the API's ping."""
        return {"type": "ping"}

    def end_events(self, answers: list[Answer]) -> list[Event]:
        """Returns the events that close the open block, give each tool call a block, and end the message."""
        [answer] = answers
        events = self._close_block()
        for index, call in enumerate(answer.calls, start=len(answer.reply.pieces)):
            block = _tool_use_block(call)
            arguments = to_json(block["input"])
            events += [
                _block_event("start", index, content_block=block | {"input": {}}),
                _block_event("delta", index, delta={"type": "input_json_delta", "partial_json": arguments}),
                _block_event("stop", index),
            ]
        events.append({"type": "message_delta", "delta": _stop_fields(answer), "usage": _usage(answer)})
        events.append({"type": "message_stop"})
        return events

    def error_event(self, error: ApiError) -> Event:
        """Returns the error's body, which is also an event of the type "error"."""
        return anthropic_error(error)

    def response_body(self, answers: list[Answer]) -> dict[str, Any]:
        """Returns the answer as a `message` object."""
        [answer] = answers
        blocks = [_text_block(piece.kind, piece.text) for piece in answer.reply.pieces]
        blocks += [_tool_use_block(call) for call in answer.calls]
        return {**self._header, "content": blocks, **_stop_fields(answer), "usage": _usage(answer)}

    def _close_block(self) -> list[Event]:
        piece = self._open_piece
        if piece is None:
            return []
        events = []
        if piece.kind == "reasoning":
            signing = {"type": "signature_delta", "signature": _SIGNATURE}
            events.append(_block_event("delta", piece.index, delta=signing))
        events.append(_block_event("stop", piece.index))
        return events


def anthropic_error(error: ApiError) -> dict[str, Any]:
    """Returns an error's JSON body in Anthropic's form."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _to_call(request: _Request) -> Call:
    call = request.new_call(_max_tokens(request), request.stop_sequences)
    call.prefill = True
    if request.thinking:
        call.thinking = request.thinking.type != "disabled"
    output = request.output_config or _OutputConfig()
    call.effort = output.effort
    if output.format:
        call.constrain("output_config.format", json_schema=output.format.schema)
    if request.output_format:
        call.constrain("output_format", json_schema=request.output_format.schema)
    _add_tools(call, request.tools, request.tool_choice or _ToolChoice())

    if request.system:
        call.add_message("system", _to_parts(request.system))
    for message in request.messages:
        if isinstance(message, _Assistant):
            _add_assistant_message(call, message)
        else:
            _add_input_message(call, message)
    return call


def _add_tools(call: Call, tools: list[_Tool], choice: _ToolChoice) -> None:
    for tool in tools:
        if tool.type != "custom":
            warn_left_out("tools", tool.type)
        elif not tool.name:
            raise ApiError("tools: each tool needs a name", "tools")
        else:
            call.add_tool(tool.name, tool.description, tool.input_schema, tool.strict)
    call.choose_tools(_TOOL_MODES[choice.type], [choice.name] if choice.type == "tool" else None)
    call.parallel_calls = not choice.disable_parallel_tool_use


def _max_tokens(request: _Request) -> int | None:
    """The one way to keep the thinking within its budget is to keep the whole reply within that budget."""
    budget = request.thinking.budget_tokens if request.thinking else None
    limits = [limit for limit in (request.max_tokens, budget) if limit is not None]
    return min(limits, default=None)


def _add_assistant_message(call: Call, message: _Assistant) -> None:
    blocks = _as_blocks(message.content)
    call.extend_assistant(
        content="".join(block.text for block in blocks if isinstance(block, _Text)),
        reasoning="".join(block.thinking for block in blocks if isinstance(block, _Thinking)),
        calls=[tool_call(block.id, block.name, block.input) for block in blocks if isinstance(block, _ToolUse)],
    )


def _add_input_message(call: Call, message: _User | _System) -> None:
    """Adds a message for each tool result, and then the other blocks. Messages of one role in a row become one."""
    other_blocks = []
    for block in _as_blocks(message.content):
        if isinstance(block, _ToolResult):
            content: Content = _to_parts(block.content or "")
            if block.is_error:
                content = joined("Error:", content, " ")
            call.add_result(block.tool_use_id, content)
        else:
            other_blocks.append(block)
    if not other_blocks:
        return
    role = "user" if isinstance(message, _User) else "system"
    if call.ends_with(role):
        call.messages[-1]["content"] += _to_parts(other_blocks)
    else:
        call.add_message(role, _to_parts(other_blocks))


def _as_blocks(content: str | list[Any]) -> list[Any]:
    if isinstance(content, str):
        return [_Text(content)]
    return content


def _to_parts(content: str | list[_Text] | list[_Text | _Image]) -> Parts:
    return [_to_part(block) for block in _as_blocks(content)]


def _to_part(block: _Text | _Image) -> dict[str, Any]:
    if isinstance(block, _Text):
        return text_part(block.text)
    if isinstance(block.source, _Url):
        return image_part(block.source.url)
    return image_part(f"data:;base64,{block.source.data}")


def _text_block(kind: PieceKind, text: str) -> dict[str, Any]:
    if kind == "text":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}


def _tool_use_block(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}


def _block_event(stage: str, index: int, **fields: Any) -> Event:
    return {"type": f"content_block_{stage}", "index": index, **fields}


def _stop_fields(answer: Answer) -> dict[str, Any]:
    stop_sequence = None if answer.calls else answer.reply.stop_string
    if answer.cut_off:
        reason = "max_tokens"
    elif answer.calls:
        reason = "tool_use"
    elif stop_sequence:
        reason = "stop_sequence"
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": stop_sequence}


def _usage(answer: Answer) -> dict[str, int]:
    return {"input_tokens": answer.prompt_tokens, "output_tokens": answer.reply_tokens}

"""OpenAI's Responses API: POST /v1/responses."""

import itertools
import time
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct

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
from instar.agents.chat.request_fields import Unread, read_request
from instar.agents.chat.responses_tools import CustomCall, FunctionCall, OfferedTools, Tool, ToolChoice, read_call_item
from instar.tokens.messages import Content, image_part, text_part
from instar.tokens.replies import Piece

_UNREAD = Unread(
    hints={*OPENAI_HINTS, "client_metadata", "generate_summary", "stream_options", "summary"},
    refused_fields=REFUSED_FIELDS | {"background": [False], "conversation": [], "prompt": []},
    refused_types={"compaction", "compaction_trigger", "input_audio", "input_file", "item_reference"},
)
_LOGPROBS = "message.output_text.logprobs"  # in `include`, where nothing else has an effect
_CALL_CONTENTS = {"function_call": "arguments", "custom_tool_call": "input"}  # the field that streams, by type of item


# The request's schema.


class _Text(Struct, tag="input_text"):
    text: str


class _OutputText(_Text, tag="output_text"):
    pass


class _Image(Struct, tag="input_image"):
    image_url: str


_Content = str | list[_Text | _OutputText | _Image]


class _Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Thought(Struct):
    text: str


class _Reasoning(Struct, tag="reasoning"):
    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None


class _FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: _Content


class _CustomOutput(_FunctionOutput, tag="custom_tool_call_output"):
    pass


class _MoreTools(Struct, tag="additional_tools"):
    tools: list[Tool]


_Item = _Message | _Reasoning | FunctionCall | CustomCall | _FunctionOutput | _CustomOutput | _MoreTools


class _SchemaFormat(Struct, tag="json_schema"):
    schema: dict[str, Any]
    name: str = ""
    strict: bool = False  # the answer fits the schema either way


class _TextConfig(Struct):
    format: TextFormat | ObjectFormat | _SchemaFormat | None = None


class _ReasoningConfig(Struct):
    effort: str | None = None


class _Request(CommonFields, Struct):
    input: list[_Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    stop: str | list[str] | None = None  # not OpenAI's, which has no stop sequences in this API
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningConfig | None = None
    text: _TextConfig | None = None
    include: list[str] = []
    top_logprobs: TopLogprobs = 0


@dataclass(frozen=True)
class _StoredResponse:
    """What a later request takes over when it names this response as its `previous_response_id`."""

    previous_id: str | None
    items: list[_Item]  # this response's own input, and then its output


StoredResponses = dict[str, _StoredResponse]  # an episode's, by id


class ResponsesAdapter:
    """The `ApiAdapter` for Responses. Each piece of the reply is an output item, and each tool call another."""

    def __init__(self, body: Any, stored: StoredResponses) -> None:
        self._request = read_request(_with_typed_input(body), _Request, _UNREAD)
        items = _earlier_items(self._request.previous_response_id, stored) + self._request.input
        more_tools = [tool for item in items if isinstance(item, _MoreTools) for tool in item.tools]
        self._tools = OfferedTools(self._request.tools + more_tools)
        self.call = _to_call(self._request, items, self._tools)
        self._stored = stored
        self._answer_id = ""
        self._header: dict[str, Any] = {}  # the response as it stands at the start
        self._sequence_numbers = itertools.count()
        self._open_piece: Piece | None = None  # all text so far of the item that is streaming
        self._logprobs: dict[int, list[dict[str, Any]]] = {}  # by the index of the item that carries them

    def begin(self, answer_id: str, prompt_tokens: int) -> list[Event]:
        """Starts the answer, and returns the two events with its empty response."""
        request = self._request
        self._answer_id = answer_id
        self._header = {
            "id": f"resp_{answer_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "model": request.model,
            "instructions": request.instructions,
            "previous_response_id": request.previous_response_id,
            "max_output_tokens": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "tools": request.tools,
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        return [self._event("created", response=self._header), self._event("in_progress", response=self._header)]

    def piece_events(self, piece: Piece, choice: int) -> list[Event]:
        """Returns a delta for the piece, after the events that move on to its item if that is new."""
        events = []
        text = piece.text
        if self._open_piece is not None and self._open_piece.index == piece.index:
            text = self._open_piece.text + piece.text
        else:
            events += self._close_item()
            events += self._open_item(piece)
        self._open_piece = Piece(piece.index, piece.kind, text)
        events.append(self._text_event(piece, "delta", delta=piece.text))
        return events

    def keep_alive_event(self) -> Event:
        """Returns the event that says that the response is in progress."""
        return self._event("in_progress", response=self._header)

    def end_events(self, answers: list[Answer]) -> list[Event]:
        """Returns the events that close the open item, give each tool call an item, and hold the whole response."""
        response = self.response_body(answers)
        events = self._close_item()
        for index, item in enumerate(response["output"]):
            if item["type"] in _CALL_CONTENTS:
                events += self._call_events(index, item)
        events.append(self._event(response["status"], response=response))
        return events

    def error_event(self, error: ApiError) -> Event:
        """Returns an event of the type "error"."""
        number = next(self._sequence_numbers)
        return {"type": "error", "sequence_number": number, "message": str(error), **openai_error(error)}

    def response_body(self, answers: list[Answer]) -> dict[str, Any]:
        """Returns the answer as a `response` object, and stores it for later requests."""
        [answer] = answers
        if answer.logprobs:  # those of the whole reply go with its last text
            last_text = max((piece.index for piece in answer.reply.pieces if piece.kind == "text"), default=0)
            self._logprobs[last_text] = openai_logprobs(answer.logprobs)
        output = [self._text_item(piece) for piece in answer.reply.pieces]
        output += [self._tools.output_item(call) for call in answer.calls]
        if not output:  # even an empty reply is a turn, which the client must be able to send back
            output.append(self._text_item(Piece(0, "text", "")))

        items = self._request.input + msgspec.convert(output, list[_Item])
        self._stored[self._header["id"]] = _StoredResponse(self._request.previous_response_id, items)
        return self._header | {
            "status": "incomplete" if answer.cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_off else None,
            "output": output,
            "usage": _usage(answer),
        }

    def _open_item(self, piece: Piece) -> list[Event]:
        item = self._text_item(Piece(piece.index, piece.kind, ""))
        opening = item | {"content": [], "status": "in_progress"}
        return [
            self._event("output_item.added", output_index=piece.index, item=opening),
            self._event("content_part.added", **self._position(piece), part=item["content"][0]),
        ]

    def _close_item(self) -> list[Event]:
        piece = self._open_piece
        if piece is None:
            return []
        item = self._text_item(piece)
        return [
            self._text_event(piece, "done", text=piece.text),
            self._event("content_part.done", **self._position(piece), part=item["content"][0]),
            self._event("output_item.done", output_index=piece.index, item=item),
        ]

    def _call_events(self, index: int, item: dict[str, Any]) -> list[Event]:
        position = {"item_id": item["id"], "output_index": index}
        key = _CALL_CONTENTS[item["type"]]
        opening = item | {key: "", "status": "in_progress"}
        return [
            self._event("output_item.added", output_index=index, item=opening),
            self._event(f"{item['type']}_{key}.delta", **position, delta=item[key]),
            self._event(f"{item['type']}_{key}.done", **position, name=item["name"], **{key: item[key]}),
            self._event("output_item.done", output_index=index, item=item),
        ]

    def _text_item(self, piece: Piece) -> dict[str, Any]:
        """Returns the finished output item for a piece of reasoning or text."""
        item = {"id": self._item_id(piece), "status": "completed"}
        if piece.kind == "reasoning":
            part: dict[str, Any] = {"type": "reasoning_text", "text": piece.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        part = {"type": "output_text", "text": piece.text, "annotations": []}
        if piece.index in self._logprobs:
            part["logprobs"] = self._logprobs[piece.index]
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _item_id(self, piece: Piece) -> str:
        prefix = "msg" if piece.kind == "text" else "rs"
        return f"{prefix}_{self._answer_id}_{piece.index}"

    def _position(self, piece: Piece) -> dict[str, Any]:
        """Returns the fields by which an event names the piece's place in the response."""
        return {"item_id": self._item_id(piece), "output_index": piece.index, "content_index": 0}

    def _text_event(self, piece: Piece, stage: str, **fields: str) -> Event:
        if piece.kind == "reasoning":
            return self._event(f"reasoning_text.{stage}", **self._position(piece), **fields)
        logprobs = self._logprobs.get(piece.index, [])
        return self._event(f"output_text.{stage}", **self._position(piece), **fields, logprobs=logprobs)

    def _event(self, kind: str, /, **fields: Any) -> Event:
        """Returns the stream's next event. Events must be made in the order in which they are sent."""
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}


def _with_typed_input(body: Any) -> Any:
    """Spells out two short forms: plain text is a message of the user's, and a message need not state its type."""
    match body:
        case {"input": str(text)}:
            return body | {"input": [{"type": "message", "role": "user", "content": text}]}
        case {"input": list(items)}:
            typed = [{"type": "message", **item} if isinstance(item, dict) else item for item in items]
            return body | {"input": typed}
    return body


def _to_call(request: _Request, items: list[_Item], tools: OfferedTools) -> Call:
    call = request.new_call(request.max_output_tokens, request.stop)
    call.effort = request.reasoning.effort if request.reasoning else None
    call.logprobs = _LOGPROBS in request.include or request.top_logprobs > 0
    call.top_logprobs = request.top_logprobs
    match request.text:
        case _TextConfig(ObjectFormat()):
            call.constrain("text.format", json_schema=ANY_OBJECT)
        case _TextConfig(_SchemaFormat(schema)):
            call.constrain("text.format", json_schema=schema)
    tools.offer(call, request.tool_choice)
    call.parallel_calls = request.parallel_tool_calls
    if request.instructions:
        call.add_message("system", request.instructions)
    for item in items:
        _add_item(call, item)
    return call


def _earlier_items(response_id: str | None, stored: StoredResponses) -> list[_Item]:
    """Returns the conversation up to the end of a stored response, oldest item first."""
    newest_first = []
    while response_id:
        if response_id not in stored:
            problem = f"previous_response_id: this episode has no response {response_id!r:.100}"
            raise ApiError(problem, "previous_response_id", code="previous_response_not_found")
        response = stored[response_id]
        newest_first.append(response.items)
        response_id = response.previous_id
    return list(itertools.chain.from_iterable(reversed(newest_first)))


def _add_item(call: Call, item: _Item) -> None:
    """Adds an input item. The assistant's reasoning, text and calls in a row become one message."""
    match item:
        case _Message("assistant", content):
            parts = [_OutputText(content)] if isinstance(content, str) else content
            call.extend_assistant(content="".join(part.text for part in parts if isinstance(part, _Text)))
        case _Message("user", content):
            call.add_message("user", _to_content(content))
        case _Message(_, content):  # "developer" is another name for "system"
            call.add_message("system", _to_content(content))
        case _Reasoning(full_text, summary):
            thoughts = full_text or summary or []
            call.extend_assistant(reasoning="".join(thought.text for thought in thoughts))
        case FunctionCall() | CustomCall():
            call.extend_assistant(calls=[read_call_item(item)])
        case _FunctionOutput(call_id, output):
            call.add_result(call_id, _to_content(output))


def _to_content(content: _Content) -> Content:
    if isinstance(content, str):
        return content
    return [text_part(part.text) if isinstance(part, _Text) else image_part(part.image_url) for part in content]


def _usage(answer: Answer) -> dict[str, Any]:
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.prompt_tokens + answer.reply_tokens,
    }

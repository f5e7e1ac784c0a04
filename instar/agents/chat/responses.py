"""The wire of OpenAI's Responses."""

import itertools
import time
from typing import Any, Literal

import msgspec
from msgspec import Struct

from instar.agents.chat import calls
from instar.agents.chat.calls import Answer, ApiError, Call, Event
from instar.sampling_params import SamplingParams
from instar.tokens.replies import Piece
from instar.tokens.template import Messages, with_json_arguments

_NEUTRAL: dict[str, list[Any]] = {"background": [False], "top_logprobs": [0], "truncation": ["disabled"]}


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


class _FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: _Content


_Item = _Message | _Reasoning | _FunctionCall | _FunctionOutput
# For previous_response_id: each response's own predecessor, and its input and output.
Stored = dict[str, tuple[str | None, list[_Item]]]


class _Tool(Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Request(Struct):
    input: list[_Item] = []
    model: str = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None  # not OpenAI's, which has no stop sequences on this wire
    stream: bool = False
    tools: list[_Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: dict[str, str | None] = {}
    text: dict[str, Any] = {}
    include: list[Literal["reasoning.encrypted_content"]] = []
    chat_template_kwargs: dict[str, Any] = {}


class Responses:
    def __init__(self, body: Any, stored: Stored) -> None:
        request = calls.read(_typed_input(body), _Request, {*calls.OPENAI_HINTS, "stream_options"}, _NEUTRAL)
        calls.require("tool_choice", request.tool_choice, ["auto", "none"])
        for name in request.text.keys() - {"verbosity"}:
            calls.require(f"text.{name}", request.text[name], [{"type": "text"}])
        for name in request.reasoning.keys() - {"effort", "summary", "generate_summary"}:
            calls.require(f"reasoning.{name}", request.reasoning[name], ["auto", "standard"])
        self.call = call = Call(
            request.model,
            [{"role": "system", "content": request.instructions}] if request.instructions else [],
            SamplingParams(request.max_output_tokens, request.temperature, request.top_p, request.stop),
            request.stream,
            parallel_calls=request.parallel_tool_calls,
            effort=request.reasoning.get("effort"),
            template_args=request.chat_template_kwargs,
        )
        for tool in request.tools if request.tool_choice == "auto" else ():
            call.add_tool(tool.name, tool.description, tool.parameters, tool.strict)
        for item in itertools.chain(*_earlier(request.previous_response_id, stored), request.input):
            self._add(item)
        self._request, self._stored = request, stored
        self._numbers = itertools.count()
        self._open: Piece | None = None  # all of the piece that is streaming

    def _add(self, item: _Item) -> None:
        match item:
            case _Message("assistant", content):
                parts = [_OutputText(content)] if isinstance(content, str) else content
                self.call.add_assistant("".join(part.text for part in parts if isinstance(part, _Text)))
            case _Message(role, content):
                speaker = "user" if role == "user" else "system"
                self.call.messages.append({"role": speaker, "content": _content(content)})
            case _Reasoning(thoughts, summary):
                self.call.add_assistant(reasoning="".join(part.text for part in thoughts or summary or ()))
            case _FunctionCall(call_id, name, arguments):
                self.call.add_assistant(calls=[calls.tool_call(call_id, name, arguments)])
            case _FunctionOutput(call_id, output):
                self.call.add_result(call_id, _content(output))

    def begin(self, answer_id: str, prompt_tokens: int) -> list[Event]:
        self._id, self._prompt_tokens = answer_id, prompt_tokens
        echoed = ("model", "instructions", "previous_response_id", "max_output_tokens", "temperature", "tools")
        self._head = {
            "id": f"resp_{answer_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **{name: getattr(self._request, name) for name in (*echoed, "tool_choice", "parallel_tool_calls")},
        }
        return [self._event(name, response=self._head) for name in ("created", "in_progress")]

    def more(self, piece: Piece) -> list[Event]:
        events = []
        if self._open is None or self._open.index != piece.index:
            events += self._close_piece()
            self._open = Piece(piece.index, piece.kind, "")
            item = self._item(self._open)
            opening = item | {"content": [], "status": "in_progress"}
            events.append(self._event("output_item.added", output_index=piece.index, item=opening))
            events.append(self._event("content_part.added", **self._place(piece), part=item["content"][0]))
        self._open = Piece(piece.index, piece.kind, self._open.text + piece.text)
        return [*events, self._text_event(piece, "delta", delta=piece.text)]

    def end(self, answer: Answer) -> list[Event]:
        events, response = self._close_piece(), self.whole(answer)
        for index, item in enumerate(response["output"]):
            if item["type"] == "function_call":
                place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
                opening = item | {"arguments": "", "status": "in_progress"}
                events += [
                    self._event("output_item.added", output_index=index, item=opening),
                    self._event("function_call_arguments.delta", **place, delta=arguments),
                    self._event("function_call_arguments.done", **place, name=item["name"], arguments=arguments),
                    self._event("output_item.done", output_index=index, item=item),
                ]
        return [*events, self._event(response["status"], response=response)]

    def whole(self, answer: Answer) -> dict[str, Any]:
        output = [self._item(piece) for piece in answer.reply.pieces]
        for call in map(with_json_arguments, answer.calls):
            ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
            output.append({"type": "function_call", **ids, **call["function"], "status": "completed"})
        # Even an empty reply is a turn, which the client must be able to send back.
        output = output or [self._item(Piece(0, "text", ""))]
        items = [*self._request.input, *msgspec.convert(output, list[_Item])]
        self._stored[f"resp_{self._id}"] = (self._request.previous_response_id, items)
        return self._head | {
            "status": "incomplete" if answer.cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_off else None,
            "output": output,
            "usage": {
                "input_tokens": self._prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.reply_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": self._prompt_tokens + answer.reply_tokens,
            },
        }

    def broke_off(self, error: ApiError) -> Event:
        return self._event("", message=str(error), **calls.openai_error(error)) | {"type": "error"}

    def _close_piece(self) -> list[Event]:
        if (piece := self._open) is None:
            return []
        item = self._item(piece)
        return [
            self._text_event(piece, "done", text=piece.text),
            self._event("content_part.done", **self._place(piece), part=item["content"][0]),
            self._event("output_item.done", output_index=piece.index, item=item),
        ]

    def _item(self, piece: Piece) -> dict[str, Any]:
        item = {"id": self._place(piece)["item_id"], "status": "completed"}
        if piece.kind == "reasoning":
            part: dict[str, Any] = {"type": "reasoning_text", "text": piece.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        part = {"type": "output_text", "text": piece.text, "annotations": []}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _place(self, piece: Piece) -> dict[str, Any]:
        item_id = f"{'msg' if piece.kind == 'text' else 'rs'}_{self._id}_{piece.index}"
        return {"item_id": item_id, "output_index": piece.index, "content_index": 0}

    def _text_event(self, piece: Piece, stage: str, **fields: str) -> Event:
        if piece.kind == "reasoning":
            return self._event(f"reasoning_text.{stage}", **self._place(piece), **fields)
        return self._event(f"output_text.{stage}", **self._place(piece), **fields, logprobs=[])

    def _event(self, kind: str, /, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _typed_input(body: Any) -> Any:
    """Plain text is a message of the user's, and a message need not state its type."""
    match body:
        case {"input": str(text)}:
            return body | {"input": [{"type": "message", "role": "user", "content": text}]}
        case {"input": list(items)}:
            return body | {"input": [{"type": "message"} | i if isinstance(i, dict) else i for i in items]}
    return body


def _earlier(response_id: str | None, stored: Stored) -> list[list[_Item]]:
    chain = []
    while response_id:
        if response_id not in stored:
            problem = f"previous_response_id: this episode has no response {response_id!r:.100}"
            raise ApiError(problem, "previous_response_id", code="previous_response_not_found")
        response_id, items = stored[response_id]
        chain.append(items)
    return chain[::-1]


def _content(content: _Content) -> str | Messages:
    if isinstance(content, str):
        return content
    return [calls.text_part(p.text) if isinstance(p, _Text) else calls.image_part(p.image_url) for p in content]

"""The one form that every API's requests are read into, and that its answers are written from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from instar.sampling_params import SamplingParams
from instar.tokens.messages import Content, Messages, Tools, joined
from instar.tokens.replies import Piece, Reply
from instar_protocol.errors import InstarError

Event = dict[str, Any] | str  # one server-sent event

# The names that a request may give as its `model`. Any name without this prefix means the policy.
MODEL_PREFIX = "instar-"
POLICY_MODEL = "instar-policy"
UNTRAINED_MODEL = "instar-untrained"
FROZEN_MODEL = "instar-frozen"


class ApiError(InstarError):
    """An error that the client gets in its API's own form.

    Attributes:
        param: The request's parameter that is at fault, if one is.
        status: The HTTP status.
        code: The error code for OpenAI's APIs.
    """

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


@dataclass
class Call:
    """One request for a reply, whichever API it came through.

    Attributes:
        model: The name of the model that is asked.
        sampling: The settings that the request gives. The others are None.
        stream: Whether the answer goes out as server-sent events.
        messages: The conversation as Transformers' templates take it. An image part holds a URL.
        tools: The tools that the model is shown.
        allowed_tools: The names of those that it may call, or None for all.
        requires_call: Whether the reply must call a tool.
        strict_schemas: The schemas that calls must fit, by the name of their tool.
        parallel_calls: Whether the client gets all of a reply's tool calls, or only the first.
        prefill: Whether the reply continues a last message of the assistant's.
        seed: If it is set, the same request gets the same reply within the episode.
        thinking: Whether reasoning is turned on or off. None leaves that to the template.
        effort: The reasoning effort, for the template. "none" turns reasoning off.
        template_args: Further variables for the template.
        constraint_param: The request's parameter that has set the constraint in `sampling`, if one has.
        replies: How many replies are asked for. Only Chat Completions can ask for more than one.
        logprobs: Whether the client gets each token's log-prob.
        top_logprobs: For how many of the likeliest tokens it gets them too, at each position.
    """

    model: str
    sampling: SamplingParams
    stream: bool = False
    messages: Messages = field(default_factory=list)
    tools: Tools = field(default_factory=list)
    allowed_tools: list[str] | None = None
    requires_call: bool = False
    strict_schemas: dict[str, Any] = field(default_factory=dict)
    parallel_calls: bool = True
    prefill: bool = False
    seed: int | None = None
    thinking: bool | None = None
    effort: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    constraint_param: str | None = None
    replies: int = 1
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def trains(self) -> bool:
        """Whether the reply is for training."""
        return self.model not in (UNTRAINED_MODEL, FROZEN_MODEL)

    @property
    def stops_reasoning(self) -> bool:
        """Whether the request turns reasoning off, in either of the APIs' ways."""
        return self.thinking is False or self.effort == "none"

    def ends_with(self, role: str) -> bool:
        """Returns whether there is a last message, and it has this role."""
        return bool(self.messages) and self.messages[-1]["role"] == role

    def add_tool(self, name: str, description: str | None, parameters: Any, strict: bool | None) -> None:
        """Offers the model a function. `parameters` is the JSON schema of its arguments."""
        schema = parameters or {"type": "object", "properties": {}}
        function = {"name": name, "description": description or "", "parameters": schema}
        self.tools.append({"type": "function", "function": function})
        if strict:
            self.strict_schemas[name] = schema

    def choose_tools(self, mode: str, names: list[str] | None = None) -> None:
        """Applies a `tool_choice`, once all tools are added. `mode` is "auto", "required" or "none".

        With `names`, the model may call only those tools. It is still shown all, so that its prompt stays the same.
        """
        offered = [tool["function"]["name"] for tool in self.tools]
        for name in names or ():
            if name not in offered:
                raise ApiError(f"tool_choice: there is no function {name!r:.100} among the tools", "tool_choice")
        if mode == "none" or names == []:
            self.tools = []
            self.strict_schemas = {}
        if mode == "required" and not self.tools:
            raise ApiError("tool_choice: a call is required, but there is no function to call", "tool_choice")
        self.requires_call = mode == "required"
        self.allowed_tools = names

    def constrain(self, param: str, **constraint: Any) -> None:
        """Sets `json_schema`, `regex` or `choices`, as the request's parameter `param` asks. None sets nothing."""
        if all(value is None for value in constraint.values()):
            return
        if self.constraint_param:
            raise ApiError(f"a reply can have one constraint, and not {self.constraint_param} and {param}", param)
        self.sampling = self.sampling.changed(constraint)
        self.constraint_param = param

    def add_message(self, role: str, content: Content) -> None:
        """Appends a message."""
        self.messages.append({"role": role, "content": content})

    def extend_assistant(self, content: str = "", reasoning: str = "", calls: Messages | None = None) -> None:
        """Adds to the last message if that is the assistant's, and else to a new message of the assistant's."""
        if not self.ends_with("assistant"):
            self.add_message("assistant", "")
        last = self.messages[-1]
        last["content"] = joined(last["content"], content, "")
        last["reasoning_content"] = last.get("reasoning_content", "") + reasoning
        last["tool_calls"] = last.get("tool_calls", []) + (calls or [])

    def add_result(self, call_id: str, content: Content) -> None:
        """Appends a tool's result for an earlier call."""
        name = self._tool_name(call_id)
        self.messages.append({"role": "tool", "content": content, "tool_call_id": call_id, "name": name})

    def _tool_name(self, call_id: str) -> str:
        for message in reversed(self.messages):
            for call in message.get("tool_calls", ()):
                if call["id"] == call_id:
                    return call["function"]["name"]
        return "tool"


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-prob, in the distribution that was sampled, or for a greedy reply at temperature 1.

    Attributes:
        data: The token's text in UTF-8. It may hold a part of a character.
        logprob: Its log-prob.
        likeliest: For a sampled token, the likeliest tokens at its position, best first.
    """

    data: bytes
    logprob: float
    likeliest: Sequence["TokenLogprob"] = ()


@dataclass(frozen=True)
class Answer:
    """A finished reply, with all that any API reports about it.

    Attributes:
        id: A random id, to which each API adds a prefix of its own.
        reply: The parsed reply.
        calls: Those of the reply's tool calls that the client gets, each with its id.
        cut_off: Whether the limit on its tokens ended the reply.
        prompt_tokens: The length of the context.
        reply_tokens: The number of sampled tokens.
        reasoning_tokens: How many of the sampled tokens it takes to reach the end of the reasoning.
        logprobs: An entry for each sampled token, if the call asks for them.
    """

    id: str
    reply: Reply
    calls: list[dict[str, Any]]
    cut_off: bool
    prompt_tokens: int
    reply_tokens: int
    reasoning_tokens: int
    logprobs: list[TokenLogprob]


class ApiAdapter(Protocol):
    """Translates one request and its answer. The constructor reads the request's body into `call`.

    `begin` always comes first. Then a stream takes `piece_events` for each piece, and `end_events` or `error_event`.
    An answer that does not stream takes only `response_body`. `answers` has an entry for each of `call.replies`, and
    `choice` is an index into it.
    """

    call: Call

    def begin(self, answer_id: str, prompt_tokens: int) -> list[Event]:
        """Starts the answer, and returns the events that open a stream."""

    def piece_events(self, piece: Piece, choice: int) -> list[Event]:
        """Returns the events for more text or reasoning."""

    def keep_alive_event(self) -> Event:
        """Returns an event that adds nothing to the answer, and may come at any point of a stream."""

    def end_events(self, answers: list[Answer]) -> list[Event]:
        """Returns the events for the tool calls, and those that close the stream."""

    def error_event(self, error: ApiError) -> Event:
        """Returns the event that ends a stream that has failed."""

    def response_body(self, answers: list[Answer]) -> dict[str, Any]:
        """Returns the whole answer as one JSON object."""

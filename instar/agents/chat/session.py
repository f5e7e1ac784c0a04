"""One episode's calls. Each goes on from the ledger, and enters it once its reply is delivered."""

import asyncio
import functools
import itertools
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import jsonschema
import referencing
from referencing.exceptions import Unresolvable

from instar.agents.chat.calls import FROZEN, POLICY, UNTRAINED, Answer, ApiError, Call
from instar.agents.chat.fetch import fetch_image
from instar.agents.chat.responses import Stored
from instar.agents.runner import EpisodeError, Rollout
from instar.tokens.chat import ChatFormat, Gallery
from instar.tokens.history import History, parses_calls
from instar.tokens.images import map_images
from instar.tokens.replies import Parser, Piece, Reader, reasoning_tokens
from instar.tokens.template import THINKING_SWITCHES
from instar.tokens.token_tree import Context, Exchange
from instar_protocol.messages import Sampling, StopReason, Tokens


@dataclass(frozen=True)
class Prepared:
    call: Call
    rollout: Rollout  # for the model that was asked
    prompt: str
    context: Context
    sampling: Sampling
    parser: Parser | None


class Session:
    """Lives on the chat server's loop."""

    def __init__(self, rollout: Rollout) -> None:
        self.token, self.key = secrets.token_urlsafe(24), f"sk-{secrets.token_urlsafe(24)}"
        self.history = History(rollout.chat)
        self.responses: Stored = {}
        self.requests: set[asyncio.Task[Any]] = set()
        self.limit: tuple[StopReason, ApiError] | None = None  # the one that refused the last call, if any did
        self.refusals: dict[str, StopReason] = {}  # all that calls for training have had
        self.failure: EpisodeError | None = None
        self.rollout = rollout
        self.models = [POLICY, UNTRAINED, *[FROZEN] * bool(rollout.frozen)]
        self._turns = 0  # that train, delivered or under way
        self._call_numbers = itertools.count()

    def prepare(self, call: Call) -> Prepared:
        """Changes nothing, so that it can run in a thread."""
        rollout = (call.model == FROZEN and self.rollout.frozen) or self.rollout
        chat = rollout.chat
        if call.model.startswith("instar-") and call.model not in self.models:
            problem = f"model: there is no {call.model!r}, only {', '.join(self.models)}"
            raise ApiError(problem, "model", 404, "model_not_found")
        if not call.messages:
            raise ApiError("messages must not be empty", "messages")
        if call.tools and not rollout.raw_replies and not parses_calls(chat):
            problem = "this model's tool calls cannot be parsed: set model.response_template or agent.raw_replies"
            raise ApiError(f"tools: {problem}", "tools")
        sampling = call.sampling.over(rollout.sampling).checked()

        def fetched(url: str) -> dict[str, Any]:
            return {"type": "image", "image": fetch_image(url or "", rollout.image_sources)}

        # A raw reply holds the special tokens that the model sampled, and they must come back as such.
        messages = [
            message if rollout.raw_replies and message["role"] == "assistant" else chat.escape(message)
            for message in map_images(call.messages, fetched)
        ]
        prefill = ""
        if call.prefill and messages[-1]["role"] == "assistant":
            last = messages.pop()
            if last["reasoning_content"] or last["tool_calls"]:
                raise ApiError("messages: a last message of the assistant's can hold only text", "messages")
            prefill = last["content"]
        gallery: Gallery = {}
        tools = call.tools or None
        arguments = _template_args(chat, call)
        prompt = chat.render(messages, tools, gallery, **arguments)
        if prefill and [piece.kind for piece in Parser(chat, prompt, None).parse("text")[0]] != ["text"]:
            raise ApiError("messages: this model does not start a reply with text, so none can be given", "messages")
        prompt += prefill
        parser = Parser(chat, prompt, tools, _strictness(call), prefill)
        history = History(chat) if call.model == FROZEN else self.history
        context = history.context(prompt, tools, gallery)
        return Prepared(call, rollout, prompt, context, sampling, None if rollout.raw_replies else parser)

    def admit(self, prepared: Prepared) -> None:
        """Refuses a call that passes a limit, in the words that agents look for before they compact."""
        length, limit, turns = prepared.context.length, prepared.rollout.max_length, self.rollout.max_turns
        refusal: tuple[StopReason, ApiError] | None = None
        if length >= limit:
            problem = (
                f"prompt is too long: {length} tokens > {limit - 1} maximum. This model's maximum context "
                f"length is {limit} tokens. However, your messages resulted in {length} tokens."
            )
            refusal = "max_length", ApiError(problem, "messages", code="context_length_exceeded")
        elif _trains(prepared.call) and self._turns >= turns:
            refusal = ("max_turns", ApiError(f"the episode has had agent.max_turns={turns} replies", code="max_turns"))
        if _trains(prepared.call):  # a judge that has no room is no reason to give the policy a reward of 0
            self.limit, self._turns = refusal, self._turns + (refusal is None)
            self.refusals |= {str(refusal[1]): refusal[0]} if refusal else {}
        if refusal:
            raise refusal[1]

    def withdraw(self, prepared: Prepared) -> None:
        """For an admitted call whose reply was never delivered."""
        self._turns -= _trains(prepared.call)

    async def sample(
        self, prepared: Prepared, answer_id: str, seed: int | None, show: Callable[[list[Piece]], Awaitable[None]]
    ) -> tuple[Answer, list[Piece], Callable[[], None]]:
        """Returns the answer, what `show` has not had of it, and a function that records it as delivered."""
        call, chat, loop = prepared.call, prepared.rollout.chat, asyncio.get_running_loop()
        reader = Reader(chat, prepared.parser, prepared.sampling.stop)
        chunks: asyncio.Queue[Tokens | None] = asyncio.Queue()  # max_tokens bounds it

        def on_tokens(chunk: Tokens) -> None:
            loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        sampling = prepared.rollout.bounded(prepared.sampling, prepared.context)
        generate, reading = prepared.rollout.generate, on_tokens if call.stream else None
        sampled = asyncio.ensure_future(generate(prepared.context, sampling, on_tokens=reading, seed=seed))
        sampled.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while (chunk := await chunks.get()) and not chunk.finish:
                await show(reader.feed(chunk.token_ids))
            tokens = await sampled
        except EpisodeError as error:  # whatever the agent makes of it, its reward would be the engine's fault
            self.failure = error
            raise ApiError(str(error), status=500) from None
        finally:
            sampled.cancel()

        reply, rest = reader.finish(tokens)
        calls = [
            {"id": f"call{next(self._call_numbers):05}", "type": "function", "function": function}
            for function in reply.calls[: None if call.parallel_calls else 1]
        ]
        reasoning = reasoning_tokens(chat, tokens.token_ids, reply)
        answer = Answer(answer_id, reply, calls, tokens.finish == "length", len(tokens.token_ids), reasoning)
        if call.model == FROZEN:
            return answer, rest, lambda: None
        exchange = Exchange(prepared.context, tokens, sampling.temperature, _trains(call))
        return answer, rest, functools.partial(self.history.add, prepared.prompt, exchange, reply)


def _template_args(chat: ChatFormat, call: Call) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    thinking = False if call.effort == "none" else call.thinking
    if thinking is False and not chat.template.can_stop_reasoning():
        raise ApiError("this model's chat template cannot turn thinking off, or reasoning_effort to none", "thinking")
    if thinking is not None:
        arguments |= dict.fromkeys(THINKING_SWITCHES, thinking)
    if call.effort not in (None, "none"):
        if not chat.template.reads("reasoning_effort"):
            raise ApiError("this model's chat template has no reasoning_effort to set", "reasoning_effort")
        arguments["reasoning_effort"] = call.effort
    return arguments | chat.escape(call.template_args)


def _trains(call: Call) -> bool:
    return call.model not in (UNTRAINED, FROZEN)


def _strictness(call: Call) -> Callable[[dict[str, Any]], bool]:
    """Constrained decoding would change the distribution, so a call that breaks its schema stays text."""

    for name, schema in call.strict.items():
        try:
            jsonschema.Draft202012Validator.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ApiError(f"tools: the strict schema of {name} cannot be used: {error.message}", "tools") from None

    def accepts(function: dict[str, Any]) -> bool:
        schema = call.strict.get(function["name"], True)
        try:  # an empty registry fetches no $ref
            validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
            return validator.is_valid(function["arguments"])
        except Unresolvable:
            return False

    return accepts

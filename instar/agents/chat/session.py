"""One episode's calls. Each goes on from the token tree, and enters that tree once its reply is delivered."""

import asyncio
import functools
import itertools
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from instar.agents.chat.calls import FROZEN_MODEL, MODEL_PREFIX, POLICY_MODEL, UNTRAINED_MODEL, Answer, ApiError, Call
from instar.agents.chat.logprobs import token_logprobs
from instar.agents.chat.openai_responses import StoredResponses
from instar.agents.chat.output import Output
from instar.agents.chat.prepare import PreparedCall, prepare_call
from instar.agents.chat.retries import Attempts
from instar.agents.chat.settings import drop_settings, warn_if_untrainable
from instar.agents.runner import EpisodeError, Rollout
from instar.tokens.history import History
from instar.tokens.messages import Message, Messages, tool_call
from instar.tokens.replies import Piece, Reader, Reply, reasoning_tokens
from instar.tokens.token_tree import Exchange
from instar_protocol.messages import StopReason, Tokens
from instar_protocol.seeds import derive_seed

_SECRET_BYTES = 24

_SendPieces = Callable[[list[Piece]], Awaitable[None]]


@dataclass(frozen=True)
class Sampled:
    """A reply that has been sampled, and not yet delivered."""

    answer: Answer
    unsent: list[Piece]  # what has not been streamed of it
    tokens: Tokens


class _LimitError(ApiError):
    """Refuses a call that passes one of the episode's limits."""

    def __init__(self, stop_reason: StopReason, message: str, param: str | None, code: str) -> None:
        super().__init__(message, param, code=code)
        self.stop_reason = stop_reason


class Session:
    """The chat server's state for one player of one episode. Only the server's event loop changes it.

    A call goes through `override`, `prepare`, `admit` and `sample`. It ends with `record` if its replies are delivered,
    and else with `withdraw`.

    Attributes:
        rollout: The episode's task and settings.
        plays: Whether the session serves the agent. If it serves a reward function, none of its replies will train.
        model: The model that answers all calls, whichever they ask for. With None, each call chooses.
        players: In the episode's own session, those of its named players.
        token: The secret part of the episode's URL.
        key: The episode's API key.
        models: The model names that the episode may ask.
        history: The token tree of the delivered replies.
        responses: The earlier answers that a request to OpenAI's Responses may refer to.
        attempts: The attempts at each request, by a digest of its route and body.
        requests: The tasks that are handling the episode's requests now.
        limit_reached: The limit that refused the last call for training, or None if that call was admitted.
        refusals: The message of each refusal that a call for training has had, and the limit behind it.
        cut_by: The limit that cut a reply for training, until the agent goes on from it with another request.
        failure: The error of a call that no engine could finish. It fails the episode.
        opening: The messages of the first call for training.
        completion: Each reply for training, and the messages that were new in each later call.
    """

    def __init__(
        self, rollout: Rollout, plays: bool, model: str | None = None, episode: "Session | None" = None
    ) -> None:
        self.rollout = rollout
        self.plays = plays
        self.model = model
        self.players: dict[str, Session] = {}
        self.token = secrets.token_urlsafe(_SECRET_BYTES)
        self.key = f"sk-{secrets.token_urlsafe(_SECRET_BYTES)}"
        self.models = [POLICY_MODEL, UNTRAINED_MODEL]
        if rollout.frozen:
            self.models.append(FROZEN_MODEL)
        self.history = History(rollout.chat)
        self.responses: StoredResponses = {}
        self.attempts = defaultdict[bytes, Attempts](Attempts)
        self.requests: set[asyncio.Task[Any]] = set()
        self.limit_reached: StopReason | None = None
        self.refusals: dict[str, StopReason] = {}
        self.cut_by: StopReason | None = None
        self.failure: EpisodeError | None = None
        self.opening: Messages = []
        self.completion: Messages = []
        self._episode = episode or self  # the episode's own session
        self._last_messages: Messages | None = None  # of the latest call for training
        self._turns = 0  # replies that train, delivered or under way
        self._tool_call_numbers = itertools.count()

    def override(self, call: Call) -> None:
        """Changes what the request does not get to choose: a player's model, and `agent.ignored_settings`."""
        call.model = self.model or call.model
        if self._is_task(call):
            drop_settings(call, self.rollout.ignored_settings)

    def prepare(self, call: Call) -> PreparedCall:
        """Renders and tokenizes a call for the model that it asks. It changes nothing, so it can run in a thread."""
        if call.model.startswith(MODEL_PREFIX) and call.model not in self.models:
            problem = f"model: there is no {call.model!r}, only {', '.join(self.models)}"
            raise ApiError(problem, "model", status=404, code="model_not_found")
        frozen = self.rollout.frozen
        if call.model == FROZEN_MODEL and frozen:
            history = History(frozen.chat)  # its ids are no part of the policy's token tree
            return prepare_call(call, frozen, history, is_task=False)
        return prepare_call(call, self.rollout, self.history, is_task=self._is_task(call))

    def admit(self, prepared: PreparedCall) -> None:
        """Counts each reply as a turn if the call trains, or refuses the call if it passes a limit."""
        call = prepared.call
        max_turns = self.rollout.max_turns
        if call.trains and call.replies > max_turns:  # no policy could stay within this limit
            raise ApiError(
                f"n: each reply is a turn, and {call.replies} are more than agent.max_turns={max_turns}", "n"
            )
        if self._is_task(call) and self.rollout.task.purpose == "train":
            warn_if_untrainable(call, self.rollout.chat)

        refusal = self._refusal(prepared)
        if call.trains:  # a judge that has no room is no reason to give the policy a limit's reward
            if refusal is None:
                self.limit_reached = None
                self._turns += call.replies
            else:
                self.limit_reached = refusal.stop_reason
                self.refusals[str(refusal)] = refusal.stop_reason
        if refusal is not None:
            raise refusal

    async def sample(self, prepared: PreparedCall, answer_id: str, seed: int | None, output: Output) -> list[Sampled]:
        """Samples and parses all of the call's replies at once. If it streams, pieces go to `output` as they arrive."""
        tasks = []
        for choice in range(prepared.call.replies):
            own_seed = seed if seed is None or choice == 0 else derive_seed(seed, choice)
            send = functools.partial(output.send_pieces, choice=choice)
            tasks.append(asyncio.create_task(self._sample_one(prepared, answer_id, own_seed, send)))
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def record(self, prepared: PreparedCall, sampled: list[Sampled]) -> None:
        """Adds a call's delivered replies to the token tree, each as a branch, unless they are the frozen model's."""
        call = prepared.call
        if call.model == FROZEN_MODEL:
            return
        for each in reversed(sampled):  # reward functions take the last for the reply, and most agents take choice 0
            trains = call.trains and not self.rollout.journal.is_shared(each.tokens)
            exchange = Exchange(prepared.context, each.tokens, prepared.sampling, trains)
            exchange.tool_calls = len(each.answer.reply.calls)
            self.history.add(prepared.prompt, exchange, each.answer.reply)
            if call.trains:
                self._extend_transcript(call.messages, each.answer.reply.message())

    def note_request(self) -> None:
        """The agent has gone on from any cut reply, be it another player's."""
        for session in (self._episode, *list(self._episode.players.values())):
            session.cut_by = None

    def note_delivery(self, call: Call, answers: list[Answer]) -> None:
        """Sets `cut_by` if the agent is getting a cut reply that trains."""
        for answer in answers:
            if call.trains and answer.cut_off:
                fills_context = answer.prompt_tokens + answer.reply_tokens >= self.rollout.max_length
                self.cut_by = "max_length" if fills_context else "truncated"

    def withdraw(self, prepared: PreparedCall) -> None:
        """Gives back the turns of an admitted call whose replies were never delivered."""
        if prepared.call.trains:
            self._turns -= prepared.call.replies

    def _is_task(self, call: Call) -> bool:
        """Returns whether the call is the policy's work on the task, and not a judge's or the like."""
        return self.plays and call.trains

    async def _sample_one(self, prepared: PreparedCall, answer_id: str, seed: int | None, send: _SendPieces) -> Sampled:
        chat = prepared.rollout.chat
        reader = Reader(chat, prepared.parser, prepared.sampling.stop)
        try:
            tokens = await _generate(prepared, seed, reader, send)
        except EpisodeError as error:
            self.failure = error  # whatever the agent makes of the error, its reward would be the engine's fault
            raise ApiError(str(error), status=500) from None

        reply, unsent = reader.finish(tokens)
        logprobs = []
        if prepared.call.logprobs:
            logprobs = await asyncio.to_thread(token_logprobs, chat, prepared.call, prepared.sampling, tokens)
        answer = Answer(
            id=answer_id,
            reply=reply,
            calls=self._number_calls(reply, prepared.call.parallel_calls),
            cut_off=tokens.finish == "length",
            prompt_tokens=prepared.context.length,
            reply_tokens=len(tokens.token_ids),
            reasoning_tokens=reasoning_tokens(chat, tokens.token_ids, reply),
            logprobs=logprobs,
        )
        return Sampled(answer, unsent, tokens)

    def _extend_transcript(self, messages: Messages, reply: Message) -> None:
        last = self._last_messages
        if last is None:
            self.opening = messages
        elif messages[: len(last)] == last:
            added = messages[len(last) :]
            repeats_reply = bool(added) and added[0]["role"] == "assistant"
            self.completion += added[1:] if repeats_reply else added
        else:  # a new chat, or a rewritten history
            self.completion += messages
        self.completion.append(reply)
        self._last_messages = messages

    def _refusal(self, prepared: PreparedCall) -> _LimitError | None:
        length = prepared.context.length
        max_length = prepared.rollout.max_length
        if length >= max_length:
            # Anthropic's words and then OpenAI's, which agents look for before they compact their context.
            problem = (
                f"prompt is too long: {length} tokens > {max_length - 1} maximum. This model's maximum context "
                f"length is {max_length} tokens. However, your messages resulted in {length} tokens."
            )
            return _LimitError("max_length", problem, param="messages", code="context_length_exceeded")
        max_turns = self.rollout.max_turns
        if prepared.call.trains and self._turns + prepared.call.replies > max_turns:
            problem = f"the episode has had agent.max_turns={max_turns} replies"
            if self._turns < max_turns:
                problem = (
                    f"n={prepared.call.replies} more replies would take the episode past agent.max_turns={max_turns}"
                )
            return _LimitError("max_turns", problem, param=None, code="max_turns")
        return None

    def _number_calls(self, reply: Reply, parallel: bool) -> list[dict[str, Any]]:
        """Returns the tool calls that the client gets, with ids that are unique within the episode."""
        calls = reply.calls if parallel else reply.calls[:1]
        numbered = []
        for call in calls:
            call_id = f"call{next(self._tool_call_numbers):05}"
            numbered.append(tool_call(call_id, call["name"], call["arguments"]))
        return numbered


async def _generate(prepared: PreparedCall, seed: int | None, reader: Reader, send: _SendPieces) -> Tokens:
    """Returns the whole reply. If the call streams, each chunk but the last first goes through the reader."""
    loop = asyncio.get_running_loop()
    chunks: asyncio.Queue[Tokens | None] = asyncio.Queue()  # None ends it, and max_tokens bounds it

    def queue_chunk(chunk: Tokens) -> None:
        loop.call_soon_threadsafe(chunks.put_nowait, chunk)

    def end_chunks(_: object) -> None:
        chunks.put_nowait(None)

    on_tokens = queue_chunk if prepared.call.stream else None
    generating = prepared.rollout.generate(prepared.context, prepared.sampling, on_tokens=on_tokens, seed=seed)
    generation = asyncio.ensure_future(generating)
    generation.add_done_callback(end_chunks)
    try:
        while True:
            chunk = await chunks.get()
            if chunk is None or chunk.finish:
                return await generation
            await send(reader.feed(chunk.token_ids))
    finally:
        generation.cancel()

"""Agents for which Instar owns the loop: generate, step, observe."""

import asyncio
import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from instar.agents.result import Result, to_number, to_plain
from instar.agents.runner import EpisodeError, Rollout, Runner
from instar.prompts import is_messages
from instar.sampling_params import SamplingParams
from instar.tokens.conversation import Conversation
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, StopReason


class Env:
    """One instance plays one episode. Each method may be `async def` or a plain `def`."""

    def reset(self, state: dict[str, Any]) -> Any:
        """May return a state with another `observation`, which then opens the episode."""
        return state

    def step(self, state: dict[str, Any]) -> Any:
        """Judges one reply and returns a Result."""
        raise InstarError(f"{type(self).__name__} must define step(state)")

    def close(self) -> Any:
        """Runs however the episode ends."""


class StepEnvRunner(Runner):
    def __init__(self, env_cls: type[Env]) -> None:
        if not (isinstance(env_cls, type) and issubclass(env_cls, Env)):
            raise InstarError(f"StepEnvRunner takes a subclass of Env, not {env_cls!r}")
        if env_cls.step is Env.step:
            raise InstarError(f"{env_cls.__name__} must define step(state)")
        self.env_cls = env_cls

    async def run(self, rollout: Rollout) -> Episode:
        env = self.env_cls()
        try:
            return await _play(env, rollout)
        finally:
            await _call(env.close)


async def _play(env: Env, rollout: Rollout) -> Episode:
    task, chat = rollout.task, rollout.chat
    prompt = copy.deepcopy(task.prompt)  # the group's other episodes must not see this one's changes
    given = {"label": prompt.label, "row": prompt.row}
    params = SamplingParams(task.sampling.max_tokens, task.sampling.temperature, 1.0, task.sampling.stop)
    max_length = min(task.max_length, chat.context_limit or task.max_length)

    conversation = Conversation(chat, prompt.content, prompt.tools)
    await _reset(env, conversation, given)
    ledger = conversation.ledger
    if len(ledger.context) >= max_length:
        raise EpisodeError(
            "prompt_too_long", f"a prompt has {len(ledger.context)} tokens; the limit is {max_length}"
        )

    info: dict[str, Any] = {}
    scores: list[float] = []
    stop_reason: StopReason | None = None
    while stop_reason is None:
        sampling = params.checked()
        budget = min(sampling.max_tokens, max_length - len(ledger.context))
        sampling = msgspec.structs.replace(sampling, max_tokens=budget, stop_token_ids=chat.stop_token_ids)
        observation_text = conversation.text
        reply = await rollout.generate(ledger, sampling)
        turn, text, message = conversation.add_reply(reply, sampling.temperature)

        state = {"observation_text": observation_text, "action_text": text, "action_message": message}
        result = await _call(env.step, {**state, **given, "sampling_params": copy.deepcopy(params)})
        if not isinstance(result, Result):
            raise InstarError(f"{type(env).__name__}.step must return a Result, not {result!r:.100}")
        turn.reward = to_number(result.reward, "reward")
        scores.append(turn.reward if result.score is None else to_number(result.score, "score"))
        info.update(to_plain(result.info or {}))

        if result.truncated:
            stop_reason = "truncated"
        elif result.terminated:
            stop_reason = "done"
        elif len(ledger.turns) >= rollout.max_turns:
            stop_reason = "max_turns"
        else:
            _observe(conversation, result)
            params = _next_params(params, result.sampling_params)
            stop_reason = "max_length" if len(ledger.context) >= max_length else None

    reward = to_number(sum(turn.reward for turn in ledger.turns), "sum of rewards")
    return Episode(
        rollout.episode_id, reward, sum(scores), stop_reason, ledger.segments(), ledger.turns, info
    )


async def _reset(env: Env, conversation: Conversation, given: dict[str, Any]) -> None:
    state = {"observation": conversation.text, **given}
    returned = await _call(env.reset, state)
    if returned is not None and not isinstance(returned, dict):
        raise InstarError(f"{type(env).__name__}.reset must return a dict, not {returned!r:.100}")
    opening: Any = (returned or state).get("observation", conversation.text)
    if is_messages(opening):
        conversation.set_prompt(opening)
        conversation.start()
    elif isinstance(opening, str) and opening:
        conversation.start(opening)
    else:
        raise InstarError(f"reset's observation must be text or chat messages, not {opening!r:.100}")


def _observe(conversation: Conversation, result: Result) -> None:
    observation: Any = result.observation or ""
    if result.images:
        raise InstarError("Result.images is not supported: an agent's observations must be text")
    if isinstance(observation, str):
        conversation.add_text(observation)
    elif is_messages(observation):
        conversation.add_messages(observation)
    else:
        raise InstarError(f"an observation must be text or chat messages, not {observation!r:.100}")


def _next_params(current: SamplingParams, asked: SamplingParams | dict[str, Any] | None) -> SamplingParams:
    if isinstance(asked, SamplingParams):
        return asked.over(current)
    if unknown := set(asked or ()) - {field.name for field in dataclasses.fields(current)}:
        raise InstarError(f"sampling_params has no setting {', '.join(sorted(unknown))}")
    return dataclasses.replace(current, **(asked or {}))


async def _call(method: Callable[..., Any], *args: Any) -> Any:
    """A user's plain `def` may block, so it runs in a thread and the other episodes go on."""
    if getattr(method, "__func__", None) in (Env.reset, Env.close) or inspect.iscoroutinefunction(method):
        result = method(*args)
    else:
        result = await asyncio.to_thread(method, *args)
    return await result if inspect.isawaitable(result) else result

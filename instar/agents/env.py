"""Agents for which Instar owns the loop: generate, step, observe."""

import copy
import dataclasses
from typing import Any

from instar.agents.result import Result, to_number, to_plain
from instar.agents.runner import EpisodeError, Rollout, Runner, call_user
from instar.data.prompts import is_messages
from instar.sampling_params import SamplingParams
from instar.tokens.conversation import Conversation
from instar.tokens.images import image_bytes, place_images
from instar.tokens.token_tree import to_segments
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
            if type(env).close is not Env.close:
                await call_user(env.close)


async def _play(env: Env, rollout: Rollout) -> Episode:
    prompt = copy.deepcopy(rollout.task.prompt)  # the group's other episodes must not see this one's changes
    given = {"label": prompt.label, "row": prompt.row}
    params, max_length = rollout.sampling, rollout.max_length

    conversation = Conversation(rollout.chat, prompt.content, prompt.tools)
    await _reset(env, conversation, given)
    if (length := conversation.context.length) >= max_length:
        raise EpisodeError("prompt_too_long", f"a prompt has {length} tokens; the limit is {max_length}")

    info: dict[str, Any] = {}
    scores: list[float] = []
    stop_reason: StopReason | None = None
    while stop_reason is None:
        sampling = rollout.bounded(params.checked(), conversation.context)
        observation_text = conversation.text
        reply = await rollout.generate(conversation.context, sampling)
        turn, text, message = conversation.add_reply(reply, sampling.temperature)

        state = {"observation_text": observation_text, "action_text": text, "action_message": message}
        result = await call_user(env.step, {**state, **given, "sampling_params": copy.deepcopy(params)})
        if not isinstance(result, Result):
            raise InstarError(f"{type(env).__name__}.step must return a Result, not {result!r:.100}")
        turn.reward = to_number(result.reward, "reward")
        scores.append(turn.reward if result.score is None else to_number(result.score, "score"))
        info.update(to_plain(result.info or {}))

        if result.truncated:
            stop_reason = "truncated"
        elif result.terminated:
            stop_reason = "done"
        elif len(conversation.exchanges) >= rollout.max_turns:
            stop_reason = "max_turns"
        else:
            _observe(conversation, result)
            params = _next_params(params, result.sampling_params)
            stop_reason = "max_length" if conversation.context.length >= max_length else None

    segments, turns = to_segments(conversation.exchanges)
    reward = to_number(sum(turn.reward for turn in turns), "sum of rewards")
    return Episode(rollout.episode_id, reward, sum(scores), stop_reason, segments, turns, info)


async def _reset(env: Env, conversation: Conversation, given: dict[str, Any]) -> None:
    state = {"observation": conversation.text, **given}
    returned = None if type(env).reset is Env.reset else await call_user(env.reset, state)
    if returned is not None and not isinstance(returned, dict):
        raise InstarError(f"{type(env).__name__}.reset must return a dict, not {returned!r:.100}")
    opening: Any = (returned or state).get("observation", conversation.text)
    if is_messages(opening):
        conversation.set_prompt(place_images(opening, []))
        conversation.start()
    elif isinstance(opening, str) and opening:
        conversation.start(opening)
    else:
        raise InstarError(f"reset's observation must be text or chat messages, not {opening!r:.100}")


def _observe(conversation: Conversation, result: Result) -> None:
    observation: Any = result.observation or ""
    images = result.images if isinstance(result.images, list | tuple) else [result.images] * (result.images is not None)
    if isinstance(observation, str):
        conversation.add_text(observation, [*map(image_bytes, images)])
    elif is_messages(observation):
        conversation.add_messages(place_images(observation, images))
    else:
        raise InstarError(f"an observation must be text or chat messages, not {observation!r:.100}")


def _next_params(current: SamplingParams, asked: SamplingParams | dict[str, Any] | None) -> SamplingParams:
    if isinstance(asked, SamplingParams):
        return asked.over(current)
    if unknown := set(asked or ()) - {field.name for field in dataclasses.fields(current)}:
        raise InstarError(f"sampling_params has no setting {', '.join(sorted(unknown))}")
    return dataclasses.replace(current, **(asked or {}))

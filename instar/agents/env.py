"""Agents for which Instar owns the loop: generate, step, observe."""

import asyncio
import copy
import dataclasses
import functools
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from instar.agents.journal.snapshots import Snapshots
from instar.agents.result import Result, gives_reward, score_of, to_number, to_plain
from instar.agents.runner import EpisodeError, Rollout, Runner, call_user
from instar.agents.transcript import Side, Transcript
from instar.data.prompts import is_messages
from instar.sampling_params import SamplingParams
from instar.tokens.conversation import Conversation
from instar.tokens.images import image_bytes, place_images
from instar.tokens.messages import Messages, as_messages
from instar.tokens.token_tree import to_segments
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Prompt, Sampling, StopReason


class Env:
    """An environment that judges the model's replies and says what the model sees next.

    Subclass it, define `step`, and export `AgentRunner = StepEnvRunner(MyEnv)` from the agent file.

    Each episode gets a new instance, made without arguments. Each method may be `async def` or a plain `def`. A
    plain one runs in a thread, so it may block. An exception in any method fails the episode, which is then left
    out of training.
    """

    def reset(self, state: dict[str, Any]) -> Any:
        """Runs before the first reply, and returns the state that opens the episode. Defining it is optional.

        The state has these keys:
            observation: The prompt, rendered by the chat template. Replace it to open the episode with other
                text, which is used as it is, or with other chat messages.
            label: The prompt's label.
            row: The prompt's whole data row.

        Add the key `sampling_params`, as a `Result` has it, to change the settings from the first reply on.
        """
        return state

    def step(self, state: dict[str, Any]) -> Any:
        """Judges one reply and returns a `Result`.

        The state has these keys:
            observation_text: The context that the model saw.
            action_text: The reply, with special tokens and any stop string kept.
            action_message: The reply as a chat message: clean `content`, and `reasoning_content` and
                `tool_calls` if the reply has them.
            finish_reason: "length" if the reply was cut at its token limit, and otherwise "stop".
            reply_tokens: The number of tokens in the reply.
            label: The prompt's label.
            row: The prompt's whole data row.
            sampling_params: A copy of this turn's `SamplingParams`.
        """
        raise InstarError(f"{type(self).__name__} must define step(state)")

    def snapshot(self) -> Any:
        """Returns the environment's state as bytes. It runs after `reset` and after each `step`.

        Defining it and `restore` is optional. Without them, an episode that goes on after a fault or from a fork calls
        `reset` again, and then `step` with each recorded reply.
        """
        raise InstarError(f"{type(self).__name__} does not define snapshot()")

    def restore(self, data: bytes) -> Any:
        """Gives a new instance the state of a snapshot. It runs in place of `reset` and of the steps up to there."""
        raise InstarError(f"{type(self).__name__} does not define restore(data)")

    def close(self) -> Any:
        """Frees the episode's resources. Defining it is optional.

        It runs however the episode ends, also when the run is stopped. So `reset` may not have finished, and a plain
        `reset` or `step` may still be running in its thread.
        """


class StepEnvRunner(Runner):
    """Plays episodes of an `Env`. An agent file exports one as `AgentRunner`.

    Attributes:
        env_cls: The subclass of `Env`, of which each episode gets a new instance.
    """

    def __init__(self, env_cls: type[Env]) -> None:
        if not (isinstance(env_cls, type) and issubclass(env_cls, Env)):
            raise InstarError(f"StepEnvRunner takes a subclass of Env, not {env_cls!r}")
        if env_cls.step is Env.step:
            raise InstarError(f"{env_cls.__name__} must define step(state)")
        self.env_cls = env_cls

    async def run(self, rollout: Rollout) -> list[Side]:
        """Plays one episode on a new environment, and closes that environment."""
        env = self.env_cls()
        snapshots = Snapshots(env, rollout.journal) if _has_snapshots(self.env_cls) else None
        try:
            return [await _play(env, rollout, snapshots)]
        finally:
            rollout.closing.set()
            if type(env).close is not Env.close:  # the default does nothing, and is not worth a thread
                own_thread = ThreadPoolExecutor(1, "close")  # steps that hang may hold all the usual threads
                try:
                    if snapshots:
                        await snapshots.catch_up()  # so that `close` finds what it must free
                    await call_user(env.close, threads=own_thread)
                finally:
                    own_thread.shutdown(wait=False)


def _has_snapshots(env_cls: type[Env]) -> bool:
    """Methods of these names that take other arguments have another purpose."""
    if env_cls.snapshot is Env.snapshot or env_cls.restore is Env.restore:
        return False
    try:
        inspect.signature(env_cls.snapshot).bind("self")
        inspect.signature(env_cls.restore).bind("self", "data")
    except TypeError:
        return False
    return True


async def _play(env: Env, rollout: Rollout, snapshots: Snapshots | None) -> Side:
    """Samples a reply and steps the environment in turn, until the environment or a limit ends the episode."""
    prompt = copy.deepcopy(rollout.task.prompt)  # the group's other episodes must not see this one's changes
    conversation, opening, params = await _open(env, rollout, prompt, snapshots)
    completion: Messages = []

    info: dict[str, Any] = {}
    scores: list[float] = []
    has_reward = False
    stop_reason: StopReason | None = None
    while stop_reason is None:
        observation_text = conversation.text
        asked = rollout.bounded(params.checked(), conversation.context)
        sampling = await _with_grammar(asked, conversation)
        tokens = await rollout.generate(conversation.context, sampling)
        exchange = conversation.add_reply(tokens, sampling, asked.constraint)
        exchange.trains = not rollout.journal.is_shared(tokens)
        exchange.tool_calls = len(conversation.last_reply.calls)
        completion.append(conversation.last_reply.message())

        state = {
            "observation_text": observation_text,
            "action_text": conversation.last_reply.with_stop_token,
            "action_message": conversation.last_reply.message(),
            "finish_reason": "length" if tokens.finish == "length" else "stop",
            "reply_tokens": len(tokens.token_ids),
            "label": prompt.label,
            "row": prompt.row,
            "sampling_params": copy.deepcopy(params),
        }
        step = functools.partial(_step, env, state)
        result = await (snapshots.step(step) if snapshots else step())
        exchange.reward = to_number(result.reward, "reward")
        has_reward = has_reward or gives_reward(result)
        scores.append(score_of(result, exchange.reward))
        info.update(to_plain(result.info or {}))

        if result.truncated:
            stop_reason = "truncated"
        elif result.terminated:
            stop_reason = "done"
        elif len(conversation.exchanges) >= rollout.max_turns:
            stop_reason = "max_turns"
        else:
            observed = _observe(conversation, result, rollout.chat.turn_ends)
            params = _next_params(params, result.sampling_params)
            if conversation.context.length >= rollout.max_length:
                stop_reason = "max_length"
            else:
                completion += observed

    segments, turns = to_segments(conversation.exchanges)
    if not turns:
        raise InstarError(f"the episode ended before its fork ({stop_reason})")
    turns[0].reward += sum(exchange.reward for exchange in conversation.exchanges if not exchange.trains)
    reward = to_number(sum(turn.reward for turn in turns), "sum of rewards")
    scored = stop_reason == "done" or has_reward
    episode = Episode(rollout.episode_id, reward, sum(scores), stop_reason, segments, turns, info, scored)
    return Side(episode, Transcript(opening, completion, has_reward))


async def _with_grammar(sampling: Sampling, conversation: Conversation) -> Sampling:
    """Returns the next reply's settings as the engine gets them, with a grammar in the place of any constraint."""
    if not conversation.needs_grammar(sampling.constraint):
        return sampling
    # A worker's first grammar takes a second to compile, and its other episodes go on meanwhile.
    grammar = await asyncio.to_thread(conversation.grammar, sampling.constraint)
    return msgspec.structs.replace(sampling, constraint=None, grammar=grammar)


async def _step(env: Env, state: dict[str, Any]) -> Result:
    result = await call_user(env.step, state)
    if not isinstance(result, Result):
        raise InstarError(f"{type(env).__name__}.step must return a Result, not {result!r:.100}")
    if result.rewards:
        raise InstarError("an Env has one player, so its Result takes `reward`. For several, write a ChatAgent")
    return result


async def _reset(env: Env, state: dict[str, Any]) -> dict[str, Any]:
    if type(env).reset is Env.reset:
        return state
    returned = await call_user(env.reset, state)
    if returned is not None and not isinstance(returned, dict):
        raise InstarError(f"{type(env).__name__}.reset must return a dict, not {returned!r:.100}")
    return returned or state  # which reset may have changed in place


async def _open(
    env: Env, rollout: Rollout, prompt: Prompt, snapshots: Snapshots | None
) -> tuple[Conversation, Messages, SamplingParams]:
    """Resets the environment. Returns the conversation, its opening as messages, and the first reply's settings."""
    conversation = Conversation(rollout.chat, prompt.content, prompt.tools)
    reset = functools.partial(_reset, env, {"observation": conversation.text, "label": prompt.label, "row": prompt.row})
    state = await (snapshots.reset(reset) if snapshots else reset())

    opening: Any = state.get("observation", conversation.text)
    if is_messages(opening):
        messages = place_images(opening, [])
        conversation.set_prompt(messages)
        conversation.start()
    elif isinstance(opening, str) and opening:
        messages = as_messages(prompt.content if opening == conversation.text else opening)
        conversation.start(opening)
    else:
        raise InstarError(f"reset's observation must be text or chat messages, not {opening!r:.100}")

    length = conversation.context.length
    if length >= rollout.max_length:
        raise EpisodeError("prompt_too_long", f"a prompt has {length} tokens; the limit is {rollout.max_length}")
    return conversation, messages, _next_params(rollout.sampling, state.get("sampling_params"))


def _observe(conversation: Conversation, result: Result, turn_ends: list[str]) -> Messages:
    """Appends the result's observation and images to the conversation, and returns them as messages."""
    observation: Any = result.observation or ""
    images = result.images
    if images is None:
        images = []
    elif not isinstance(images, list | tuple):
        images = [images]

    if isinstance(observation, str):
        text = _without_repeated_end(observation, conversation.last_reply.stop_token, turn_ends)
        conversation.add_text(text, [image_bytes(image) for image in images])
        return as_messages(text)
    if not is_messages(observation):
        raise InstarError(f"an observation must be text or chat messages, not {observation!r:.100}")
    messages = place_images(observation, images)
    conversation.add_messages(messages)
    return messages


def _without_repeated_end(observation: str, stop_token: str, turn_ends: list[str]) -> str:
    """Drops the observation's opening end-of-turn token if the reply has ended with that token itself.

    Many environments written for Molt always close the turn, which only a reply that was cut needs.
    """
    if stop_token in turn_ends and observation.lstrip().startswith(stop_token):
        return observation.lstrip().removeprefix(stop_token)
    return observation


def _next_params(current: SamplingParams, asked: SamplingParams | dict[str, Any] | None) -> SamplingParams:
    """Returns the sampling settings with the changes that `reset` or a `Result` asks for."""
    if isinstance(asked, SamplingParams):
        return asked.over(current)
    changes = asked or {}
    unknown = set(changes) - {field.name for field in dataclasses.fields(current)}
    if unknown:
        raise InstarError(f"sampling_params has no setting {', '.join(sorted(unknown))}")
    return current.changed(changes)

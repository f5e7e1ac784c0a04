"""What every kind of agent has in common: how it is loaded, what it is given, and how it fails."""

import asyncio
import contextvars
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec

from instar.agents.journal.replay import Journal
from instar.agents.stopwatch import Stopwatch
from instar.agents.telemetry import turn_telemetry_off
from instar.agents.transcript import Outcome, Side
from instar.data.user_files import load_file, users_traceback
from instar.sampling_params import SamplingParams
from instar.tokens.chat import ChatFormat
from instar.tokens.token_tree import Context
from instar_protocol.errors import InstarError
from instar_protocol.messages import FailedEpisode, FailReason, Sampling, Task, Tokens


class EpisodeError(InstarError):
    """Fails an episode for a known `reason`, under which the run counts the failure."""

    def __init__(self, reason: FailReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Generator(Protocol):
    """An episode's way to the engines."""

    async def __call__(
        self,
        context: Context,
        sampling: Sampling,
        *,
        on_tokens: Callable[[Tokens], object] | None = None,
        seed: int | None = None,
    ) -> Tokens:
        """Samples a reply to the context, and returns the whole reply. It may be awaited on any event loop.

        `on_tokens` is called with each chunk of the reply as it arrives, on another thread.
        """


@dataclass(frozen=True)
class Rollout:
    """All that a runner needs to play one episode.

    Attributes:
        episode_id: The id under which the episode is stored.
        task: The prompt and settings, which all episodes of the group share.
        chat: The model's tokenizer and chat template.
        max_turns: The most replies that may train in the episode.
        generate: Samples a reply.
        raw_replies: Whether a `ChatAgent` gets its replies unparsed, with their special tokens.
        image_sources: The folders and URL prefixes from which a `ChatAgent`'s requests may name images.
        frozen: The same for the frozen model, if the run has one.
        closing: The runner sets it when it starts to free the episode's resources. To cancel the episode after that
            would interrupt the clean-up.
        ignored_settings: The settings for which a `ChatAgent`'s calls that train get the task's values.
        journal: What the episode has been given, in this attempt and earlier ones. `generate` goes through it.
        stopwatch: Times the episode, and its requests to the engines.
    """

    episode_id: str
    task: Task
    chat: ChatFormat
    max_turns: int
    generate: Generator
    raw_replies: bool = False
    image_sources: Sequence[str] = ()
    frozen: "Rollout | None" = None
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    ignored_settings: Sequence[str] = ()
    journal: Journal = field(default_factory=Journal)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def sampling(self) -> SamplingParams:
        """A new copy of the task's sampling settings, in the form that agents read."""
        return SamplingParams.of(self.task.sampling)

    @property
    def max_length(self) -> int:
        """The most tokens in a context and its reply: the task's limit, or the model's if that is lower."""
        if not self.chat.context_limit:
            return self.task.max_length
        return min(self.task.max_length, self.chat.context_limit)

    def bounded(self, sampling: Sampling, context: Context) -> Sampling:
        """Returns the settings with the model's stop tokens, and with no more tokens than fit after the context."""
        budget = min(sampling.max_tokens, self.max_length - context.length)
        return msgspec.structs.replace(sampling, max_tokens=budget, stop_token_ids=self.chat.stop_token_ids)


class Runner(ABC):
    """Plays episodes of one kind of agent. An agent file exports a runner as `AgentRunner`."""

    @abstractmethod
    async def run(self, rollout: Rollout) -> list[Side]:
        """Plays one episode, and returns each trained player's side of it. An exception fails that episode."""


async def outcome_of(work: Awaitable[list[Side]], rollout: Rollout) -> Outcome:
    """Awaits the playing or scoring of an episode, and turns an exception into a failed episode."""
    try:
        return await work
    except EpisodeError as error:
        return FailedEpisode(rollout.episode_id, error.reason, str(error))
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return FailedEpisode(rollout.episode_id, "agent_error", "the agent was cancelled")  # by its own code
    except (Exception, SystemExit) as error:
        return FailedEpisode(rollout.episode_id, "agent_error", users_traceback(error))


async def call_user(method: Callable[..., Any], *args: Any, threads: Executor | None = None) -> Any:
    """Calls an agent's method and returns its result. A plain `def` runs on `threads`, by default the event loop's."""
    if inspect.iscoroutinefunction(method):
        return await method(*args)

    def call() -> Any:
        try:
            return method(*args)
        except StopIteration as error:  # asyncio cannot pass this one on, and would wait for ever
            raise RuntimeError("the function raised StopIteration") from error

    # A plain function may block, so it runs in a thread and the other episodes go on.
    result = await asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, call)
    if inspect.isawaitable(result):  # for example, from a decorator around an `async def`
        return await result
    return result


def load_runner(path: Path, name: str = "instar_agent") -> Runner:
    """Imports an agent file as the module `name`, and returns its `AgentRunner`, or an instance if that is a class."""
    turn_telemetry_off()
    try:
        runner = getattr(load_file(path, name), "AgentRunner", None)
        if isinstance(runner, type):
            runner = runner()
    except (Exception, SystemExit) as error:
        raise InstarError(f"the agent file {path} failed to load:\n{users_traceback(error)}") from None
    if not isinstance(runner, Runner):
        raise InstarError(f"the agent file {path} must export AgentRunner, as in `AgentRunner = StepEnvRunner(MyEnv)`")
    return runner

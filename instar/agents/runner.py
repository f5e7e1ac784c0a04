"""What every kind of agent has in common: how it is loaded, what it is given, and how it fails."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec

from instar.data.user_files import load_file, users_traceback
from instar.sampling_params import SamplingParams
from instar.tokens.chat import ChatFormat
from instar.tokens.token_tree import Context
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, FailedEpisode, FailReason, Sampling, Task, Tokens


class EpisodeError(InstarError):
    def __init__(self, reason: FailReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Generator(Protocol):
    async def __call__(
        self,
        context: Context,
        sampling: Sampling,
        *,
        on_tokens: Callable[[Tokens], object] | None = None,
        seed: int | None = None,
    ) -> Tokens:
        """Works from any event loop. `on_tokens` gets each chunk, on another thread."""


@dataclass(frozen=True)
class Rollout:
    """All that a runner needs to play one episode."""

    episode_id: str
    task: Task
    chat: ChatFormat
    max_turns: int
    generate: Generator
    raw_replies: bool = False
    image_sources: Sequence[str] = ()
    frozen: "Rollout | None" = None  # the same for the frozen model, if the run has one

    @property
    def sampling(self) -> SamplingParams:
        sampling = self.task.sampling
        return SamplingParams(sampling.max_tokens, sampling.temperature, 1.0, list(sampling.stop))

    @property
    def max_length(self) -> int:
        return min(self.task.max_length, self.chat.context_limit or self.task.max_length)

    def bounded(self, sampling: Sampling, context: Context) -> Sampling:
        """With the model's stop tokens, and no more tokens than fit behind the context."""
        budget = min(sampling.max_tokens, self.max_length - context.length)
        return msgspec.structs.replace(sampling, max_tokens=budget, stop_token_ids=self.chat.stop_token_ids)


class Runner(ABC):
    @abstractmethod
    async def run(self, rollout: Rollout) -> Episode: ...


async def play(runner: Runner, rollout: Rollout) -> Episode | FailedEpisode:
    try:
        return await runner.run(rollout)
    except EpisodeError as error:
        return FailedEpisode(rollout.episode_id, error.reason, str(error))
    except (Exception, SystemExit) as error:
        return FailedEpisode(rollout.episode_id, "agent_error", users_traceback(error))


async def call_user(method: Callable[..., Any], *args: Any) -> Any:
    """A plain `def` may block, so it runs in a thread and the other episodes go on."""
    result = method(*args) if inspect.iscoroutinefunction(method) else await asyncio.to_thread(method, *args)
    return await result if inspect.isawaitable(result) else result


def load_runner(path: Path, name: str = "instar_agent") -> Runner:
    try:
        exported = getattr(load_file(path, name), "AgentRunner", None)
        runner = exported() if isinstance(exported, type) else exported
    except (Exception, SystemExit) as error:
        raise InstarError(f"the agent file {path} failed to load:\n{users_traceback(error)}") from None
    if not isinstance(runner, Runner):
        raise InstarError(f"the agent file {path} must export AgentRunner, as in `AgentRunner = StepEnvRunner(MyEnv)`")
    return runner

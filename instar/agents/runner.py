"""What every kind of agent has in common: how it is loaded, what it is given, and how it fails."""

import importlib.machinery
import importlib.util
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from instar.tokens.chat import ChatFormat
from instar.tokens.ledger import Ledger
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, FailedEpisode, FailReason, Sampling, Task, Tokens

_LIBRARY = str(Path(__file__).parents[1]) + "/"


class EpisodeError(InstarError):
    def __init__(self, reason: FailReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Rollout:
    """All that a runner needs to play one episode."""

    episode_id: str
    task: Task
    chat: ChatFormat
    max_turns: int
    generate: Callable[[Ledger, Sampling], Awaitable[Tokens]]  # continues the ledger's open segment


class Runner(ABC):
    @abstractmethod
    async def run(self, rollout: Rollout) -> Episode: ...


async def play(runner: Runner, rollout: Rollout) -> Episode | FailedEpisode:
    try:
        return await runner.run(rollout)
    except EpisodeError as error:
        return FailedEpisode(rollout.episode_id, error.reason, str(error))
    except (Exception, SystemExit) as error:
        return FailedEpisode(rollout.episode_id, "agent_error", _users_traceback(error))


def load_runner(path: Path) -> Runner:
    """Imports an agent file, which may import the files beside it."""
    loader = importlib.machinery.SourceFileLoader("instar_agent", str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader))
    module.__file__ = str(path)
    sys.modules[loader.name] = module
    sys.path.insert(0, str(path.parent))
    try:
        loader.exec_module(module)
        exported = getattr(module, "AgentRunner", None)
        runner = exported() if isinstance(exported, type) else exported
    except (Exception, SystemExit) as error:
        raise InstarError(f"the agent file {path} failed to load:\n{_users_traceback(error)}") from None
    if not isinstance(runner, Runner):
        raise InstarError(
            f"the agent file {path} must export AgentRunner, for example `AgentRunner = StepEnvRunner(MyEnv)`"
        )
    return runner


def _users_traceback(error: BaseException) -> str:
    if isinstance(error, InstarError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    noise = (_LIBRARY, "<frozen importlib")
    theirs = [frame for frame in report.stack if not frame.filename.startswith(noise)]
    if theirs or isinstance(error, SyntaxError):
        report.stack = traceback.StackSummary.from_list(theirs)
    return "".join(report.format()).strip()[-8000:].encode(errors="replace").decode()

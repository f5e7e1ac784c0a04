"""Loads what a worker needs to play episodes: the user's agent files and the chat formats."""

import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from instar.agents import Env, Result, StepEnvRunner
from instar.agents.rewards.functions import RewardFunction
from instar.agents.rewards.scoring import Rewards
from instar.agents.runner import Runner, load_runner
from instar.agents.telemetry import turn_telemetry_off
from instar.agents.tools.loading import load_tool_runner
from instar.data.user_files import import_function
from instar.integrations.loading import load_environment
from instar.records.terminal import escape_output
from instar.sampling.grammar import GrammarError
from instar.tokens.chat import ChatFormat
from instar.tokens.constraints import check_constraint
from instar_protocol.errors import InstarError
from instar_services.config import Config

LoadChat = Callable[..., ChatFormat]

LOAD_SECONDS = 600.0


@dataclass(frozen=True)
class Kit:
    """What a worker loads once, and uses for every episode.

    Attributes:
        runner: Plays the episodes of any prompt whose source is not in `runners`.
        chat: The policy's tokenizer and chat template.
        frozen_chat: The frozen model's, if the run has a frozen model.
        max_turns: The setting `agent.max_turns`.
        raw_replies: The setting `agent.raw_replies`.
        image_sources: The setting `agent.image_sources`.
        threads: How many of the agents' plain `def` methods can run at once.
        runners: For each data source that has an agent of its own, the source's name and its runner.
        rewards: The reward functions, which score the episodes of all runners.
        ignored_settings: The setting `agent.ignored_settings`.
    """

    runner: Runner
    chat: ChatFormat
    frozen_chat: ChatFormat | None
    max_turns: int
    raw_replies: bool
    image_sources: list[str]
    threads: int
    runners: dict[str, Runner] = field(default_factory=dict)
    rewards: Rewards = field(default_factory=Rewards)
    ignored_settings: Sequence[str] = ()


class _OneReply(Env):
    """Ends an episode after its first reply, with no reward. It serves reward functions and distillation."""

    async def step(self, state: object) -> Result:
        return Result()


def load_kit(config: Config, load_chat: LoadChat = ChatFormat.load) -> Kit:
    """Imports the user's code into this process, and only then loads the tokenizers."""
    agent = config.agent
    runners_by_path = _load_runners(config)
    rewards = _load_rewards(config)
    return Kit(
        runner=runners_by_path[agent.path] if agent.path else _stock_runner(config, load_chat),
        chat=load_chat(**config.model.chat_settings, raw_prompts=config.data.raw_prompts),
        frozen_chat=load_chat(**config.for_frozen().model.chat_settings) if config.frozen.model else None,
        max_turns=agent.max_turns,
        raw_replies=agent.raw_replies,
        image_sources=agent.image_sources,
        threads=agent.concurrency,
        runners={source: runners_by_path[path] for source, path in config.data.agents().items()},
        rewards=rewards,
        ignored_settings=agent.ignored_settings,
    )


def check_agent_files(config: Config) -> None:
    """Raises InstarError for a broken agent file or constraint, so that the user hears of it before any model loads.

    The files are imported in a child process, which keeps the user's code out of this process.
    """
    context = multiprocessing.get_context("spawn")
    our_end, child_end = context.Pipe()
    process = context.Process(target=_report_load_error, args=(config, child_end))
    paths = " and ".join(config.agent_paths) or "the task's code"
    process.start()
    child_end.close()
    try:
        answered = our_end.poll(LOAD_SECONDS)
        problem = our_end.recv() if answered else f"importing {paths} took over {LOAD_SECONDS:g} seconds"
    except EOFError:
        problem = f"importing {paths} crashed its process"
    process.kill()
    if problem:
        raise InstarError(problem)


def _report_load_error(config: Config, pipe: Connection) -> None:
    escape_output()
    try:
        _load_runners(config)
        _stock_runner(config)
        _load_rewards(config)
        _check_constraint(config)
        pipe.send(None)
    except InstarError as error:
        pipe.send(str(error))


def _check_constraint(config: Config) -> None:
    constraint = config.rollout.sampling().checked().constraint
    if constraint is None:
        return
    try:
        check_constraint(ChatFormat.load(**config.model.chat_settings), constraint)
    except GrammarError as error:
        name = next(name for name, value in msgspec.structs.asdict(constraint).items() if value)
        raise InstarError(f"rollout.{name}: {error}") from None


def _load_runners(config: Config) -> dict[str, Runner]:
    """Returns each agent file's runner, by the file's path."""
    turn_telemetry_off()
    runners = {}
    for index, path in enumerate(config.agent_paths):
        module_name = "instar_agent" if index == 0 else f"instar_agent{index}"
        runners[path] = load_runner(Path(path), module_name)
    return runners


def _stock_runner(config: Config, load_chat: LoadChat = ChatFormat.load) -> Runner:
    """Returns the runner for a config with no `agent.path`."""
    if config.agent.env:
        return _library_runner(config.agent.env, config)
    if config.agent.tools:
        for tool in config.agent.tools:
            if isinstance(tool, str):
                import_function(tool)
        return load_tool_runner(msgspec.to_builtins(config.agent.tools), load_chat(**config.model.chat_settings))
    return StepEnvRunner(_OneReply)


def _library_runner(env: str, config: Config) -> Runner:
    if not env.startswith("textarena:"):
        return load_environment(env, config.agent.env_args)
    return load_environment(
        env, config.agent.env_args, opponent=config.agent.opponent, eval_opponent=config.eval.opponent
    )


def _load_rewards(config: Config) -> Rewards:
    functions = [
        RewardFunction.of(each.part_name, import_function(each.function), each.args, each.form)
        for each in config.agent.rewards
    ]
    return Rewards(functions, config.train.steps)

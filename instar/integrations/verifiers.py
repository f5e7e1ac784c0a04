"""verifiers: an installed taskset runs in the library's own environment, with the chat server as its model."""

import copy
import functools
import itertools
import os
import random
import secrets
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.utils import loaders

from instar.agents import ChatAgent, ChatAgentRunner, ChatContext, Result
from instar.agents.runner import Rollout, Runner
from instar.agents.transcript import Side
from instar.integrations import verifiers_harness
from instar.integrations.common import OwnRandomness
from instar_protocol.errors import InstarError

_HARNESS = "instar_chat"  # verifiers imports a harness by a name without dots
_NO_DEFAULT_JUDGE = "unset://give-the-judge-a-base_url"
_REMOTE_RUNTIMES = ("prime", "modal", "e2b")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_ENDLESS_TASKS = 10_000


def _local_config(taskset_id: str, args: dict[str, Any]) -> tuple[Any, str]:
    """Returns the environment's config, with local defaults in place of remote ones, and its one agent's name."""
    settings = copy.deepcopy(args)
    settings["taskset"] = settings.get("taskset", {}) | {"id": taskset_id}
    agents = agent_config_fields(loaders.resolve_env_config(copy.deepcopy(settings)))
    if len(agents) != 1:
        raise InstarError(f"it has the agents {', '.join(agents)}, and only environments with one can train")
    ((role, agent),) = agents.items()

    own = settings.setdefault(role, {})
    if "harness" not in own and (agent.harness or loaders.default_harness_id(taskset_id) == taskset_id):
        raise InstarError(f"it has a harness of its own, which may download programs: name it in {role}.harness.id")
    own.setdefault("harness", {"id": _HARNESS})
    own.setdefault("runtime", {"type": "subprocess"})
    config = loaders.resolve_env_config(settings)

    named = [value for _, value in _leaves(args)]
    for key, value in _leaves(config.model_dump(mode="json")):
        is_remote_model = key.endswith(".base_url") and value and urlsplit(value).hostname not in _LOOPBACK
        is_remote_runtime = key.endswith(".runtime.type") and value in _REMOTE_RUNTIMES
        if (is_remote_model or is_remote_runtime) and value not in named:
            raise InstarError(f"its default for {key[1:]} is a remote service: set that key in agent.env_args")
    return config, role


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield key, value
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item, f"{key}.{name}")


def _split_tasks(taskset: Any, held_out_share: float) -> tuple[list[Any], list[Any]]:
    """Returns the tasks for training and those held out. The split is the same in every process and run."""
    with OwnRandomness(0).active():
        tasks = list(taskset if taskset.bounded else itertools.islice(taskset, _ENDLESS_TASKS))
    random.Random(0).shuffle(tasks)
    held_out = max(1, round(len(tasks) * held_out_share)) if held_out_share else 0
    if not 0 <= held_out_share < 1 or held_out >= len(tasks):
        raise InstarError(f"held_out={held_out_share} must be a share that leaves some of its {len(tasks)} tasks")
    return tasks[held_out:], tasks[:held_out]


async def _run_episode(config: Any, role: str, task: Any, ctx: ChatContext) -> Result:
    key_variable = f"INSTAR_API_KEY_{secrets.token_hex(8)}"  # verifiers reads a key only from the environment
    client = EvalClientConfig(base_url=ctx.base_url, api_key_var=key_variable)
    agent = getattr(config, role).model_copy(update={"model": None, "client": None})
    env = loaders.load_environment(config.model_copy(update={role: agent}))
    started: list[Any] = []
    os.environ[key_variable] = ctx.api_key
    try:
        async with env.serving():
            episode = await env.run_episode(task, vf.ModelContext(ctx.model_name, client), on_trace=started.append)
    finally:
        del os.environ[key_variable]

    if len(started) > 1:  # all of their replies would train on one reward
        raise InstarError(
            f"the environment ran its agent {len(started)} times in an episode, and only one run can train"
        )
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise InstarError("; ".join(f"{error.type}: {error.message}" for error in errors))
    (trace,) = episode.traces
    parts = {name: reward.value for name, reward in trace.rewards.items() if reward is not None}
    return Result(trace.reward, info=trace.metrics | parts)


def make_runner(taskset_id: str, args: dict[str, Any]) -> Runner:
    """Returns the runner of a taskset, after loading its tasks. `args` are the library's `[env]` table."""
    sys.modules[_HARNESS] = verifiers_harness
    os.environ["PRIME_INFERENCE_URL"] = _NO_DEFAULT_JUDGE  # also stops a judge that the taskset makes in its code
    args = dict(args)
    held_out_share = args.pop("held_out", 0.1)
    config, role = _local_config(taskset_id, args)
    training, held_out = _split_tasks(loaders.load_environment(config).taskset, held_out_share)
    if training[0].NEEDS_CONTAINER and getattr(config, role).runtime.type == "subprocess":
        raise InstarError(f'its tasks need a container: set {role}.runtime.type, for example to "docker"')

    return _TasksetRunner(config, role, {"train": training, "eval": held_out})


class _TasksetRunner(Runner):
    """Plays the tasks of a taskset. `tasks` has those for "train" and those for "eval"."""

    def __init__(self, config: Any, role: str, tasks: dict[str, list[Any]]) -> None:
        self._play = functools.partial(_run_episode, config, role)
        self._tasks = tasks

    async def run(self, rollout: Rollout) -> list[Side]:
        play = self._play
        tasks = self._tasks[rollout.task.purpose]
        row = rollout.task.prompt.row
        if not tasks:
            raise InstarError("with held_out = 0 there are no tasks to evaluate: set eval.seeds = 0")
        if row.get("env_args"):
            raise InstarError("a row takes no env_args for verifiers")

        class Verifiers(ChatAgent):
            async def run(self, ctx: ChatContext) -> Result:
                return await play(copy.deepcopy(tasks[row["seed"] % len(tasks)]), ctx)

        return await ChatAgentRunner(Verifiers).run(rollout)

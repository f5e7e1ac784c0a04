"""Gymnasium environments whose observations and actions are text."""

from typing import Any

import gymnasium

from instar.agents import Env, Result, StepEnvRunner
from instar.agents.runner import Runner
from instar.integrations.common import opening, task_of
from instar.tokens.messages import as_messages
from instar_protocol.errors import InstarError


def _make(env_id: str, args: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    args = {name: value for name, value in args.items() if name != "system_prompt"}
    # The checker would warn of each reply, since a model keeps to no space's characters or length.
    return gymnasium.make(env_id, **{"disable_env_checker": True} | args)


def _text(observation: Any) -> str:
    if not isinstance(observation, str):
        raise InstarError(f"an observation must be text, not {observation!r:.100}")
    return observation


def make_runner(env_id: str, args: dict[str, Any]) -> Runner:
    """Returns the runner of "ID" or "MODULE:ID", after resetting one environment as a check."""
    with _make(env_id, args) as trial:
        space = trial.action_space
        is_built_in = type(space).__module__.startswith("gymnasium.")  # libraries often define their own text space
        if is_built_in and not isinstance(space, gymnasium.spaces.Text):
            raise InstarError(f"its actions must be text, not {space}")
        _text(trial.reset(seed=0)[0])

    class Gymnasium(Env):
        env: Any = None

        def reset(self, state: dict[str, Any]) -> dict[str, Any]:
            seed, own_args = task_of(state["row"], args)
            self.env = _make(env_id, own_args)
            observation, _ = self.env.reset(seed=seed)
            return {"observation": opening(own_args.get("system_prompt"), _text(observation))}

        def step(self, state: dict[str, Any]) -> Result:
            action = (state["action_message"]["content"] or "").strip()
            observation, reward, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                return Result(reward, truncated=not terminated, info=info)
            return Result(reward, as_messages(_text(observation)), terminated=False, info=info)

        def close(self) -> None:
            if self.env is not None:
                self.env.close()

    return StepEnvRunner(Gymnasium)
